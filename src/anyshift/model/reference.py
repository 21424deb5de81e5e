"""What a model remembers of its source: the features of some of its images, never their pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.tensors import read_tensors, write_tensors

MAX_IMAGES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """Source images, as tensors that stay on the CPU and are never changed."""

    features: Tensor  # (n, width), as `classifier.features` gives them
    labels: Tensor  # (n,), rows of the head
    # If the head was fitted to these images: the logits of heads that had not seen each of them.
    logits: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # every adapter copies its classifier

    def save(self, path: Path) -> None:
        write_tensors(path, {key: value for key, value in vars(self).items() if value is not None})


def read_reference(path: Path, head: nn.Linear) -> Reference:
    """Read the reference in `path`, which must belong to a classifier with this `head`."""
    way_out = "Copy it again, or delete it: the model predicts without it."
    try:
        tensors = read_tensors(path)[0]
    except UserError as error:
        raise UserError(f"{error} {way_out}") from error
    features, labels = (tensors.get(key, torch.empty(0)) for key in ("features", "labels"))
    shaped = features.shape == (labels.numel(), head.in_features) and labels.ndim == 1
    if not (shaped and len(labels) and 0 <= labels.min() <= labels.max() < head.out_features):
        raise UserError(f"{path}: does not belong to this model. {way_out}")
    return Reference(features.float(), labels.long(), tensors.get("logits"))
