"""Finding, by running it, what a user's classifier takes and returns, and where its head is."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.blueprints import library_model, make_blueprint, replace_layer
from anyshift.encoders.backbones.copying import copy_module
from anyshift.encoders.backbones.cutting import UNCUT
from anyshift.encoders.backbones.wrapped import (
    Tap,
    Wrapper,
    output_parts,
    trial_input,
    wrapped_backbone,
)

MOST_NESTING = 3  # of the dictionaries and tuples that a module returns

INDEPENDENT = (
    "gives each class an independent probability, as for images with several labels, while an "
    "anyshift model gives each image one class. Wrap a module that returns one of those outputs, "
    "with two class names. If each image has just one class, wrap its scores before the sigmoid."
)


Outputs = dict[tuple[str, ...], Tensor]  # by their keys or positions in what a module returns


class Parts(NamedTuple):
    backbone: Backbone
    head: nn.Linear
    probabilities: bool  # the module returns those, and not logits


@torch.no_grad()
def take_apart(module: nn.Module, spec: BackboneSpec, classes: int, output: str | None) -> Parts:
    """Return a backbone and a head, on copies of the weights, that give the module's logits.

    The head is the module's last linear layer. If its answers come from anything else, the
    features are its logits and the head passes them on. `spec` describes the input.
    """
    if not all(isinstance(x, Tensor) and not x.is_quantized for x in module.state_dict().values()):
        raise UserError(
            f"{spec.name} holds quantised weights or other state that cannot be saved as plain "
            "tensors. Wrap the float model that it was made from."
        )
    network, x = _float_copy(module), trial_input(spec)
    wrapper = Wrapper(network, spec.config, own_code=True)
    rows = _first_pass(wrapper, x, spec)
    wrapper.config["output"] = _choose_output(rows, classes, output, spec.name)
    scores = _steady_scores(wrapper, x, spec.name)
    wrapper.config["squeezes"] = True
    with suppress(Exception):
        wrapper.model(wrapper.fit(x[:1]))
        wrapper.config["squeezes"] = False
    head, removal, probabilities = _find_head(wrapper, x, scores) or _no_head(wrapper, x, scores)
    if probabilities and scores.shape[1] > 1 and not _close(scores.sum(1), torch.ones(len(x))):
        raise UserError(f"{spec.name} {INDEPENDENT}")
    config = wrapper.config | {"removed": [], "logarithm": False} | removal
    spec = spec.model_copy(update={"config": config, "cuts": UNCUT, "staged": False})
    backbone = wrapped_backbone(spec, network)
    return Parts(_rebuilt(backbone, network, x) or backbone, head, probabilities)


def _float_copy(module: nn.Module) -> nn.Module:
    network = copy_module(module)
    network.cpu().float().eval()  # a module's own `train` may return nothing
    return network


def _first_pass(wrapper: Wrapper, x: Tensor, spec: BackboneSpec) -> Outputs:
    """Return the network's outputs for RGB images, or else set the wrapper to grey ones."""
    causes = []
    for grey in (False, True):
        wrapper.config["grey"] = grey
        try:
            returned = wrapper.model(wrapper.fit(x))
        except Exception as error:  # the user's code may raise anything
            causes.append(f"it fails with: {error}")
            continue
        rows = {
            path: tensor.reshape(len(x), -1)
            for path, tensor in _tensors(returned, ())
            if tensor.is_floating_point() and tensor.shape[:1] == (len(x),)
        }
        if rows:
            return rows
        causes.append(f"it returns a {type(returned).__name__} without such a row.")
    height, width = spec.config.get("shape") or (spec.size, spec.size)
    raise UserError(
        f"{spec.name} does not turn grey or RGB images of {height} x {width} px into a row of "
        f"class scores for each. Check `size`, and what its `forward` returns. For RGB, {causes[0]}"
    )


def _choose_output(rows: Outputs, classes: int, output: str | None, name: str) -> list[str]:
    """Return the path of the one tensor of class scores among the network's outputs."""
    listing = ", ".join(f"'{'.'.join(path)}' has {x.shape[1]}" for path, x in rows.items())
    if output is not None:
        rows = {path: x for path, x in rows.items() if ".".join(path) == output}
        if not rows:
            raise UserError(f"{name} returns nothing called '{output}'. Of its outputs, {listing}.")
    fitting = {path: x for path, x in rows.items() if x.shape[1] == classes}
    if classes == 2 and not fitting:
        fitting = {path: x for path, x in rows.items() if x.shape[1] == 1}
    if not fitting:
        width = next(iter(rows.values())).shape[1]
        found = f"has {width} outputs" if len(rows) == 1 else f"returns several tensors ({listing})"
        raise UserError(f"{name} {found}, but there are {classes} classes.")
    if ("logits",) in fitting:
        return ["logits"]
    for path in list(fitting):  # logits and their probabilities are the same answer
        if any(other != path and _ending(x, fitting[path]) for other, x in fitting.items()):
            del fitting[path]
    if len(fitting) > 1:
        raise UserError(
            f"{name} returns several tensors that could be its class scores ({listing}). "
            "Name the right one as `output`."
        )
    return list(next(iter(fitting)))


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < MOST_NESTING:
        for name, part in output_parts(value).items():
            yield from _tensors(part, (*path, name))


def _steady_scores(wrapper: Wrapper, x: Tensor, name: str) -> Tensor:
    """Return the scores, unless they depend on more than each image and the saved weights."""
    own, others = set(map(id, wrapper.modules())), []

    def note(layer: nn.Module, _: Any) -> None:
        if id(layer) not in own and list(layer.parameters()):
            others.append(type(layer).__name__)

    with register_module_forward_pre_hook(note):
        scores = wrapper(x)
    if others:
        raise UserError(
            f"{name} runs a {others[0]} that it reaches through a plain list or a closure, so its "
            "weights would not be saved. Keep layers as attributes or in an nn.ModuleList."
        )
    if not scores.isfinite().all():
        raise UserError(f"{name} gives scores that are not numbers. Check its weights and `std`.")
    if not _close(wrapper(x[2:]), scores[2:], 1e-3):
        raise UserError(
            f"{name} gives different scores for the same image, by chance or by the other images "
            "in its batch. Make it deterministic in `eval()` mode, and wrap it again."
        )
    return scores


def _find_head(
    wrapper: Wrapper, x: Tensor, scores: Tensor
) -> tuple[nn.Linear, dict[str, Any], bool] | None:
    """Return the linear layer that gives the scores, how to remove it, and if they are squashed."""
    for name, layer in reversed(list(wrapper.model.named_modules())):
        if name and isinstance(layer, nn.Linear) and layer.out_features == scores.shape[1]:
            for tap in (None, layer.out_features):  # a mean after the layer needs the first
                replace_layer(wrapper.model, name, Tap(tap) if tap else nn.Identity())
                ending = None
                with suppress(Exception):  # the rest of the user's code may need the layer
                    ending = _ending(F.linear(wrapper(x), layer.weight, layer.bias), scores)
                replace_layer(wrapper.model, name, layer)
                if ending == "sigmoid" and scores.shape[1] > 1:
                    raise UserError(f"{type(wrapper.model).__name__} {INDEPENDENT}")
                if ending:
                    return layer, {"removed": [name], "tap": tap}, ending != "logits"
    return None


def _no_head(wrapper: Wrapper, x: Tensor, scores: Tensor) -> tuple[nn.Linear, dict[str, Any], bool]:
    """Return a head that passes the scores on. Logits, unlike probabilities, follow the input."""
    identity = nn.Linear(scores.shape[1], scores.shape[1], bias=False)
    nn.init.eye_(identity.weight)
    seen = torch.cat([scores, wrapper(100 * x), wrapper(-100 * x)])
    probabilities = not ((seen < 0) | (seen > 1 + 1e-5)).any()
    return identity, {"logarithm": probabilities}, probabilities


def _ending(logits: Tensor, scores: Tensor) -> str | None:
    """Return the name of the function that makes `scores` of `logits`, if it is a usual one."""
    if logits.shape != scores.shape:
        return None
    if _close(logits, scores) or (scores.shape[1] > 1 and _close(logits.log_softmax(1), scores)):
        return "logits"
    for name, form in ("softmax", logits.softmax(1)), ("sigmoid", logits.sigmoid()):
        # The tolerance is relative, or any two saturated outputs would look the same.
        if torch.allclose(form, scores, rtol=1e-3, atol=1e-30):
            return name
    return None


def _close(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def _rebuilt(backbone: Backbone, network: nn.Module, x: Tensor) -> Backbone | None:
    """Return the same backbone as the libraries build it, if they can."""
    with suppress(Exception):  # a blueprint that is wrong may fail in any way
        blueprint = make_blueprint(network)
        base = library_model(blueprint) or {"library": "torch", "name": backbone.spec.name}
        config = backbone.spec.config | {"blueprint": blueprint}
        changes = {"library": base["library"], "name": base["name"], "config": config}
        # The spec goes through JSON, as it will when it is saved.
        saved = backbone.spec.model_copy(update=changes).model_dump_json()
        twin = wrapped_backbone(BackboneSpec.model_validate_json(saved))
        twin.load_state_dict(backbone.state_dict())
        if _close(twin(x), backbone(x)):
            return twin
    return None
