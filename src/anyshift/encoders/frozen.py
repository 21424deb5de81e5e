"""A frozen encoder as it runs outside training: in int8 if asked, and cached by image."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.backbones.base import Backbone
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

    @torch.no_grad()
    def encode(self, pixels: np.ndarray) -> Tensor:
        """Compute the features of uint8 `(images, size, size, 3)`, and return them on the CPU."""
        placed = self._placed()
        x = placed.normalize(to_images(pixels, self.device))
        network: nn.Module = placed
        chunk = FLOAT_CHUNK if x.is_cpu else len(x)
        if self.int8:
            network, chunk = self._derive("int8", lambda: quantise(placed)), INT8_CHUNK
        with torch.autocast(x.device.type, enabled=False):
            return torch.cat([network(part) for part in x.split(chunk)]).float().cpu()

    def cached(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        """Return the features of some rows. The pixels of a cached image are not even read."""
        keys = [key.tobytes() for key in images.records["digest"][rows]]
        return self.store.get_or_make(keys, lambda new: self.encode(images.pixels(rows[new])))

    @cached_property
    def store(self) -> VectorStore:
        """The cache, whose key is everything besides the image that the features depend on."""
        spec = self.backbone.spec
        layers = repr(self.backbone) if spec.library == "custom" else ""
        weights = tensors_digest(self.backbone.state_dict(keep_vars=True))
        arithmetic = self.int8 or (self.rounded and "rounded weights")
        described = spec.model_dump(exclude={"commit"})  # two commits may hold the same weights
        return VectorStore([described, layers, arithmetic, weights], spec.name, spec.size)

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
