"""Frozen encoders as they run outside training: shared, cached by content, and in int8 if asked."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from anyshift.data.stores import digest
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.int8 import int8_works, quantise
from anyshift.encoders.store import VectorStore
from anyshift.encoders.tensors import tensors_digest, weights_version

M = TypeVar("M", bound=nn.Module)

# Images a pass on a CPU, where more only spill out of the processor's caches.
FLOAT_CHUNK, INT8_CHUNK = 8, 4

_DERIVED: WeakKeyDictionary[Backbone, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()


class FrozenEncoder(nn.Module):
    """Stands in for a frozen backbone, and computes each input's features only once.

    The backbone is not a submodule, so copying, moving, saving or resetting a network that holds
    this module never touches the backbone's weights.
    """

    def __init__(
        self, backbone: Backbone, device: torch.device | None = None, cache: bool = True
    ) -> None:
        super().__init__()
        placed = backbone
        if device is not None and torch.empty(0, device=device).device != backbone.mean.device:
            placed = _derive(backbone, str(device), lambda: copy.deepcopy(backbone).to(device))
        vars(self).update(original=backbone, placed=placed)
        self.cache = cache
        self._last: tuple[list[bytes], Tensor] = [], torch.empty(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.placed, name)  # such as `spec` and `normalize`

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def int8(self) -> bool:
        return self.in_int8(self.mean) and int8_works()

    def forward(self, x: Tensor) -> Tensor:
        # The input's bytes cover both the image and its preprocessing.
        keys = [digest(image.data) for image in x.permute(0, 2, 3, 1).cpu().contiguous().numpy()]
        if keys != self._last[0]:  # an adapter and its caller often ask for the same batch
            if self.cache:
                features = self._store.get_or_make(keys, lambda missing: self.encode(x[missing]))
            else:
                features = self.encode(x)
            self._last = keys, features.to(x)
        return self._last[1].clone()

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        """Compute features, whether or not they are known."""
        network, chunk = self.placed, FLOAT_CHUNK if x.is_cpu else len(x)
        if self.int8:
            network, chunk = _derive(network, "int8", lambda: quantise(self.placed)), INT8_CHUNK
        with torch.autocast(x.device.type, enabled=False):
            return torch.cat([network(part) for part in x.split(chunk)])

    @cached_property
    def key(self) -> list[Any]:
        """Everything besides the input that the features depend on."""
        layers = repr(self.original) if self.spec.library == "custom" else ""
        weights = tensors_digest(self.original.state_dict(keep_vars=True))
        return [self.spec.model_dump(), layers, self.int8, weights]

    @cached_property
    def _store(self) -> VectorStore:
        return VectorStore(self.key, self.spec.name, self.spec.size)


def image_store(view: Classifier) -> VectorStore | None:
    """Return a store for a classifier's features by image, if cached encoders give all of them."""
    encoders = [part for part in view.modules() if isinstance(part, FrozenEncoder)]
    others = any(isinstance(part, Backbone) for part in view.modules())
    if others or not view.frozen_features or not all(encoder.cache for encoder in encoders):
        return None
    key = [view.name, view.options, [encoder.key for encoder in encoders]]
    return VectorStore(key, f"{view.backbone.spec.name} (by image)", view.backbone.spec.size)


def is_fixed(module: nn.Module) -> bool:
    """Return whether `module` is a backbone whose features depend on nothing but the image.

    One with batch norm is not, since adapters change its statistics as the images pass.
    """
    return isinstance(module, Backbone) and module.frozen and module.norm != "batch"


def with_frozen_encoders(module: M, device: torch.device | None = None, cache: bool = True) -> M:
    """Return a view of `module` in which a `FrozenEncoder` replaces each fixed backbone."""
    if isinstance(module, Backbone):
        return FrozenEncoder(module, device, cache) if is_fixed(module) else module  # type: ignore[return-value]
    if not any(map(is_fixed, module.modules())):
        return module
    view = copy.copy(module)
    view._modules = {
        name: None if child is None else with_frozen_encoders(child, device, cache)
        for name, child in module._modules.items()
    }
    return view


def _derive(backbone: Backbone, name: str, make: Callable[[], M]) -> M:
    """Return what `make` gives, which is kept until the backbone is changed or dropped."""
    kept, version = _DERIVED.setdefault(backbone, {}), weights_version(backbone)
    if name not in kept or kept[name][0] != version:
        kept[name] = version, make()
    return kept[name][1]
