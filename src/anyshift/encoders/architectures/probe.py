import torch.nn.functional as F
from torch import Tensor

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone


@ARCHITECTURES.register
class Probe(Classifier):
    """A linear head on the direction of a frozen encoder's features."""

    name = "probe"
    frozen_features = True

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        backbone.freeze_all()

    def features(self, x: Tensor) -> Tensor:
        return F.normalize(self.backbone(x), dim=1)
