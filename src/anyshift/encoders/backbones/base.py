"""A feature extractor seen as a stem, four stages and a pool."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.encoders.backbones.wide import MIDDLE, PARTS, PatchStatistics

Layout = Literal["maps", "tokens"]  # (batch, channel, height, width), or channels last


class BackboneSpec(Settings):
    """What rebuilds a backbone, without its weights and without a network."""

    name: str
    library: Literal["timm", "hub-vit", "transformers", "torchvision", "torch", "custom"] = "timm"
    config: dict[str, Any] = Field(default_factory=dict)  # of a Hugging Face or wrapped network
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    layout: Layout = "maps"
    # The modules of the stem, each stage and the pool. Stored, so that a saved model's weight
    # names never depend on how a later release would cut the same network.
    cuts: tuple[tuple[str, ...], ...] = ()
    staged: bool = True  # False: the network could not be cut, and is all stem
    standardise: bool = False  # the stem starts with `Standardise`
    int8: bool = False  # once frozen, it predicts in 8-bit arithmetic on the CPU
    wide: bool = Field(False, exclude_if=lambda wide: not wide)  # see wide.py
    # The commit of the Hub repository that the pretrained weights came from.
    commit: str | None = Field(None, exclude_if=lambda commit: commit is None)

    @property
    def title(self) -> str:
        """The name for text that may be published, which leaves out a local folder's parents."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name


class Stage(nn.Sequential):
    """Consecutive layers. A frozen stage keeps its weights and its batch-norm statistics."""

    frozen = False
    mixed = compiled = False  # see training/acceleration.py

    def forward(self, x: Tensor) -> Tensor:
        chain = _compiled_chain() if self.compiled else _chain
        if not self.mixed:
            return chain(self, x)
        with torch.autocast(x.device.type, torch.bfloat16):
            return chain(self, x).float()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)


def _chain(stage: Stage, x: Tensor) -> Tensor:
    for layer in stage:
        x = layer(x)
    return x


@cache
def _compiled_chain() -> Callable[[Stage, Tensor], Tensor]:
    return torch.compile(_chain, dynamic=False)


class Standardise(nn.Module):
    """Gives each channel of each image a mean of 0 and a spread of 1, which cancels a tint."""

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.mean((2, 3), keepdim=True)
        return x / (x.square().mean((2, 3), keepdim=True) + 0.01).sqrt()  # flat images stay flat


class Backbone(nn.Module):
    """Maps normalised images to `(batch, width)` features, and owns that normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: BackboneSpec, parts: Sequence[Stage]) -> None:
        super().__init__()
        self.spec = spec
        self.stem, self.stages, self.pool = parts[0], nn.ModuleList(parts[1:5]), parts[5]
        if spec.standardise:
            self.stem = Stage(OrderedDict(standardise=Standardise(), **self.stem._modules))
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        with evaluating(self):
            # An unknown network may squeeze a batch of one away. Our own ViTs are slow, and do not.
            count = 1 if spec.library == "hub-vit" else 2
            taps = self.taps(torch.zeros(count, 3, spec.size, spec.size))
            self.width: int = self.pool(taps[-1]).shape[1]
        self.channels = [tap.shape[1 if spec.layout == "maps" else -1] for tap in taps]
        self.positions = taps[-1][0].numel() // self.channels[-1]  # that the pool reads
        if spec.wide:
            self._widen()

    def forward(self, x: Tensor) -> Tensor:
        if not self.spec.wide:
            return self.upper(self.lower(x, 0), 0)
        taps = self.taps(x)
        return self.statistics(self.pool(taps[-1]), taps[MIDDLE], taps[-1])

    def widened(self) -> Self:
        """Return this vision transformer with wider features. The two share their layers."""
        wide = copy.copy(self)
        wide._modules, wide._buffers = dict(self._modules), dict(self._buffers)
        wide.spec = self.spec.model_copy(update={"wide": True})
        wide._widen()
        return wide

    def _widen(self) -> None:
        self.statistics = PatchStatistics(self.positions, self.width).train(self.training)
        self.width *= PARTS

    def split(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return the parts of this backbone's features, each of which has a scale of its own."""
        return features.chunk(PARTS if self.spec.wide else 1, 1)

    def lower(self, x: Tensor, stages: int) -> Tensor:
        """Return the output of the stem and the first `stages` stages."""
        x = self.stem(x)
        for stage in list(self.stages)[:stages]:
            x = stage(x)
        return x

    def upper(self, x: Tensor, stages: int) -> Tensor:
        """Return pooled features from the output of `lower(…, stages)`."""
        for stage in list(self.stages)[stages:]:
            x = stage(x)
        return self.pool(x)

    def taps(self, x: Tensor) -> list[Tensor]:
        """Return the outputs of the stem and of each stage."""
        taps = [self.stem(x)]
        for stage in self.stages:
            taps.append(stage(taps[-1]))
        return taps

    def normalize(self, images: Tensor) -> Tensor:
        """Turn images in [0, 1] into the network's input."""
        if images.ndim < 4 or images.stride(1) > 1:
            return (images - self.mean) / self.std
        # With channels last, whole rows of constants are several times as fast as three values.
        rows = (x.view(1, 1, 3).repeat(1, images.shape[3], 1) for x in (self.mean, self.std))
        mean, std = (row.permute(2, 0, 1) for row in rows)
        return (images - mean).div_(std)

    def denormalize(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def freeze(self, stages: int) -> None:
        """Stop training the stem and the first `stages` stages; 0 freezes nothing."""
        if stages:
            for part in [self.stem, *list(self.stages)[:stages]]:
                part.frozen = True  # type: ignore[assignment]
                part.requires_grad_(False).eval()

    def freeze_all(self) -> None:
        for part in [self.stem, *self.stages, self.pool]:
            part.frozen = True  # type: ignore[assignment]
            part.requires_grad_(False).eval()

    @property
    def norm(self) -> Literal["batch", "other"]:
        return "batch" if batch_norms(self) else "other"


@dataclass(frozen=True)
class Needs:
    """What a method or an adapter asks of a backbone."""

    batch_norm: bool = False
    maps: bool = False
    stages: bool = False

    def unmet(self, backbone: Backbone) -> str | None:
        name = backbone.spec.name
        if self.batch_norm and backbone.norm != "batch":
            return f"needs batch norm; {name} has none"
        if (self.stages or self.maps) and not backbone.spec.staged:
            return f"needs a backbone in stages; {name} cannot be cut into them"
        if self.maps and backbone.spec.layout != "maps":
            return f"needs convolutional feature maps; {name} works on tokens"
        return None

    def check(self, who: str, backbone: Backbone, instead: str) -> None:
        """Refuse a mismatch, before any work starts."""
        if reason := self.unmet(backbone):
            raise UserError(f"{who} {reason}; try {instead}.")


def batch_norms(module: nn.Module) -> dict[str, _BatchNorm]:
    """Return the batch-norm layers that keep statistics, by name."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
    }


@contextmanager
def evaluating(module: nn.Module, *, gradients: bool = False) -> Iterator[None]:
    """Put `module` in evaluation mode for the block, then give each layer its own mode back."""
    modes = {layer: layer.training for layer in module.modules()}
    if any(modes.values()):  # setting the modes takes as long as a small network's pass
        module.eval()
    try:
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        for layer, mode in modes.items():
            if layer.training != mode:
                layer.training = mode
