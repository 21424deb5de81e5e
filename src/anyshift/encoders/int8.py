"""A frozen transformer's linear layers in 8-bit arithmetic, on the CPU.

A few channels of a transformer are far larger than the rest, and would take the whole range of a
byte. So inputs and weights are first rotated by the same Hadamard matrix, which spreads them out
and leaves their product alone (Ashkboos et al., QuaRot, NeurIPS 2024). Each token has its own
scale, so no calibration images are needed, and an image's features do not depend on its batch.
"""

import copy
import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from timm.layers import GELUTanh
from torch import Tensor, nn

from anyshift.encoders.backbones.base import Backbone

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

BLOCK = 16  # channels that are rotated together
WEIGHT_RANGE = 63  # seven bits, because x86 processors without VNNI overflow on eight


@cache
def _rotation() -> Tensor:
    """Return the Hadamard matrix, scaled so that it is its own inverse."""
    from scipy.linalg import hadamard  # here, since it is slow to import

    with torch.inference_mode(False):
        return torch.tensor(hadamard(BLOCK) / BLOCK**0.5).float()


def _rotated(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, BLOCK) @ _rotation()).view(-1, rows.shape[-1])


def _whole_weights(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the layer's rotated weights as whole numbers, and the scale of each row."""
    weight = _rotated(layer.weight.detach().float().cpu())
    scales = weight.abs().amax(1).clamp_min(1e-30) / WEIGHT_RANGE
    return (weight / scales[:, None]).round(), scales


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.scales = _whole_weights(layer)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        self.packed = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)

    def forward(self, x: Tensor) -> Tensor:
        tokens = _rotated(x)
        step = tokens.amax(1).maximum(-tokens.amin(1)).clamp_min(1e-30)[:, None] / 127
        # By way of 16 bits, which takes a quarter of the time of the direct conversion.
        as_bytes = tokens.mul_(1 / step).add_(128.5).short().to(torch.uint8)
        weight = (self.packed, self.scales, self.zeros, None)
        as_floats: Any = (1.0, 0, torch.float32, "none", [], "")
        y = torch.ops.onednn.qlinear_pointwise(as_bytes, 1.0, 128, *weight, *as_floats)
        return torch.addcmul(self.bias, y, step, out=y).view(*x.shape[:-1], -1)


def quantise(encoder: Backbone) -> nn.Sequential:
    """Return an 8-bit stand-in for `encoder`, whose own float32 weights stay as they are."""
    upper = nn.Sequential(*encoder.stages, encoder.pool)
    return nn.Sequential(encoder.stem, copy.deepcopy(upper, _swaps(encoder, Int8Linear)))


def with_rounded_weights(module: M, encoders: Iterable[Backbone]) -> M:
    """Return a copy of `module`, in which these encoders have their int8 weights in float32.

    Most of the difference between int8 and float32 comes from the weights. So this is how a runtime
    without the 8-bit arithmetic comes nearest to its answers.
    """
    swaps = {key: new for x in encoders for key, new in _swaps(x, _rounded).items()}
    return copy.deepcopy(module, swaps)


def _rounded(layer: nn.Linear) -> nn.Linear:
    whole, scales = _whole_weights(layer)
    weight = nn.Parameter(_rotated(whole * scales[:, None]).to(layer.weight), requires_grad=False)
    return copy.deepcopy(layer, {id(layer.weight): weight})


def _swaps(encoder: Backbone, make: Callable[[nn.Linear], nn.Module]) -> dict[int, Any]:
    """Return what replaces each layer that int8 changes, by the layer's id."""
    swaps: dict[int, Any] = {}
    for layer in nn.Sequential(*encoder.stages, encoder.pool).modules():
        # Some attention layers read their projection's weights instead of calling it.
        if type(layer).__name__ in ("Attention", "AttentionPoolLatent", "Mlp"):
            linear = (part for part in layer.children() if type(part) is nn.Linear)
            swaps |= {id(p): make(p) for p in linear if p.in_features % BLOCK == 0}
        elif isinstance(layer, GELUTanh):  # it only approximates this, and is slower on the CPU
            swaps[id(layer)] = nn.GELU()
    return swaps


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
