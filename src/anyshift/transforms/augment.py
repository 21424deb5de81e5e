"""The papers' augmentation, on a whole batch at once, with separate draws for every image."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from anyshift.core.settings import Settings
from anyshift.transforms.transfer import pool, send

CUBIC_A = -0.75  # the cubic kernel's parameter, as in `grid_sample`


class Augmentation(Settings):
    crop: float = Field(0.8, gt=0, le=1, description="smallest share of the area kept; 1 is off")
    pad: int = Field(0, ge=0, description="largest random shift in pixels, filled with black")
    flip: bool = Field(True, description="mirror half of the images")
    jitter: float = Field(0.4, ge=0, le=1, description="brightness, contrast and saturation")
    hue: float = Field(0.1, ge=0, le=0.5, description="largest turn of the colour wheel")
    grayscale: float = Field(0.1, ge=0, le=1, description="share of images made grey")

    def keeping(self, *, colour: bool, orientation: bool) -> "Augmentation":
        """Return these settings without the parts that change a kept colour or orientation."""
        off: dict[str, float] = {"jitter": 0.0, "hue": 0.0, "grayscale": 0.0} if colour else {}
        return self.model_copy(update=off | ({"flip": False} if orientation else {}))


def augment(images: Tensor, settings: Augmentation, generator: torch.Generator) -> Tensor:
    """Augment `(batch, 3, size, size)` images in [0, 1]. The generator lives on the CPU."""
    images = augment_as_drawn(images, settings, draw(len(images), generator, images.device))
    return images.contiguous(memory_format=torch.channels_last)


def draw(count: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """Draw the random numbers that augment `count` images, one column for each image."""
    return send(torch.rand(12, count, generator=generator), device)


def augment_as_drawn(images: Tensor, settings: Augmentation, draws: Tensor) -> Tensor:
    """Augment images with the numbers from `draw`. The result may have any memory layout."""
    flip, bright, contrast, saturation, hue, gray = draws[6:, :, None, None, None]
    if settings.crop < 1 or settings.pad:
        images = _crop(images, settings, draws[:7])
    elif settings.flip:
        images = torch.where(flip < 0.5, images.flip(3), images)
    if settings.jitter:
        bright, contrast, saturation = (
            1 + settings.jitter * (2 * draw - 1) for draw in (bright, contrast, saturation)
        )
        images = (images * bright).clamp_(0, 1)
        _blend(images, _grey(images.mean((2, 3), keepdim=True)), contrast)
        _blend(images, _grey(images), saturation)
    if settings.hue:
        images = turn_hue(images, settings.hue * (2 * hue - 1))
    if settings.grayscale:
        images = images.lerp(_grey(images), (gray < settings.grayscale).to(images.dtype))
    return images


def perturb(images: Tensor, generator: torch.Generator, *, keep_colour: bool = False) -> Tensor:
    """Return a harshly augmented copy, to select a checkpoint once plain validation saturates."""
    harsh = Augmentation(crop=0.5, jitter=0.7, hue=0.5, grayscale=0.3)
    images = augment(images, harsh.keeping(colour=keep_colour, orientation=True), generator)
    blur, noise = torch.rand(2, len(images), 1, 1, 1, generator=generator).to(images.device)
    small = pool(F.adaptive_avg_pool2d, images, [side // 3 for side in images.shape[2:]])
    images = images.lerp(F.interpolate(small, images.shape[2:], mode="bilinear"), blur)
    grain = torch.randn(images.shape, generator=generator).to(images.device)
    return (images + 0.1 * noise * grain).clamp_(0, 1)


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add `turns` to the HSV hue, leaving saturation and value as they are."""
    r, g, b = images.split(1, dim=1)
    value = r.maximum(g).maximum(b)
    chroma = value - r.minimum(g).minimum(b)
    # How far the hue is from red, in sixths of a turn; `where` would take several times as long.
    far = (g.maximum(b) - r).add_(chroma).add_((g.minimum(b) - r).clamp_min_(0))
    sector = far.div_(chroma.clamp_min(1e-12)).copysign_(g - b) + 6 * turns
    # A channel is full within a sixth of its own hue, and empty beyond two.
    own = 2 * torch.arange(3, device=images.device)[:, None, None]
    away = torch.empty_like(images).copy_(sector).sub_(own)
    away.sub_((away / 6).round_(), alpha=6).abs_().sub_(1).clamp_(0, 1)
    return torch.addcmul(value, chroma, away, value=-1)


def _crop(images: Tensor, settings: Augmentation, draws: Tensor) -> Tensor:
    """Apply a random resized crop, a shift by whole pixels and the flip, in one resampling."""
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
    if settings.flip:
        x = torch.where(draws[6, :, None] < 0.5, x.flip(1), x)
    return resample(images, x, y, black=bool(settings.pad)).clamp_(0, 1)


def _grey(images: Tensor) -> Tensor:
    r, g, b = images.split(1, dim=1)
    return (0.299 * r).add_(g, alpha=0.587).add_(b, alpha=0.114)


def _blend(images: Tensor, base: Tensor, factor: Tensor) -> None:
    images.mul_(factor).add_(base.mul_(1 - factor)).clamp_(0, 1)


def resample(images: Tensor, x: Tensor, y: Tensor, *, black: bool) -> Tensor:
    """Sample images bicubically at columns `x` and rows `y`, each `(batch, size)` in [-1, 1].

    The padding is black or repeats the edge. Bilinear sampling would leave small training images
    softer than those seen at test.
    """
    if not images.is_cpu:
        return grid_resample(images, x, y, black=black)
    rows = _resample_axis(images.permute(0, 2, 3, 1), y, black)
    return _resample_axis(rows.permute(0, 2, 3, 1), x, black).permute(0, 2, 3, 1)


def grid_resample(images: Tensor, x: Tensor, y: Tensor, *, black: bool) -> Tensor:
    """Do `resample` in one kernel, which suits a GPU. MPS lacks bicubic mode and edge padding."""
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    mode = "bilinear" if images.is_mps else "bicubic"
    padding = "zeros" if black or images.is_mps else "border"
    return F.grid_sample(images.contiguous(), grid, mode, padding, align_corners=False)


def _resample_axis(lines: Tensor, at: Tensor, black: bool) -> Tensor:
    """Resample the axis after the batch: each new line is a weighted sum of four old ones."""
    batch, count = lines.shape[:2]
    position = ((at[..., None] + 1) * count - 1) / 2
    taps = position.floor() + torch.arange(-1, 3)
    d, a = (taps - position).abs(), CUBIC_A
    weights = torch.where(
        d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    ).to(lines.dtype)
    inside = taps.clamp(0, count - 1)
    if black:
        weights *= inside == taps
    index = inside.long() + count * torch.arange(batch)[:, None, None]
    table = lines.reshape(batch * count, -1)
    sums = F.embedding_bag(
        index.view(-1, 4), table, mode="sum", per_sample_weights=weights.view(-1, 4)
    )
    return sums.view(batch, -1, *lines.shape[2:])
