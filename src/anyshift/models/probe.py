import torch.nn.functional as F
from torch import Tensor

from anyshift.models.backbone import Backbone
from anyshift.models.classifier import ARCHITECTURES, Classifier


@ARCHITECTURES.register
class Probe(Classifier):
    """A linear head on the direction of a frozen encoder's features."""

    name = "probe"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        backbone.freeze_all()

    def features(self, x: Tensor) -> Tensor:
        return F.normalize(self.backbone(x), dim=1)
