"""What a model remembers of images: their features and their ids, and never their pixels."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from anyshift.data import ImageSet, all_group_ids

MOST_SOURCE_ROWS = 2000
UNLABELLED = -1


def image_ids(images: ImageSet) -> np.ndarray:
    """Return a 64-bit number for each image, which depends on its decoded pixels alone."""
    return np.frombuffer(images.records["digest"].tobytes(), "<i8")[::2].copy()


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.long)


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Remembered images, as tensors that stay on the CPU and are never changed."""

    features: Tensor  # (images, width), as the site's encoders give them
    labels: Tensor  # rows of the head, or `UNLABELLED`
    ids: Tensor  # from `image_ids`, or 0 where unknown
    answers: Tensor  # of heads that had not seen each image, or `UNLABELLED`

    @classmethod
    def of(cls, images: ImageSet, features: Tensor, labels: Tensor | None = None) -> Self:
        unknown = torch.full((len(images),), UNLABELLED)
        ids = torch.from_numpy(image_ids(images))
        return cls(features, unknown if labels is None else labels, ids, unknown)

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(torch.empty(0, width), _nothing(), _nothing(), _nothing())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | np.ndarray) -> "Rows":
        return Rows(**{name: column[rows] for name, column in vars(self).items()})

    @property
    def labelled(self) -> "Rows":
        return self[self.labels != UNLABELLED]


@dataclass(frozen=True, eq=False, repr=False)
class Learnt:
    """The images whose labels a model has seen, which can prove nothing about it."""

    ids: Tensor = field(default_factory=_nothing)
    groups: Tensor = field(default_factory=_nothing)  # their clips, patients and lots

    @classmethod
    def of(cls, images: ImageSet, among: ImageSet | None = None) -> Self:
        """`among` gives the groups of images that were copied out of it, as a clip's frames are."""
        ids, groups = image_ids(images), all_group_ids(images).ravel()
        if among is not None:
            groups = np.append(groups, all_group_ids(among)[np.isin(image_ids(among), ids)])
        return cls(torch.from_numpy(ids), torch.from_numpy(np.unique(groups[groups != 0])))

    def __len__(self) -> int:
        return len(self.ids)

    def __or__(self, other: "Learnt") -> "Learnt":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Learnt(*(torch.cat(pair).unique() for pair in pairs))

    def includes(self, images: ImageSet) -> np.ndarray:
        """Return whether each image is among these."""
        return np.isin(image_ids(images), self.ids.numpy())

    def relates_to(self, images: ImageSet) -> np.ndarray:
        """Return whether each image is among these, or shares a group with one of them."""
        if not len(self.groups):
            return self.includes(images)
        return self.includes(images) | np.isin(all_group_ids(images), self.groups.numpy()).any(1)
