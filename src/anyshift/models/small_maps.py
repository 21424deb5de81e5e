"""A faster 3×3 convolution for the smallest feature maps on the CPU.

With 32 px images a ResNet's last stage, which holds most of its weights, works on 1×1 maps. Eight
of a kernel's nine taps then fall on padding, which the library's convolution multiplies anyway.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class SmallMapConv2d(nn.Conv2d):
    """The same function as `nn.Conv2d`; where the output is one pixel, as a matrix product."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1))
            and (layer.groups, layer.padding_mode) == (1, "zeros")
        )

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        if x.ndim != 4 or not x.is_cpu or max(height, width) > min(2, *self.stride):
            return super().forward(x)
        taps = self.weight[:, :, 1 : 1 + height, 1 : 1 + width]
        x, taps = (tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (x, taps))
        return F.linear(x, taps, self.bias)[:, :, None, None]
