"""A linear head, which turns features into logits."""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Head:
    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)

    @classmethod
    def of(cls, layer: nn.Linear) -> Self:
        """Return a layer's head on the CPU. If the layer is there too, they share their memory."""
        return cls(layer.weight.detach().float().cpu(), layer.bias.detach().float().cpu())

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def scaled(self, factor: float) -> "Head":
        """Return the head whose logits are `factor` times this one's."""
        return Head(self.weight * factor, self.bias * factor)

    def layer(self) -> nn.Linear:
        """Return a fixed layer that shares this head's memory."""
        layer = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        layer.weight, layer.bias = (nn.Parameter(x, False) for x in (self.weight, self.bias))
        return layer.eval()
