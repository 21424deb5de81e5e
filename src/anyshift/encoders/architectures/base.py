"""What a method leaves behind: `features(x)` and one linear `head`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.core.registry import Registry
from anyshift.encoders.backbones.base import Backbone
from anyshift.transforms.transfer import send

ARCHITECTURES: Registry[type["Classifier"]] = Registry(
    "architecture", "anyshift.encoders.architectures", group="anyshift.models"
)


@ARCHITECTURES.register
class Classifier(nn.Module):
    """A linear head on a backbone, and the base of every other architecture.

    A saved classifier is rebuilt as `ARCHITECTURES[name](backbone, classes, **options)`, so a
    subclass hands its own arguments, which must be JSON values, to this constructor.
    """

    name: ClassVar[str] = "linear"

    def __init__(
        self, backbone: Backbone, classes: int, width: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(width or backbone.width, classes)
        self.options = options

    def features(self, x: Tensor) -> Tensor:
        """What the head reads, `(batch, width)`, for normalised images."""
        return self.backbone(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))

    def frozen_encoders(self) -> list[Backbone]:
        """Return the frozen encoders from which `join` makes all features, if there are such.

        Their features depend on nothing but the image, so they are cached.
        """
        return []

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Return what the head reads, given the features of each of the `frozen_encoders`."""
        raise NotImplementedError

    def prepare(self, pixels: np.ndarray) -> Tensor:
        """uint8 `(batch, size, size, 3)` as this classifier's input, on its device."""
        return self.backbone.normalize(to_images(pixels, self.head.weight.device))


def to_images(pixels: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """uint8 `(batch, size, size, 3)` as `(batch, 3, size, size)` in [0, 1], channels-last."""
    return send(torch.as_tensor(pixels), device).permute(0, 3, 1, 2).float().div_(255)
