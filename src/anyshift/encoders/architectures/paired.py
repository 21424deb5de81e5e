"""Two whole encoders side by side, under one head."""

import copy

import torch
from torch import Tensor

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone


@ARCHITECTURES.register
class PairedClassifier(Classifier):
    name = "paired"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, classes, 2 * backbone.width)
        self.second = copy.deepcopy(backbone)

    def features(self, x: Tensor) -> Tensor:
        return torch.cat([self.backbone(x), self.second(x)], dim=1)
