"""Faster ways to compute a 3×3 convolution on the CPU, each for the shapes where it wins."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshift.encoders.backbones.winograd import winograd_conv

# Timed on AVX2, where it wins, and on AVX-512, where it gains little; on nothing else.
WINOGRAD_PAYS = torch.backends.cpu.get_cpu_capability() == "AVX2"
FEWEST_PIXELS = 256  # in a batch of maps; below it, transforming the kernels costs the gain


class CpuConv2d(nn.Conv2d):
    """The same function as `nn.Conv2d`."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1))
            and (layer.groups, layer.padding_mode) == (1, "zeros")
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or not x.is_cpu:
            return super().forward(x)
        if max(x.shape[2:]) <= min(2, *self.stride):
            return self._one_pixel(x)
        if self._winograd_suits(x):
            y = winograd_conv(x, self.weight)
            return y if self.bias is None else y + self.bias[:, None, None]
        return super().forward(x)

    def _one_pixel(self, x: Tensor) -> Tensor:
        """Leaves out the taps that fall on padding: eight of nine in a ResNet's top at 32 px."""
        height, width = x.shape[2:]
        taps = self.weight[:, :, 1 : 1 + height, 1 : 1 + width]
        x, taps = (tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (x, taps))
        return F.linear(x, taps, self.bias)[:, :, None, None]

    def _winograd_suits(self, x: Tensor) -> bool:
        """In training only, so that an image's answer never depends on the size of its batch."""
        batch, _, height, width = x.shape
        return (
            WINOGRAD_PAYS
            and self.training
            and self.stride == (1, 1)
            and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
            and batch * height * width >= FEWEST_PIXELS
            and min(self.in_channels, self.out_channels) >= max(64, 2 * height, 2 * width)
        )
