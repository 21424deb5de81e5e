"""L2D's network, whose head reads the mean of a Gaussian embedding."""

from torch import Tensor, nn

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone


@ARCHITECTURES.register
class EmbeddedClassifier(Classifier):
    name = "embedded"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes)
        self.mu = nn.Sequential(nn.Linear(backbone.width, backbone.width), nn.LeakyReLU())

    def features(self, x: Tensor) -> Tensor:
        return self.mu(self.backbone(x))
