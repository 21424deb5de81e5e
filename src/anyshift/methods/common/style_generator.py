"""L2D's style generator, which IAI uses too."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.encoders.backbones.base import Backbone
from anyshift.methods.base import Group


class GeneratorSettings(Settings):
    kernels: tuple[PositiveInt, ...] | None = Field(
        None, description="kernel sizes; by default 5, 9, 13, 17, or 3, 5, 7, 9 under 96 px"
    )
    generator_lr: float = Field(0.005, ge=0, description="the generator's constant rate, for SGD")


class Convolutions(nn.Module):
    """The generator's convolutions, freshly drawn. None of them is ever trained."""

    def __init__(self, kernels: tuple[int, ...], device: torch.device | None = None) -> None:
        super().__init__()
        self.colour = nn.Conv2d(3, 3, 1, device=device)
        self.down = nn.ModuleList(nn.Conv2d(3, 3, k, device=device) for k in kernels)
        self.up = nn.ModuleList(nn.ConvTranspose2d(3, 3, k, device=device) for k in kernels)
        self.requires_grad_(False)


def convolve(layer: Any, x: Tensor) -> Tensor:
    """Return `layer(x)`. On the CPU, whose convolutions are slow with few channels, use the FFT."""
    if not x.is_cpu:
        return layer(x)
    margin, transposed = layer.kernel_size[0] - 1, layer.transposed
    size = [side + margin * transposed for side in x.shape[2:]]  # large enough that nothing wraps
    kernel = torch.fft.rfft2(layer.weight, size)
    kernel = kernel if transposed else kernel.conj().transpose(0, 1)  # (in, out, …)
    channels = torch.fft.rfft2(x.contiguous(), size).split(1, dim=1)
    products = (channel * row for channel, row in zip(channels, kernel, strict=True))
    y = torch.fft.irfft2(reduce(torch.add, products), size) + layer.bias[:, None, None]
    return y if transposed else y[:, :, : size[0] - margin, : size[1] - margin]


class StyleGenerator(nn.Module):
    """The generator G. Only its per-pixel style maps `scale` and `shift`, and `noise`, learn."""

    def __init__(self, size: int, settings: GeneratorSettings, keep_colour: bool = False) -> None:
        super().__init__()
        usual = (5, 9, 13, 17) if size >= 96 else (3, 5, 7, 9)
        self.kernels = settings.kernels or tuple(k for k in usual if k <= size // 2)
        if max(self.kernels) >= size:
            raise UserError(f"The generator's kernels {self.kernels} must be under {size} px.")
        self.keep_colour = keep_colour
        self.lr = settings.generator_lr
        sides = [size - k + 1 for k in self.kernels]
        self.scale = nn.ParameterList(1 + 0.1 * torch.randn(3, side, side) for side in sides)
        self.shift = nn.ParameterList(0.1 * torch.randn(3, side, side) for side in sides)
        self.noise = nn.Parameter(torch.zeros(()))
        self.fixed = Convolutions(self.kernels)

    def group(self) -> Group:
        return Group(
            self.parameters(), "sgd", self.lr, momentum=0, weight_decay=0, clip=0, span=None
        )

    def forward(self, x: Tensor, backbone: Backbone, *, random: bool) -> Tensor:
        """Return G(x). With `random`, the convolutions and the paths' weights are drawn anew."""
        convs = Convolutions(self.kernels, x.device).to(x.dtype) if random else self.fixed
        u = x + 0.01 * self.noise * torch.randn_like(x)
        paths = [torch.tanh(F.dropout(convs.colour(u), 0.2, training=random))]
        for down, up, scale, shift in zip(
            convs.down, convs.up, self.scale, self.shift, strict=True
        ):
            restyled = scale * F.instance_norm(convolve(down, u)) + shift
            paths.append(torch.tanh(convolve(up, restyled)))

        w = torch.randn(len(paths)) if random else torch.ones(len(paths))
        # A sum near zero saturates the sigmoid, as it should; only an exact zero is kept out.
        w = w / w.sum().abs().clamp_min(1e-6).copysign(w.sum())
        g = torch.stack([w_i * path for w_i, path in zip(w.tolist(), paths, strict=True)]).sum(0)
        styled = 0.6 * backbone.normalize(torch.sigmoid(g)) + 0.4 * x
        if self.keep_colour:  # only the change in lightness is kept
            change = backbone.denormalize(styled) - backbone.denormalize(x)
            styled = x + change.mean(1, keepdim=True) / backbone.std
        return styled.contiguous(memory_format=torch.channels_last)
