"""A classifier that was trained elsewhere, taken apart into a backbone and a linear head."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import Backbone, BackboneSpec, evaluating
from anyshift.encoders.backbones.cutting import UNCUT, assemble
from anyshift.encoders.backbones.hub_encoders import build_config, quiet_transformers

_SHAPE = ("num_classes", "img_size")


class _Outputs(nn.Module):
    """Gives a network's outputs as one tensor. With `logarithm`, probabilities become logits."""

    def __init__(self, model: nn.Module, logarithm: bool = False, bgr: bool = False) -> None:
        super().__init__()
        self.model, self.logarithm, self.bgr = model, logarithm, bgr

    def forward(self, x: Tensor) -> Tensor:
        y = self.model(x.flip(1) if self.bgr else x)
        y = y[0] if isinstance(y, tuple) else getattr(y, "logits", y)
        y = y.reshape(x.shape[0], -1)
        if not self.logarithm:
            return y
        return y.logit(1e-7) if y.shape[1] == 1 else y.clamp_min(1e-30).log()


def take_apart(module: nn.Module, spec: BackboneSpec) -> tuple[Backbone, nn.Linear]:
    """Return a backbone and a head, on copies of the weights, that give the module's logits.

    The head is the module's last linear layer. If its answers come from anything else, the
    features are its logits and the head passes them on. `spec` gives the input's size and scaling.
    """
    module = copy.deepcopy(module).cpu().float().eval()
    x = torch.randn(2, 3, spec.size, spec.size, generator=torch.Generator().manual_seed(0))
    try:
        with evaluating(module):
            outputs = _Outputs(module)(x)
    except (
        RuntimeError,
        ValueError,
        TypeError,
        AssertionError,
        AttributeError,
        IndexError,
    ) as error:
        raise UserError(
            f"{spec.name} does not turn a batch of RGB images of {spec.size} px into a batch of "
            f"class scores: {error}"
        ) from error
    head, logarithm, layers = _find_head(module, x, outputs)
    config = spec.config | {"removed": layers, "logarithm": logarithm}
    spec = spec.model_copy(update={"config": config, "cuts": UNCUT, "staged": False})
    backbone = wrapped_backbone(spec, module)
    for library, name, options in _recipes(module, outputs.shape[1]):
        changes = {"library": library, "name": name, "config": config | {"options": options}}
        with suppress(Exception):  # a guess that is wrong may fail in any way
            twin = wrapped_backbone(spec.model_copy(update=changes))
            twin.load_state_dict(backbone.state_dict())
            if torch.allclose(twin(x), backbone(x), rtol=1e-4, atol=1e-5):
                return twin, head
    return backbone, head


def is_wrapped(spec: BackboneSpec) -> bool:
    return "removed" in spec.config


def wrapped_backbone(spec: BackboneSpec, module: nn.Module | None = None) -> Backbone:
    """Build the backbone of a wrapped classifier from its library, or else from `module`."""
    network = _build(spec) if module is None or spec.library != "custom" else copy.deepcopy(module)
    network = _without(network.cpu().float(), spec.config["removed"])
    outputs = _Outputs(network, spec.config["logarithm"], spec.config.get("bgr", False))
    backbone = Backbone(spec, assemble(outputs, spec.cuts))
    backbone.freeze_all()
    return backbone


def _find_head(module: nn.Module, x: Tensor, outputs: Tensor) -> tuple[nn.Linear, bool, list[str]]:
    """Return the head, whether its input needs a logarithm, and the layers that it replaces."""
    activations = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid)
    layers = dict(module.named_modules())
    for name, layer in reversed(layers.items()):
        if name and isinstance(layer, nn.Linear) and layer.out_features == outputs.shape[1]:
            later = list(layers)[list(layers).index(name) + 1 :]
            removed = [name, *(after for after in later if isinstance(layers[after], activations))]
            with suppress(RuntimeError, IndexError, AttributeError), torch.no_grad():
                logits = layer(_Outputs(_without(copy.deepcopy(module), removed))(x))
                forms = logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid()
                if any(torch.allclose(form, outputs, rtol=1e-4, atol=1e-5) for form in forms):
                    return layer, False, removed
    identity = nn.Linear(outputs.shape[1], outputs.shape[1], bias=False)
    nn.init.eye_(identity.weight)
    normalised = outputs.shape[1] == 1 or torch.allclose(outputs.sum(1), torch.ones(len(x)))
    return identity, normalised and bool(((outputs >= 0) & (outputs <= 1)).all()), []


def _without(module: nn.Module, names: list[str]) -> nn.Module:
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, nn.Identity())
    return module


def _recipes(module: Any, outputs: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each (library, name, options) that may rebuild `module` without its code."""
    home = type(module).__module__
    if home.startswith("transformers."):
        config = json.loads(module.config.to_json_string(use_diff=False))
        yield "transformers", type(module).__name__, config | {"_name_or_path": ""}
    elif name := getattr(module, "pretrained_cfg", {}).get("architecture"):
        options = {"num_classes": outputs}
        yield "timm", name, options
        if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
            yield "timm", name, options | {"img_size": size[0]}
    elif home.startswith("torchvision.models."):
        shapes = [tensor.shape for tensor in module.parameters()][:-2]  # all but the head's
        for name in torchvision.models.list_models(torchvision.models):
            if torchvision.models.get_model_builder(name).__module__ == home:
                with suppress(Exception), torch.device("meta"):
                    other = torchvision.models.get_model(name, num_classes=outputs)
                    if [tensor.shape for tensor in other.parameters()][:-2] != shapes:
                        continue
                yield "torchvision", name, {"num_classes": outputs}


def _build(spec: BackboneSpec) -> nn.Module:
    options = spec.config["options"]
    # A model's card is a user's file, so it may not name a checkpoint for a library to unpickle.
    shape: dict[str, Any] = {key: int(options[key]) for key in _SHAPE if key in options}
    if spec.library == "timm":
        if not timm.is_model(spec.name) or ":" in spec.name:
            raise UserError(f"This release of timm has no model '{spec.name}'. Upgrade timm.")
        return timm.create_model(spec.name, pretrained=False, **shape)
    if spec.library == "torchvision":
        return torchvision.models.get_model(spec.name, weights=None, **shape)
    with quiet_transformers(spec.name) as transformers:
        config = build_config(transformers, options)
        return transformers.AutoModelForImageClassification.from_config(
            config, trust_remote_code=False
        )
