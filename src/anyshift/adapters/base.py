"""The contract of a test-time adapter."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from anyshift.core import settings as typed
from anyshift.core.registry import Registry
from anyshift.models.backbone import Needs
from anyshift.models.classifier import Classifier


class _RemembersItsStart(type):
    """Notes the state that `reset` returns to, which only exists once every `__init__` has run."""

    def __call__(cls: Any, classifier: Classifier, settings: Any = None) -> Any:
        adapter = super().__call__(classifier, cls.Settings() if settings is None else settings)
        adapter._initial = copy.deepcopy(adapter.state_dict())
        return adapter


class Adapter(nn.Module, metaclass=_RemembersItsStart):
    """Predicts a stream of unlabelled batches with its own copy of a classifier.

    All state lives in parameters and buffers, so `state_dict` saves it and `reset` restores it.
    """

    name: ClassVar[str]
    citation: ClassVar[str] = ""
    revision: ClassVar[int] = 1  # raise it when a fix changes results, so studies keep them apart
    needs: ClassVar[Needs] = Needs()
    Settings: ClassVar[type[typed.Settings]] = typed.Settings

    def __init__(self, classifier: Classifier, settings: Any) -> None:
        super().__init__()
        self.classifier = copy.deepcopy(classifier).eval().requires_grad_(False)
        self.settings = settings
        self._initial: dict[str, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        """Adapt to a batch of normalised images and return its logits."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        # Out of the caller's inference mode, in which no adapter could turn gradients back on.
        with torch.inference_mode(False), torch.no_grad():
            return self(x.clone() if x.is_inference() else x).detach()

    def train(self, mode: bool = True) -> Self:
        """Do nothing: each layer's mode is the adapter's choice, and dropout must stay off."""
        return self

    def reset(self) -> None:
        """Forget every image seen."""
        self.load_state_dict(self._initial)


ADAPTERS: Registry[type[Adapter]] = Registry("adapter", "anyshift.adapters")


def create_adapter(
    name: str, classifier: Classifier, settings: Mapping[str, Any] | None = None
) -> Adapter:
    """The adapter `name` around `classifier`, or a refusal that lists the ones that fit."""
    kind, backbone = ADAPTERS[name], classifier.backbone
    fitting = [other for other in ADAPTERS if not ADAPTERS[other].needs.unmet(backbone)]
    kind.needs.check(name, backbone, instead=f"one of: {', '.join(fitting)}")
    return kind(classifier, typed.validate(kind.Settings, settings or {}, prefix=f"{name}."))
