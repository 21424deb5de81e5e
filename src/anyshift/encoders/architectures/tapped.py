"""A head that reads the stem and every stage, each through weights of its own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.transforms.transfer import pool

TAPS, CHANNELS, SIDE = 5, 64, 7


class _Pool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return pool(F.adaptive_avg_pool2d, maps, (SIDE, SIDE))


@ARCHITECTURES.register
class TappedClassifier(Classifier):
    """The mean of five linear classifiers, one a tap, held as five blocks of one linear head."""

    name = "tapped"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        width = TAPS * CHANNELS
        super().__init__(backbone, classes, width)
        convs = [nn.Conv2d(channels, CHANNELS, 1) for channels in backbone.channels]
        self.squeeze = nn.ModuleList(
            nn.Sequential(_Pool(), conv, nn.LeakyReLU(0.1)) for conv in convs
        )
        self.ortho_conv = nn.Conv2d(width, width, 3, padding=1, groups=TAPS)
        self.ortho_trans = nn.Parameter(torch.randn(width, SIDE, SIDE))
        blocks = self.head.weight.detach().split(CHANNELS, dim=1)
        for weight in [*(conv.weight for conv in convs), self.ortho_conv.weight, *blocks]:
            nn.init.xavier_normal_(weight)

    def features(self, x: Tensor) -> Tensor:
        return self.read(self.backbone.taps(x))

    def read(self, taps: Sequence[Tensor]) -> Tensor:
        maps = torch.cat([squeeze(tap) for squeeze, tap in zip(self.squeeze, taps, strict=True)], 1)
        return (self.ortho_conv(maps) * self.ortho_trans).mean((2, 3)) / TAPS

    def ortho_weights(self) -> list[nn.Parameter]:
        """The weights whose five parts are to be kept orthogonal."""
        return [self.ortho_conv.weight, self.ortho_trans]  # type: ignore[list-item]
