"""A frozen encoder as it runs outside training: in int8 if asked, and cached by image."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.data import ImageSet
from anyshift.data.stores import digest
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.architectures.tiled import has_patch_tokens, patches_a_side, tile_tokens
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.wide import MIDDLE, KeepingMiddle, WideEnd
from anyshift.encoders.int8 import int8_works, quantise, with_rounded_weights
from anyshift.encoders.store import VectorStore
from anyshift.encoders.tensors import tensors_digest, weights_version

# Images a pass on a CPU, where more only spill out of the processor's caches.
FLOAT_CHUNK, INT8_CHUNK = 8, 4

# Each backbone's int8 form and its copies on other devices, which all of a model's sites share.
_DERIVED: WeakKeyDictionary[Backbone, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()


class FrozenEncoder:
    """Runs a frozen backbone on a device.

    An int8 backbone runs in int8 on a CPU, and elsewhere with its weights rounded likewise. With
    `float32`, nothing is rounded, which gives the same features on every runtime.
    """

    def __init__(self, backbone: Backbone, device: torch.device, float32: bool = False) -> None:
        self.backbone, self.device = backbone, torch.empty(0, device=device).device
        self.rounded = backbone.spec.int8 and not float32
        self.int8 = self.rounded and device.type == "cpu" and int8_works()
        # While this is a dictionary, it holds what `last_layers` read of the latest batch.
        self.kept: dict[bytes, Tensor] | None = None

    def encode(self, pixels: np.ndarray) -> Tensor:
        """Compute the features of uint8 `(images, size, size, 3)`, and return them on the CPU."""
        first, last = self._halves(self.int8)
        if self.kept is None:
            return self._run(first + last, self._inputs(pixels)).float().cpu()
        x = self._run(first, self._inputs(pixels))
        self.kept = dict(zip(map(digest, map(np.ascontiguousarray, pixels)), x, strict=True))
        return self._run(last, x).float().cpu()

    def tokens(self, pixels: np.ndarray, stages: Sequence[int]) -> Tensor:
        """Return a transformer's patch tokens after some of its `stages`, on the CPU."""
        parts, side = self._parts(self.int8), patches_a_side(self.backbone)
        network = partial(tile_tokens, parts, stages=stages, side=side)
        return self._run(network, self._inputs(pixels)).float().cpu()

    def last_layers(self) -> nn.Sequential:
        """Return the layers, in float32, through which a heat map needs gradients."""
        return self._halves(int8=False)[1]

    def last_inputs(self, pixels: np.ndarray) -> Tensor:
        """Return what `last_layers` reads of these images. Those that were `kept` need no pass."""
        keys, known = [digest(np.ascontiguousarray(x)) for x in pixels], dict(self.kept or {})
        if new := [row for row, key in enumerate(keys) if key not in known]:
            made = self._run(self._halves(self.int8)[0], self._inputs(pixels[new]))
            known |= {keys[row]: x for row, x in zip(new, made, strict=True)}
        return torch.stack([known[key] for key in keys])

    def cached(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        """Return the features of some rows. The pixels of a cached image are not even read."""
        if self.backbone.spec.library == "custom":  # no key can describe what a user's code does
            return self.encode(images.pixels(rows))
        keys = [key.tobytes() for key in images.records["digest"][rows]]
        return self.store.get_or_make(keys, lambda new: self.encode(images.pixels(rows[new])))

    @cached_property
    def store(self) -> VectorStore:
        """The cache, whose key is everything besides the image that the features depend on."""
        spec = self.backbone.spec
        weights = tensors_digest(self.backbone.state_dict(keep_vars=True))
        arithmetic = self.int8 or (self.rounded and "rounded weights")
        described = spec.model_dump(exclude={"commit"})  # two commits may hold the same weights
        return VectorStore([described, arithmetic, weights], spec.name, spec.size)

    def _inputs(self, pixels: np.ndarray) -> Tensor:
        return self._placed().normalize(to_images(pixels, self.device))

    @torch.no_grad()
    def _run(self, network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        chunk = INT8_CHUNK if self.int8 else FLOAT_CHUNK if x.is_cpu else len(x)
        with torch.autocast(x.device.type, enabled=False):
            return torch.cat([network(part) for part in x.split(chunk)])

    def _halves(self, int8: bool) -> tuple[nn.Sequential, nn.Sequential]:
        """Cut a ViT before the layer that gathers its patches. Any other network is all last."""
        stem, *stages, pool = self._parts(int8)
        layers = nn.Sequential(stem, *(layer for stage in stages for layer in stage), pool)
        if not has_patch_tokens(self.backbone):
            return layers[:0], layers
        cut = -2 if pool[0].vit.global_pool == "token" else -1
        if not self.backbone.spec.wide:
            return layers[:cut], layers[cut:]
        first = KeepingMiddle(layers[:cut], 1 + sum(map(len, stages[:MIDDLE])))
        return nn.Sequential(first), nn.Sequential(WideEnd(layers[cut:], self.backbone.statistics))

    def _parts(self, int8: bool) -> list[Any]:
        """Return the stem, each stage and the pool."""
        placed = self._placed()
        if int8:
            stem, upper = self._derive("int8", lambda: quantise(placed))
            return [stem, *upper]
        return [placed.stem, *placed.stages, placed.pool]

    def _placed(self) -> Backbone:
        backbone, device = self.backbone, self.device
        if self.rounded and not self.int8:
            return self._derive(
                f"{device} rounded", lambda: with_rounded_weights(backbone, [backbone]).to(device)
            )
        if backbone.mean.device == device:
            return backbone
        return self._derive(str(device), lambda: copy.deepcopy(backbone).to(device))

    def _derive(self, name: str, make: Callable[[], Any]) -> Any:
        """Return what `make` gives, which is kept until the backbone is changed or dropped."""
        kept, version = _DERIVED.setdefault(self.backbone, {}), weights_version(self.backbone)
        if name not in kept or kept[name][0] != version:
            kept[name] = version, make()
        return kept[name][1]
