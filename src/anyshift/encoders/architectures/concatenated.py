"""Any number of frozen encoders side by side, under one head."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshift.core.settings import validate
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.zoo import rebuild_backbone


@ARCHITECTURES.register
class Concatenated(Classifier):
    """Joins the encoders' unit features, each times its gain. They take images of one size.

    A wide encoder has a gain for each part of its features.
    `others` describes the encoders after the first, or holds them if they are at hand.
    """

    name = "concatenated"

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        others: Sequence[dict[str, Any] | Backbone] = (),
        gains: Sequence[float] = (1.0,),
    ) -> None:
        rest = [
            other
            if isinstance(other, Backbone)
            else rebuild_backbone(validate(BackboneSpec, other))
            for other in others
        ]
        width = sum(encoder.width for encoder in (backbone, *rest))
        specs = [encoder.spec.model_dump(mode="json") for encoder in rest]
        super().__init__(backbone, classes, width, others=specs, gains=list(gains))
        self.others: Any = nn.ModuleList(rest)
        for encoder in (backbone, *rest):
            encoder.freeze_all()

    def frozen_encoders(self) -> list[Backbone]:
        return [self.backbone, *self.others]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return join_units(split_features(self.frozen_encoders(), parts), self.options["gains"])

    def features(self, x: Tensor) -> Tensor:
        images = self.backbone.denormalize(x)
        return self.join([self.backbone(x), *(e(e.normalize(images)) for e in self.others)])


def split_features(encoders: Sequence[Backbone], features: Sequence[Tensor]) -> list[Tensor]:
    """Return each part of each encoder's features."""
    return [part for x, z in zip(encoders, features, strict=True) for part in x.split(z)]


def join_units(parts: Sequence[Tensor], gains: Sequence[float]) -> Tensor:
    """Set the directions of several encoders' features side by side, each times its gain."""
    return torch.cat([gain * F.normalize(z) for gain, z in zip(gains, parts, strict=True)], 1)
