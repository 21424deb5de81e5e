"""A frozen transformer's linear layers in 8-bit arithmetic, on the CPU.

A few channels of a transformer are far larger than the rest, and would take the whole range of a
byte. So inputs and weights are first rotated by the same Hadamard matrix, which spreads them out
and leaves their product alone (Ashkboos et al., QuaRot, NeurIPS 2024). Each token has its own
scale, so no calibration images are needed, and an image's features do not depend on its batch.
"""

import copy
import logging
from functools import cache
from typing import Any

import torch
from timm.layers import GELUTanh
from torch import Tensor, nn

from anyshift.encoders.backbones.base import Backbone

log = logging.getLogger(__name__)

BLOCK = 16  # channels that are rotated together
WEIGHT_RANGE = 63  # seven bits, because x86 processors without VNNI overflow on eight


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        from scipy.linalg import hadamard  # here, since it is slow to import

        super().__init__()
        self.rotation = torch.tensor(hadamard(BLOCK) / BLOCK**0.5).float()
        weight = self._rotated(layer.weight.detach())
        self.scales = weight.abs().amax(1).clamp_min(1e-30) / WEIGHT_RANGE
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        whole = (weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(whole, None)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self._rotated(x)
        step = tokens.amax(1).maximum(-tokens.amin(1)).clamp_min(1e-30)[:, None] / 127
        # By way of 16 bits, which takes a quarter of the time of the direct conversion.
        as_bytes = tokens.mul_(1 / step).add_(128.5).short().to(torch.uint8)
        weight = (self.packed, self.scales, self.zeros, None)
        as_floats: Any = (1.0, 0, torch.float32, "none", [], "")
        y = torch.ops.onednn.qlinear_pointwise(as_bytes, 1.0, 128, *weight, *as_floats)
        return torch.addcmul(self.bias, y, step, out=y).view(*x.shape[:-1], -1)

    def _rotated(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, BLOCK) @ self.rotation).view(-1, rows.shape[-1])


def quantise(encoder: Backbone) -> nn.Sequential:
    """Return an 8-bit stand-in for `encoder`, whose own float32 weights stay as they are."""
    swaps: dict[int, Any] = {}
    upper = nn.Sequential(*encoder.stages, encoder.pool)
    for layer in upper.modules():
        # Some attention layers read their projection's weights instead of calling it.
        if type(layer).__name__ in ("Attention", "AttentionPoolLatent", "Mlp"):
            linear = (part for part in layer.children() if type(part) is nn.Linear)
            swaps |= {id(p): Int8Linear(p) for p in linear if p.in_features % BLOCK == 0}
        elif isinstance(layer, GELUTanh):  # it only approximates this, and is slower on the CPU
            swaps[id(layer)] = nn.GELU()
    return nn.Sequential(encoder.stem, copy.deepcopy(upper, swaps))


@cache
def int8_works() -> bool:
    """Return whether this build of torch and this processor give the right product."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        layer, x = nn.Linear(4 * BLOCK, 8), torch.randn(3, 4 * BLOCK)
        try:
            if torch.allclose(Int8Linear(layer)(x), layer(x), atol=0.1):
                return True
        except (AttributeError, RuntimeError):
            pass
    log.warning("torch has no 8-bit arithmetic on this machine, so the encoder runs in float32.")
    return False
