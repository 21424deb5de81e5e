"""Bringing pretrained kernels to one scale, so that one learning rate suits any weights.

Batch norm cancels the scale of the convolution before it, so a kernel `k` times too large computes
the same function and learns `k²` times slower. Some training recipes end with `k` near 10.
"""

import copy
import math
from typing import Any

import torch
from timm.layers import Conv2dSame
from torch import Tensor, nn

from anyshift.encoders.backbones.base import Backbone, batch_norms, evaluating

# Kernels get this multiple of the scale of He initialisation. They then learn nine times more
# slowly than the new head and the batch norms, which keeps more of the pretrained features.
GAIN = 3


def rescale_kernels(backbone: Backbone) -> Backbone:
    """Return an equivalent backbone whose kernels before a batch norm have a standard size."""
    size = backbone.spec.size
    x = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    scaled = copy.deepcopy(backbone)
    with evaluating(scaled), evaluating(backbone):
        for conv, norm in _conv_norm_pairs(scaled, x).items():
            fan_out = conv.weight[:, 0].numel() / conv.groups
            k = GAIN * math.sqrt(2 / fan_out) / max(conv.weight.std().item(), 1e-8)
            for tensor in (conv.weight, conv.bias, norm.running_mean):
                if tensor is not None:
                    tensor.mul_(k)
            norm.running_var.mul_(k * k)
            norm.eps *= k * k
        # A convolution whose output also feeds a shortcut is not cancelled by its batch norm.
        before, after = backbone(x), scaled(x)
        unchanged = (after - before).norm() <= 1e-3 * before.norm()
    return scaled if unchanged else backbone


def _conv_norm_pairs(backbone: Backbone, x: Tensor) -> dict[nn.Conv2d, Any]:
    """Map each plain convolution that feeds a batch norm directly to that batch norm."""
    producers: dict[Tensor, nn.Conv2d] = {}
    pairs: dict[nn.Conv2d, Any] = {}

    def after_conv(conv: Any, _: Any, output: Tensor) -> None:
        producers[output] = conv

    def before_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] in producers:
            pairs[producers[inputs[0]]] = norm

    convs = [layer for layer in backbone.modules() if type(layer) in (nn.Conv2d, Conv2dSame)]
    hooks = [conv.register_forward_hook(after_conv) for conv in convs]
    hooks += [bn.register_forward_pre_hook(before_norm) for bn in batch_norms(backbone).values()]
    backbone(x)
    for hook in hooks:
        hook.remove()
    return pairs
