"""Where backbones come from: timm, Hugging Face, a weights file or the user's own module."""

import re
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from anyshift.core.errors import UserError, suggest
from anyshift.core.hub_errors import hub_failure_reason
from anyshift.core.settings import validate
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.blueprints import without_loading
from anyshift.encoders.backbones.copying import runnable_copy
from anyshift.encoders.backbones.cutting import UNCUT, assemble, find_cuts
from anyshift.encoders.backbones.hub_encoders import (
    choose_pooling,
    describe_encoder,
    pretrained_encoder,
    untrained_encoder,
)
from anyshift.encoders.backbones.wrapped import is_wrapped, wrapped_backbone

DEFAULT_BACKBONE = "resnet18.a1_in1k"
PRETRAINED, SCRATCH = "pretrained", "none"  # any other value of `weights` is a file


def describe(source: str | nn.Module, size: int | None = None) -> BackboneSpec:
    """Return a backbone's full name, size and normalisation, without loading its weights."""
    stored: dict[str, Any] = {}
    if isinstance(source, nn.Module):
        name, library = type(source).__name__, "custom"
        config = getattr(source, "pretrained_cfg", {})
    elif hub.is_hub_name(source := _plain_name(source)):
        saved = hub.read_config(source)
        if "architecture" not in saved:  # only timm writes this key
            return describe_encoder(source, size)
        name, library, config = source, "timm", saved.get("pretrained_cfg") or saved
        if not timm.is_model(architecture := str(saved["architecture"])):
            raise UserError(f"{source}: timm has no architecture '{architecture}'. Upgrade timm.")
        stored = {
            "architecture": architecture,
            "model_args": saved.get("model_args") or {},
            "num_classes": saved.get("num_classes", config.get("num_classes", 1000)),
        }
    else:
        config = _timm_config(source)
        name, library = source.partition(".")[0], "timm"
        name += f".{config['tag']}" if config.get("tag") else ""
    values = {
        "name": name,
        "library": library,
        "config": stored,
        "size": size or config.get("input_size", (224,))[-1],
        "mean": config.get("mean", IMAGENET_DEFAULT_MEAN),
        "std": config.get("std", IMAGENET_DEFAULT_STD),
    }
    return validate(BackboneSpec, values, name)


def create_backbone(
    source: str | nn.Module = DEFAULT_BACKBONE,
    size: int | None = None,
    weights: str = PRETRAINED,
    *,
    standardise: bool = False,
    int8: bool = False,
) -> Backbone:
    """Build a backbone with exactly the weights asked for. The user's own module is copied."""
    spec = describe(source, size).model_copy(update={"standardise": standardise, "int8": int8})
    if weights == PRETRAINED and spec.config:  # only a folder or a repository has a `config`
        spec = spec.model_copy(update={"commit": hub.commit(spec.name)})
    if isinstance(source, nn.Module):
        network, probe = runnable_copy(source), spec.size
    elif spec.library != "timm":
        file = None if weights in (PRETRAINED, SCRATCH) else _weights_path(weights)
        network = untrained_encoder(spec) if weights == SCRATCH else pretrained_encoder(spec, file)
        probe = spec.size
    else:
        network = _timm_network(spec, weights)
        # At a small size the last stages shrink to one pixel and cannot be told from the pool.
        probe = spec.size if _has_fixed_size(spec) else 128
    try:
        spec = choose_pooling(spec, network)
        found = find_cuts(network, probe)
        cuts, layout = found or (UNCUT, "maps")
        spec = spec.model_copy(update={"cuts": cuts, "layout": layout, "staged": bool(found)})
        return Backbone(spec, assemble(network, cuts)).train()
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{spec.name} cannot take RGB images of {spec.size} px: {error}") from error


def rebuild_backbone(spec: BackboneSpec, module: nn.Module | None = None) -> Backbone:
    """Build the backbone that `spec` describes, without its trained weights."""
    if spec.library == "custom" and module is None:
        raise UserError(
            f"This model was trained on your own {spec.name} module, whose code is not saved. "
            f"Open it in Python: anyshift.load(RUN, backbone={spec.name}(...))."
        )
    if is_wrapped(spec):
        return wrapped_backbone(spec, module)
    if spec.library == "timm":
        return Backbone(spec, assemble(_timm_network(spec, SCRATCH), spec.cuts))
    if module is None or spec.library != "custom":
        return Backbone(spec, assemble(untrained_encoder(spec, initialise=False), spec.cuts))
    return Backbone(spec, assemble(runnable_copy(module), spec.cuts))


def _plain_name(source: str) -> str:
    """Drop timm's prefixes, and name a model that timm lists as timm does."""
    name = hub.without_prefix(source)
    short = name.removeprefix("timm/")
    if name == short or Path(name, hub.CONFIG).is_file():
        return name
    # With `hf-hub:`, it may be one of timm's repositories that the installed release does not list.
    return short if name == source or short in timm.list_pretrained() else source


def _has_fixed_size(spec: BackboneSpec) -> bool:
    if "img_size" in spec.config.get("model_args", {}):
        return True
    return bool(_timm_config(spec.config.get("architecture", spec.name)).get("fixed_input_size"))


def _timm_config(name: str) -> dict[str, Any]:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = suggest(architecture, timm.list_models())
        if not hint.startswith("Did"):
            hint = f"Use a timm name, such as {DEFAULT_BACKBONE}, or a Hugging Face owner/model."
        raise UserError(f"Unknown backbone '{name}'. {hint}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise UserError(f"{architecture} has no weights '{tag}'. {suggest(name, tags)}") from None
    return config.to_dict() if config else {}


def _timm_network(spec: BackboneSpec, weights: str) -> nn.Module:
    # Only a model from a folder or a repository has a `config`; any other is one that timm lists.
    name = spec.config.get("architecture", spec.name)
    architecture, saved = name.partition(".")[0], spec.config.get("model_args", {})
    options = without_loading(saved)
    options["num_classes"] = 0
    if "img_size" in saved or _timm_config(architecture).get("fixed_input_size"):
        options["img_size"] = spec.size
    if weights not in (PRETRAINED, SCRATCH):
        return _with_weights(spec, hub.read_weights(_weights_path(weights)), weights, options)
    if weights == PRETRAINED and spec.config:
        stored = hub.read_tensors(hub.weight_files(spec.name))
        return _with_weights(spec, stored, spec.name, options)
    try:
        return timm.create_model(name, pretrained=weights == PRETRAINED, **options)
    except Exception as error:  # the Hub's client raises its own errors and its transport's
        cause = hub_failure_reason(error)
        if weights == SCRATCH:
            raise UserError(f"Could not build {architecture} at {spec.size} px: {cause}") from error
        raise hub.Unavailable(
            f"Could not get the pretrained weights of {name}: {cause}.\nGive a local copy with "
            "--weights FILE.safetensors, or train from scratch with --weights none."
        ) from error


def _with_weights(
    spec: BackboneSpec, stored: dict[str, Tensor], source: str, options: dict[str, Any]
) -> nn.Module:
    name = spec.config.get("architecture", spec.name)
    # DistributedDataParallel and transformers' wrapper for timm add these prefixes.
    state = {re.sub(r"^(module|timm_model)\.", "", key): value for key, value in stored.items()}
    # timm's loader resizes position embeddings, but it lets missing weights pass in silence.
    overlay = {"state_dict": dict(state), "custom_load": False}
    if spec.config:
        overlay["num_classes"] = spec.config["num_classes"]
    try:
        network = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    except (RuntimeError, KeyError, ValueError, TypeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{source}: these are not weights of {name}. {cause}") from error
    wanted = [key for key in network.state_dict() if not key.endswith("num_batches_tracked")]
    if missing := [key for key in wanted if key not in state]:
        raise UserError(
            f"{source}: these are not weights of {name}. "
            f"{len(missing)} of {len(wanted)} tensors are missing, such as '{missing[0]}'."
        )
    return network


def _weights_path(weights: str) -> Path:
    if not (path := Path(weights)).exists():
        raise UserError(f"{path}: no such file. Weights are '{PRETRAINED}', '{SCRATCH}' or a file.")
    return path
