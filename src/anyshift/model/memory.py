"""Which images a model has learnt from, and what it keeps of the field. It holds no pixels."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.encoders.tensors import read_tensors, write_tensors


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.long)


@dataclass(frozen=True, eq=False, repr=False)
class Memory:
    """Tensors that stay on the CPU and are never changed. A part that a model lacks is empty."""

    trained_on: Tensor = field(default_factory=_nothing)  # the `image_ids` of the training images
    # Field images: those that `update` learnt from, or else a sample of those that `adapt` saw.
    features: Tensor = field(default_factory=_nothing)  # (n, width)
    ids: Tensor = field(default_factory=_nothing)  # (n,)
    labels: Tensor = field(default_factory=_nothing)  # (n,), rows of the head, or -1
    answers: Tensor = field(default_factory=_nothing)  # (n,), from heads that had not seen each
    # The head before the first update, with its bias as the last column. Every update starts here.
    source_head: Tensor = field(default_factory=_nothing)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # every adapter copies its classifier

    def __bool__(self) -> bool:
        return bool(len(self.trained_on) or len(self.ids))

    @property
    def learnt_ids(self) -> np.ndarray:
        """The `image_ids` of all images whose labels the model has seen."""
        return np.concatenate([self.trained_on.numpy(), self.updated_ids])

    @property
    def updated_ids(self) -> np.ndarray:
        """The `image_ids` of the labelled field images."""
        return self.ids[self.labels >= 0].numpy()

    def save(self, path: Path) -> None:
        write_tensors(path, {name: tensor for name, tensor in vars(self).items() if len(tensor)})


def image_ids(images: ImageSet) -> np.ndarray:
    """Return a 64-bit number for each image, which depends on its decoded pixels alone."""
    return np.frombuffer(images.records["digest"].tobytes(), "<i8")[::2].copy()


def read_memory(path: Path, head: nn.Linear) -> Memory:
    """Read the memory in `path`, which must belong to a classifier with this `head`."""
    tensors = read_tensors(path)[0]
    memory = Memory(**{f.name: tensors[f.name] for f in fields(Memory) if f.name in tensors})
    count = len(memory.ids)
    shaped = memory.features.shape == (count, head.in_features) and len(memory.labels) == count
    if count and not (shaped and memory.labels.max() < head.out_features):
        raise UserError(f"{path}: does not belong to this model. Copy the model again.")
    return memory
