"""What a model remembers of images: their features and their ids, and never their pixels."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from anyshift.data import ImageSet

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

    @classmethod
    def of(cls, images: ImageSet) -> Self:
        return cls(torch.from_numpy(image_ids(images)))

    def __len__(self) -> int:
        return len(self.ids)

    def __or__(self, other: "Learnt") -> "Learnt":
        return Learnt(torch.cat([self.ids, other.ids]).unique())

    def includes(self, images: ImageSet) -> np.ndarray:
        """Return whether each image is among these."""
        return np.isin(image_ids(images), self.ids.numpy())
