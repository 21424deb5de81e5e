"""Describing a network as JSON, from which it is rebuilt without its owner's code.

A blueprint has one of three forms.

| Keys | Describes |
|---|---|
| `layer`, `arguments` | a layer of `torch.nn` |
| `children` | an `nn.Sequential` of other blueprints, by name |
| `library`, `name`, `options` | a model of torchvision, timm or `transformers`, with any `layers` and `attributes` that were changed |
"""  # noqa: E501

import inspect
import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any, get_type_hints

import timm
import torch
import torchvision
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.hub_encoders import build_config, quiet_transformers

Blueprint = dict[str, Any]

# These arguments of `timm.create_model` open files, so a model's configuration may not set them.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")


class OwnCode(Exception):
    """A module is not made of the libraries' parts alone."""


def make_blueprint(module: nn.Module) -> Blueprint:
    """Return a blueprint of the same layers as `module`. The caller checks its answers."""
    if type(module) is nn.Sequential:
        return {"children": {name: make_blueprint(x) for name, x in _children(module).items()}}
    if _is_torch_layer(module):
        return _layer(module)
    found = []
    for blueprint in _library_models(module):
        with suppress(Exception):  # a guess that is wrong may fail in any way
            with _Weightless() if blueprint["library"] == "torchvision" else nullcontext():
                twin = build(blueprint)
            if type(twin) is not type(module):
                continue
            blueprint |= {"layers": {}, "attributes": {}}
            _note_changes(twin, module, "", blueprint)
            if _shapes(_changed(twin, blueprint)) == _shapes(module):
                found.append(blueprint)
    if not found:
        raise OwnCode
    return min(found, key=lambda one: len(one["layers"]) + len(one["attributes"]))


def library_model(blueprint: Blueprint) -> Blueprint | None:
    """Return the first library model that a blueprint holds, if it holds one."""
    inner = map(library_model, blueprint.get("children", {}).values())
    return blueprint if "library" in blueprint else next(filter(None, inner), None)


def build(blueprint: Blueprint) -> nn.Module:
    """Build an untrained network. A blueprint is a user's file, so it cannot have files opened."""
    if "children" in blueprint:
        return nn.Sequential(OrderedDict((k, build(x)) for k, x in blueprint["children"].items()))
    if "layer" in blueprint:
        if blueprint["layer"] not in nn.modules.__all__:
            raise UserError(f"This release of torch has no layer '{blueprint['layer']}'.")
        arguments = {key: _from_json(value) for key, value in blueprint["arguments"].items()}
        return getattr(nn, blueprint["layer"])(**arguments)
    builder = {"timm": _timm, "torchvision": _torchvision, "transformers": _transformers}
    return _changed(
        builder[blueprint["library"]](blueprint["name"], blueprint["options"]), blueprint
    )


def replace_layer(network: nn.Module, name: str, layer: nn.Module | None) -> None:
    path, _, child = name.rpartition(".")
    parent = network.get_submodule(path)
    if layer is None and isinstance(parent, nn.Sequential | nn.ModuleList):
        delattr(parent, child)
    else:
        setattr(parent, child, layer)


def takes_grey(network: nn.Module) -> bool:
    return next((x.in_channels for x in network.modules() if isinstance(x, nn.Conv2d)), 3) == 1


def _timm(name: str, options: Mapping[str, Any]) -> nn.Module:
    if not timm.is_model(name) or ":" in name:
        raise UserError(f"This release of timm has no model '{name}'. Upgrade timm.")
    return timm.create_model(name, pretrained=False, **without_loading(options))


def _torchvision(name: str, options: Mapping[str, Any]) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise UserError(f"This release of torchvision has no classifier '{name}'. Upgrade it.")
    shape = {key: int(options[key]) for key in ("num_classes", "image_size") if key in options}
    quick = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return torchvision.models.get_model(name, weights=None, **shape, **quick)


def _transformers(name: str, options: Mapping[str, Any]) -> nn.Module:
    values = dict(options)
    if values.get("model_args"):  # its wrapper for timm passes them on
        values["model_args"] = without_loading(values["model_args"])
    with quiet_transformers(name) as transformers:
        return transformers.AutoModelForImageClassification.from_config(
            build_config(transformers, values), trust_remote_code=False
        )


def without_loading(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in options.items() if not k.startswith(_LOADING_ARGUMENTS)}


def _library_models(module: Any) -> Iterator[Blueprint]:
    """Yield each library model that `module` may have started as."""
    home = type(module).__module__
    if home.startswith("transformers.") and hasattr(module, "config"):
        config = json.loads(module.config.to_json_string(use_diff=False))
        options = config | {"_name_or_path": "", "architectures": [type(module).__name__]}
        yield {"library": "transformers", "name": type(module).__name__, "options": options}
    elif name := getattr(module, "pretrained_cfg", {}).get("architecture"):
        options = {k: x for k, x in getattr(module, "_model_args", {}).items() if _is_plain(x)}
        options |= {"num_classes": module.num_classes}
        options |= {"in_chans": 1} if takes_grey(module) else {}
        if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
            yield {"library": "timm", "name": name, "options": options | {"img_size": size}}
        yield {"library": "timm", "name": name, "options": options}
    elif home.startswith("torchvision.models."):
        options = {"image_size": module.image_size} if hasattr(module, "image_size") else {}
        for name in torchvision.models.list_models(torchvision.models):
            if get_type_hints(torchvision.models.get_model_builder(name))["return"] is type(module):
                yield {"library": "torchvision", "name": name, "options": options}


def _note_changes(twin: nn.Module, module: nn.Module, prefix: str, blueprint: Blueprint) -> None:
    """Add to the blueprint the layers and the attributes in which `module` differs from `twin`."""
    if blueprint["library"] != "transformers":  # whose configuration holds them all
        old, new = _attributes(twin), _attributes(module)
        changes = {prefix + key: new[key] for key in old if new.get(key, old[key]) != old[key]}
        blueprint["attributes"] |= changes
    before, after = _children(twin), _children(module)
    for name in before | after:
        was, now = before.get(name), after.get(name)
        if was is None or now is None or type(was) is not type(now):
            blueprint["layers"][prefix + name] = None if now is None else make_blueprint(now)
        elif not _is_torch_layer(now):
            _note_changes(was, now, f"{prefix}{name}.", blueprint)
        elif _layer(was) != _layer(now):
            blueprint["layers"][prefix + name] = _layer(now)


def _changed(network: nn.Module, blueprint: Blueprint) -> nn.Module:
    for name, layer in blueprint.get("layers", {}).items():
        replace_layer(network, name, layer and build(layer))
    for name, value in blueprint.get("attributes", {}).items():
        path, _, key = name.rpartition(".")
        if key in _attributes(owner := network.get_submodule(path)):
            setattr(owner, key, _from_json(value))
    return network


def _is_torch_layer(module: nn.Module) -> bool:
    kind = type(module)
    container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    return getattr(nn, kind.__name__, None) is kind and not (container or _children(module))


def _layer(layer: nn.Module) -> Blueprint:
    """Read a layer's arguments from the attributes of the same names, as torch keeps them."""
    values = _attributes(layer)
    if hasattr(layer, "bias"):
        values["bias"] = layer.bias is not None
    parameters = inspect.signature(type(layer).__init__).parameters
    arguments = {
        k: values[k] for k, p in parameters.items() if values.get(k, p.default) != p.default
    }
    return {"layer": type(layer).__name__, "arguments": arguments}


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children by name. `named_children` would leave out one that is used twice."""
    return {name: child for name, child in module._modules.items() if child is not None}


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return the module's own settings that JSON can hold."""
    public = {k: x for k, x in vars(module).items() if not k.startswith("_") and k != "training"}
    return {key: value for key, value in public.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


class _Weightless(TorchFunctionMode):
    """Builds layers whose weights have a shape and no values, which takes no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = (kwargs or {}) | ({"device": "meta"} if func is torch.empty else {})
        target = args[0] if args else kwargs.get("tensor")
        in_place = re.fullmatch(r"[a-z_]+[a-z]_", getattr(func, "__name__", ""))
        if in_place and getattr(target, "is_meta", False):  # initialising it would take seconds
            return target
        return func(*args, **kwargs)
