"""The contract of a test-time adapter."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from anyshift.core import settings as typed
from anyshift.core.errors import UserError
from anyshift.core.registry import Registry
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Needs, batch_norms
from anyshift.encoders.sharing import SharedParameter

Batches = Callable[[], Iterable[Tensor]]


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Turn gradients off, but leave the caller's inference mode, which would keep them off."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def own_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's state without its shared weights."""
    state = module.state_dict(keep_vars=True)
    return {k: v.detach() for k, v in state.items() if not isinstance(v, SharedParameter)}


class _RemembersItsStart(type):
    """Notes the state that `reset` returns to, which only exists once every `__init__` has run."""

    def __call__(cls: Any, classifier: Classifier, settings: Any = None) -> Any:
        adapter = super().__call__(classifier, cls.Settings() if settings is None else settings)
        adapter._initial = {key: tensor.clone() for key, tensor in own_state(adapter).items()}
        return adapter


class Adapter(nn.Module, metaclass=_RemembersItsStart):
    """Predicts a stream of unlabelled batches with its own copy of a classifier.

    All state lives in parameters and buffers, so `state_dict` saves it and `reset` restores it.
    """

    name: ClassVar[str]
    citation: ClassVar[str] = ""
    revision: ClassVar[int] = 1  # raise it when a fix changes results, so studies keep them apart
    needs: ClassVar[Needs] = Needs()
    # False promises to change no parameter outside the head, so that those need not be copied.
    trains_backbone: ClassVar[bool] = True
    Settings: ClassVar[type[typed.Settings]] = typed.Settings
    # True promises that `classify` does all the work, so that it can be given cached features.
    head_only: bool = False

    def __init__(self, classifier: Classifier, settings: Any) -> None:
        super().__init__()
        self.classifier = copy.deepcopy(classifier).eval().requires_grad_(False)
        self.settings = settings
        self._initial: dict[str, Tensor] = {}
        self._as_given = {
            name: (layer.momentum, set(layer._forward_pre_hooks))
            for name, layer in batch_norms(self.classifier).items()
        }

    def forward(self, x: Tensor) -> Tensor:
        """Adapt to a batch of normalised images and return its logits."""
        return self.classify(self.classifier.features(x))

    def classify(self, z: Tensor) -> Tensor:
        """Adapt to a batch of features and return its logits, if `head_only` is set."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        with plain_tensors():
            return self(x.clone() if x.is_inference() else x).detach()

    def survey(self, batches: Batches) -> None:
        """Look at a whole unlabelled folder before predicting it. Most adapters do not.

        `batches()` yields all of its normalised images, and may be called more than once.
        """

    def survey_features(self, batches: Batches) -> None:
        """Do what `survey` does, given the images' features, if `head_only` is set."""

    def decision(self) -> str:
        """Say what the adapter has decided so far and why, if it decides anything."""
        return ""

    def frozen(self) -> Classifier:
        """Return an ordinary classifier that holds what was learnt, and learns no more."""
        raise UserError(
            f"What {self.name} learns does not fit into an ordinary model; choose another --adapt."
        )

    def plain_copy(self) -> Classifier:
        """Copy the classifier as it stands, without the hooks on its batch norms."""
        # Hooks are bound to this adapter, which need not be copied with them.
        classifier = copy.deepcopy(self.classifier, {id(self): self})
        for name, layer in batch_norms(classifier).items():
            layer.momentum, own = self._as_given[name]
            for hook in set(layer._forward_pre_hooks) - own:
                del layer._forward_pre_hooks[hook]
        return classifier.eval().requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Do nothing: each layer's mode is the adapter's choice, and dropout must stay off."""
        return self

    def reset(self) -> None:
        """Forget every image seen."""
        with plain_tensors():
            self.load_state_dict(self._initial, strict=False)  # shared weights are not in it


ADAPTERS: Registry[type[Adapter]] = Registry("adapter", "anyshift.adapters")


def create_adapter(
    name: str, classifier: Classifier, settings: Mapping[str, Any] | None = None
) -> Adapter:
    """Build a registered adapter around its own copy of a classifier.

    Parameters
    ----------
    name
        One of `anyshift list adapters`. If it does not fit, the error lists those that do.
    classifier
        A model's `classifier`, which is left as it is.
    settings
        The adapter's own settings, by name.

    Returns
    -------
    Adapter
        Its `predict` takes batches of normalised images, and returns logits.

    Examples
    --------
    >>> model = anyshift.load("l2gp-model")
    >>> pixels = np.zeros((8, model.decoding.size, model.decoding.size, 3), np.uint8)
    >>> adapter = create_adapter("ttbn", model.classifier, {"momentum": 0.05})
    >>> logits = adapter.predict(model.classifier.prepare(pixels))
    """
    kind, backbone = ADAPTERS[name], classifier.backbone
    if kind.needs.unmet(backbone):
        fitting = [other for other in ADAPTERS if not ADAPTERS[other].needs.unmet(backbone)]
        kind.needs.check(name, backbone, instead=f"one of: {', '.join(fitting)}")
    return kind(classifier, typed.validate(kind.Settings, settings or {}, prefix=f"{name}."))
