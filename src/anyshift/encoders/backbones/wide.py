"""Wider features for a vision transformer, from the patch tokens that it computes anyway.

The pooled feature says what an image shows. The mean and the deviation of the patch tokens, halfway
and at the end, also describe its texture, which is often what tells cells or defects apart.
"""

import math

import torch
from torch import Tensor, nn

MIDDLE = 2  # the stages before the first of the two depths
PARTS = 5  # the pooled feature, and two statistics at each depth, which are all of one width


class PatchStatistics(nn.Module):
    """Appends the statistics to the pooled feature. It has no weights."""

    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.patches = math.isqrt(positions) ** 2  # the class token and any registers come first
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.centred = nn.Identity()  # from which a heat map reads each patch's part in a deviation

    def forward(self, pooled: Tensor, middle: Tensor, last: Tensor) -> Tensor:
        parts = [pooled]
        for tokens in (middle, last):
            x = self.norm(tokens[:, -self.patches :])
            mean = x.mean(1)
            variance = self.centred(x - mean[:, None]).square().mean(1)
            parts += [mean, variance.clamp_min(1e-12).sqrt()]
        return torch.cat(parts, 1)


class KeepingMiddle(nn.Module):
    """Runs a network's first layers, and stacks the middle tokens before their output."""

    def __init__(self, layers: nn.Sequential, middle: int) -> None:
        super().__init__()
        self.lower, self.upper = layers[:middle], layers[middle:]

    def forward(self, x: Tensor) -> Tensor:
        middle = self.lower(x)
        return torch.stack([middle, self.upper(middle)], 1)


class WideEnd(nn.Module):
    """Runs the last layers, which end with the pool, on the output of `KeepingMiddle`."""

    def __init__(self, layers: nn.Sequential, statistics: nn.Module) -> None:
        super().__init__()
        self.blocks, self.pool, self.statistics = layers[:-1], layers[-1], statistics

    def forward(self, x: Tensor) -> Tensor:
        last = self.blocks(x[:, 1])
        return self.statistics(self.pool(last), x[:, 0], last)
