"""A student's network, whose head reads the mean of each lower stage beside the pooled features."""

import torch
from torch import Tensor, nn

from anyshift.encoders.architectures.base import ARCHITECTURES
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.backbones.base import Backbone

LOWER_STAGES = 3


@ARCHITECTURES.register
class StagedClassifier(BranchedClassifier):
    """The lower stages hold the textures and colours that a small network's last layer has lost.

    It has one branch unless it was trained with IAI. Each feature is multiplied by its gain.
    """

    name = "staged"
    gains: Tensor

    def __init__(
        self, backbone: Backbone, classes: int, branches: int = 1, reweight: bool = False
    ) -> None:
        super().__init__(backbone, classes, branches, LOWER_STAGES, reweight)
        self.options = {"branches": branches, "reweight": reweight}
        self.widths = [*backbone.channels[1 : 1 + LOWER_STAGES], branches * backbone.width]
        self.head = nn.Linear(sum(self.widths), classes)
        self.register_buffer("gains", torch.ones(sum(self.widths)))

    def features(self, x: Tensor) -> Tensor:
        x, means = self.backbone.stem(x), []
        for stage in list(self.backbone.stages)[:LOWER_STAGES]:
            x = stage(x)
            means.append(x.mean((2, 3)))
        first = self.backbone.upper(x, LOWER_STAGES)
        z = torch.stack([first, *(branch(x) for branch in self.copies)], dim=1)
        pooled = (self.reweighted(z) if self.reweight else z).flatten(1)
        return torch.cat([*means, pooled], dim=1) * self.gains
