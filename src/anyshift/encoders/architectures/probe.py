from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone


@ARCHITECTURES.register
class Probe(Classifier):
    """A linear head on the direction of a frozen encoder's features."""

    name = "probe"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        backbone.freeze_all()

    def frozen_encoders(self) -> list[Backbone]:
        return [self.backbone]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return F.normalize(parts[0], dim=1)

    def features(self, x: Tensor) -> Tensor:
        return self.join([self.backbone(x)])
