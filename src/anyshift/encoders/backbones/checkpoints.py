"""Trained classifiers of timm and `transformers`: opening one, and what it says of its input."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
from PIL.Image import Resampling
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    ImageNetInfo,
    infer_imagenet_subset,
)
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.blueprints import build, takes_grey
from anyshift.encoders.backbones.hub_encoders import (
    build_config,
    quiet_transformers,
    read_preprocessing,
)
from anyshift.encoders.backbones.hub_preprocessing import from_settings
from anyshift.encoders.backbones.taking_apart import INDEPENDENT

_NO_HEAD = "To train a classifier on it, give it to `anyshift train` as --backbone."


def open_checkpoint(name: str, size: tuple[int, int] | None) -> nn.Module:
    """Build the classifier in a folder or a Hub repository, from JSON and safetensors alone."""
    if Path(name).is_dir() and not Path(name, hub.CONFIG).is_file():
        raise UserError(
            f"{name}: has no {hub.CONFIG}. Name a folder that `save_pretrained` of transformers or "
            "`save_for_hf` of timm wrote, with safetensors weights."
        )
    if not Path(name).exists() and "/" not in name:
        if name not in timm.list_pretrained():
            raise UserError(f"{name}: no such folder, and not a name such as owner/model.")
        name = f"timm/{name}"
    saved = hub.read_config(name)
    if "architecture" in saved:  # only timm writes this key
        return _open_timm(name, saved, size)
    if "model_type" not in saved:
        raise UserError(f"{name}: its {hub.CONFIG} describes no model of transformers or timm.")
    return _open_transformers(name, saved)


def configuration(module: Any, read_files: bool) -> dict[str, Any]:
    """Return what a model's library says of its classes and its input."""
    found: dict[str, Any] = {}
    if type(module).__module__.startswith("torchvision."):  # which documents one input for all
        found = {"size": 224, "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    if hasattr(getattr(module, "config", None), "id2label"):
        found = _of_transformers(module.config, read_files and not hasattr(module, "timm_model"))
    network = getattr(module, "timm_model", module)  # transformers may hold one of timm's models
    if config := getattr(network, "pretrained_cfg", None):
        found |= _of_timm(
            network, getattr(getattr(module, "config", None), "pretrained_cfg", config)
        )
    if labels := found.get("classes"):  # ImageNet has two kinds of crane
        counts = Counter(labels)
        found["classes"] = [f"{n} ({i})" if counts[n] > 1 else n for i, n in enumerate(labels)]
    return {key: value for key, value in found.items() if value}


def _of_timm(network: nn.Module, config: dict[str, Any]) -> dict[str, Any]:
    fixed = getattr(getattr(network, "patch_embed", None), "img_size", None)
    found = {key: config.get(key) for key in ("mean", "std")}
    if takes_grey(network):  # as in timm's own transforms
        found = {key: value and [float(np.mean(value))] for key, value in found.items()}
    found["size"] = fixed or config.get("input_size", ())[1:]
    found["interpolation"] = "bicubic" if config.get("interpolation") == "bicubic" else None
    if isinstance(labels := config.get("label_names"), dict):
        labels = [labels[key] for key in sorted(labels, key=int)]
    return found | ({"classes": labels} if labels else {})


def _of_transformers(config: Any, read_files: bool) -> dict[str, Any]:
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        raise UserError(f"This {config.model_type} model {INDEPENDENT}")
    if config.problem_type == "regression":
        raise UserError(f"This {config.model_type} model was trained for regression, not classes.")
    labels = [config.id2label[key] for key in sorted(config.id2label)]
    found = {"size": getattr(config, "image_size", None), "classes": labels}
    if read_files and config.name_or_path:
        with suppress(UserError):  # its files are gone, so the user will be asked
            found |= _of_processor(config.name_or_path, getattr(config, "num_channels", 3))
    return found


def _of_processor(name: str, channels: int) -> dict[str, Any]:
    if not (settings := hub.read_preprocessor(name)):
        return {}
    # The processor of a grey model refuses the colours by which any other is measured.
    found = (from_settings(settings, 0) if channels == 1 else read_preprocessing(name))._asdict()
    found["interpolation"] = "bicubic" if settings.get("resample") == Resampling.BICUBIC else None
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = crop or settings.get("size")
    shape = [size.get(side) for side in ("height", "width")] if isinstance(size, dict) else [0]
    if all(shape) and shape[0] != shape[1]:
        found["size"] = shape
    return {key: value for key, value in found.items() if value}


def _open_timm(name: str, saved: dict[str, Any], size: tuple[int, int] | None) -> nn.Module:
    config = dict(saved.get("pretrained_cfg") or saved)
    outputs = saved.get("num_classes", config.get("num_classes"))
    if outputs == 0:
        raise UserError(f"{name}: an encoder without a classifier. {_NO_HEAD}")
    # DistributedDataParallel and transformers' wrapper for timm add these prefixes.
    state = {re.sub(r"^(module|timm_model)\.", "", k): x for k, x in _weights(name).items()}
    options = dict(saved.get("model_args") or {})
    if (first := state.get(f"{config.get('first_conv')}.weight")) is not None and first.ndim == 4:
        options |= {"in_chans": 1} if first.shape[1] == 1 else {}
    sized = config.get("fixed_input_size") or "pos_embed" in state
    if sized and (side := size or config.get("input_size", ())[1:]):
        options.setdefault("img_size", side)
    labels = saved.get("label_names") or config.get("label_names")
    options["num_classes"] = len(labels or ()) if outputs is None else outputs
    blueprint = {"library": "timm", "name": str(saved["architecture"]), "options": options}
    try:
        network: Any = build(blueprint)
        # timm records this choice beside the arguments, and not among them.
        pool = getattr(network, "global_pool", None)
        if isinstance(pool, str) and saved.get("global_pool", pool) != pool:
            options["global_pool"] = saved["global_pool"]
            network = build(blueprint)
        network.load_state_dict(state)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"{name}: its weights do not fit the model that its {hub.CONFIG} describes. If it was "
            f"trained at another size, give that as --size. {' '.join(str(error).split())[:300]}"
        ) from error
    if not labels and hub.without_prefix(name).startswith("timm/") and not Path(name).exists():
        labels = _imagenet_labels(options["num_classes"])
    network.pretrained_cfg = config | {"architecture": blueprint["name"], "label_names": labels}
    network._model_args = options  # where timm itself records them, in its later releases
    return network.eval()


def _imagenet_labels(outputs: int) -> list[str] | None:
    """Return the names that timm leaves out of its own repositories."""
    if subset := infer_imagenet_subset({"num_classes": outputs}):
        return [text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions()]
    return None


def _open_transformers(name: str, saved: dict[str, Any]) -> nn.Module:
    with quiet_transformers(name) as transformers:
        config = build_config(transformers, saved)
        offered = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), ())
        kinds = {x.__name__: x for x in (offered if isinstance(offered, tuple) else [offered])}
        stated = (saved.get("architectures") or [*kinds, saved["model_type"]])[0]
        if stated not in kinds:
            raise UserError(f"{name}: {stated} is no image classifier of transformers. {_NO_HEAD}")
        network, report = kinds[stated].from_pretrained(
            None, config=config, state_dict=_weights(name), output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name}: its weights lack '{missing[0]}', so it is no trained classifier.")
    network.config.name_or_path = name
    return network.float().eval()


def _weights(name: str) -> dict[str, Tensor]:
    return hub.read_tensors(hub.weight_files(name))
