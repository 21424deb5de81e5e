"""The papers' augmentation, on a whole batch at once, with its own draws for every image."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from anyshift.core.settings import Settings


class Augmentation(Settings):
    crop: float = Field(0.8, gt=0, le=1, description="smallest share of the area kept; 1 is off")
    pad: int = Field(0, ge=0, description="largest random shift in pixels, filled with black")
    flip: bool = Field(True, description="mirror half of the images")
    jitter: float = Field(0.4, ge=0, le=1, description="brightness, contrast and saturation")
    hue: float = Field(0.1, ge=0, le=0.5, description="largest turn of the colour wheel")
    grayscale: float = Field(0.1, ge=0, le=1, description="share of images made grey")

    def keeping(self, *, colour: bool, orientation: bool) -> "Augmentation":
        """These settings without the parts that would change what carries the label."""
        off: dict[str, float] = {"jitter": 0.0, "hue": 0.0, "grayscale": 0.0} if colour else {}
        return self.model_copy(update=off | ({"flip": False} if orientation else {}))


def augment(images: Tensor, settings: Augmentation, generator: torch.Generator) -> Tensor:
    """Augment `(batch, 3, size, size)` images in [0, 1]. The generator lives on the CPU."""
    draws = torch.rand(12, len(images), generator=generator).to(images.device)
    if settings.crop < 1 or settings.pad:
        images = _crop(images, settings, draws[:6])
    flip, bright, contrast, saturation, hue, gray = draws[6:, :, None, None, None]
    if settings.flip:
        images = torch.where(flip < 0.5, images.flip(3), images)
    if settings.jitter:
        bright, contrast, saturation = (
            1 + settings.jitter * (2 * draw - 1) for draw in (bright, contrast, saturation)
        )
        images = (images * bright).clamp_(0, 1)
        images = _blend(images, _grey(images).mean((2, 3), keepdim=True), contrast)
        images = _blend(images, _grey(images), saturation)
    if settings.hue:
        images = turn_hue(images, settings.hue * (2 * hue - 1))
    if settings.grayscale:
        images = torch.where(gray < settings.grayscale, _grey(images), images)
    return images.contiguous(memory_format=torch.channels_last)


def perturb(images: Tensor, generator: torch.Generator, *, keep_colour: bool = False) -> Tensor:
    """A harsher copy, for selecting a checkpoint once plain validation has saturated."""
    harsh = Augmentation(crop=0.5, jitter=0.7, hue=0.5, grayscale=0.3)
    images = augment(images, harsh.keeping(colour=keep_colour, orientation=True), generator)
    blur, noise = torch.rand(2, len(images), 1, 1, 1, generator=generator).to(images.device)
    small = F.interpolate(images, scale_factor=1 / 3, mode="area")
    images = images.lerp(F.interpolate(small, images.shape[2:], mode="bilinear"), blur)
    grain = torch.randn(images.shape, generator=generator).to(images.device)
    return (images + 0.1 * noise * grain).clamp_(0, 1)


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add `turns` to the HSV hue, leaving saturation and value as they are."""
    r, g, b = images.split(1, dim=1)
    value = r.maximum(g).maximum(b)
    chroma = value - r.minimum(g).minimum(b)
    sector = torch.where(
        value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)
    ) / chroma.clamp_min(1e-12)
    sector = sector + 6 * turns
    k = torch.cat([sector + 5, sector + 3, sector + 1], dim=1)
    k -= 6 * (k / 6).floor_()
    return value - chroma * k.minimum(4 - k).clamp_(0, 1)


def _crop(images: Tensor, settings: Augmentation, draws: Tensor) -> Tensor:
    """A random resized crop, then a shift by whole pixels, in one resampling."""
    area = settings.crop + (1 - settings.crop) * draws[0]
    # The aspect ratio lies in [3/4, 4/3], and within what lets the crop fit the image.
    ratio = ((2 * draws[1] - 1) * (-area.log()).clamp_max(math.log(4 / 3))).exp()
    sides = torch.stack([area * ratio, area / ratio], dim=1).sqrt()  # (batch, xy)
    centre = (1 - sides) * (2 * draws[2:4].T - 1)
    shift = (draws[4:6].T * (2 * settings.pad + 1)).floor() - settings.pad
    centre = centre + 2 * shift / images.shape[-1]
    # Pixel centres in [-1, 1]. A crop is axis-aligned, so its grid is an outer product.
    size = images.shape[-1]
    line = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    x, y = (centre[:, :, None] + sides[:, :, None] * line).unbind(1)
    if not settings.pad:  # MPS has no "border" padding
        x, y = (axis.clamp(1 / size - 1, 1 - 1 / size) for axis in (x, y))
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    # Bilinear sampling would leave small training images softer than those seen at test.
    mode = "bilinear" if images.is_mps else "bicubic"
    padding = "zeros" if settings.pad or images.is_mps else "border"
    return F.grid_sample(images.contiguous(), grid, mode, padding, align_corners=False).clamp_(0, 1)


def _grey(images: Tensor) -> Tensor:
    r, g, b = images.split(1, dim=1)
    return 0.299 * r + 0.587 * g + 0.114 * b


def _blend(images: Tensor, base: Tensor, factor: Tensor) -> Tensor:
    return (images * factor + base * (1 - factor)).clamp_(0, 1)
