"""Hugging Face vision encoders as networks that return features."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.base import BackboneSpec, evaluating
from anyshift.encoders.backbones.hub_preprocessing import (
    Preprocessing,
    from_processor,
    from_settings,
)
from anyshift.encoders.backbones.hub_vits import build_vit, timm_state, vit_shape

log = logging.getLogger(__name__)

DEFAULT_SIZE = 224
# This key of `spec.config` holds our `pooling` and `bgr`, beside transformers' own configuration.
# A stored model without it was trained on the mean of the last tokens or maps, and keeps that.
OPTIONS = "anyshift"


def read_preprocessing(name: str) -> Preprocessing:
    """Return what a transformers model does to its images, given its Hub name or its folder."""
    return _preprocessing(name, _image_size(hub.read_config(name)))


def build_config(transformers: Any, values: dict[str, Any]) -> Any:
    """Return a transformers configuration, without the keys that could name code to download."""
    kept = {key: value for key, value in values.items() if "_implementation" not in key}
    return transformers.AutoConfig.for_model(**kept)


def describe_encoder(name: str, size: int | None) -> BackboneSpec:
    config = hub.read_config(name)
    shape = vit_shape(config)
    # timm's ViT resamples its positions to any size, and DINOv2's own 518 px is needlessly slow.
    found = _preprocessing(name, DEFAULT_SIZE if shape else _image_size(config))
    return BackboneSpec(
        name=name,
        library="hub-vit" if shape else "transformers",
        config=shape or _vision_config(name, config) | {OPTIONS: {"bgr": found.bgr}},
        size=size or found.size,
        mean=found.mean,
        std=found.std,
    )


def untrained_encoder(spec: BackboneSpec, *, initialise: bool = True) -> nn.Module:
    """Build the network from `spec` alone, which needs no connection."""
    if spec.library == "hub-vit":
        return build_vit(spec.config, spec.size, initialise=initialise)
    with quiet_transformers(spec.name) as transformers:
        model_class, arguments = _constructor(transformers, spec)
        return _Features(model_class._from_config(**arguments).float(), spec)


def pretrained_encoder(spec: BackboneSpec, file: Path | None = None) -> nn.Module:
    """Build the network with its own weights, or with those in `file`."""
    stored = hub.read_weights(file) if file else hub.read_tensors(hub.weight_files(spec.name))
    refusal = f"{file or spec.name}: these are not weights of {spec.name}"
    if spec.library == "hub-vit":
        network = build_vit(spec.config, spec.size, initialise=False)
        try:
            network.load_state_dict(timm_state(stored, network))
        except (KeyError, RuntimeError) as error:
            raise UserError(f"{refusal} ({' '.join(str(error).split())[:300]}).") from error
        return network
    with quiet_transformers(spec.name) as transformers:
        model_class, arguments = _constructor(transformers, spec)
        if model_class.config_class not in transformers.MODEL_MAPPING:
            # Such a class may not expect the prefix that it has within the whole model.
            stored |= {key.removeprefix("vision_model."): value for key, value in stored.items()}
        model, report = model_class.from_pretrained(
            None, state_dict=stored, output_loading_info=True, **arguments
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"{refusal} ('{missing[0]}' is absent).")
    # A missing norm starts as a sound default, but a missing matrix is random.
    random_pooler = any(model.get_parameter(key).ndim > 1 for key in report["missing_keys"])
    return _Features(model.float(), spec, random_pooler)


def choose_pooling(spec: BackboneSpec, network: nn.Module) -> BackboneSpec:
    """Make a new `network` return its pooled feature, and return a spec that records the choice."""
    if not isinstance(network, _Features):
        return spec
    with evaluating(network):
        output = network.outputs(torch.zeros(1, 3, spec.size, spec.size))
    has_class_token = any(name.endswith("cls_token") for name, _ in network.named_parameters())
    if output.get("pooler_output") is not None and not network.random_pooler:
        network.pooling = "pooler_output"
    elif output.get("cls_token_value") is not None:
        network.pooling = "cls_token_value"
    elif has_class_token and output.last_hidden_state.ndim == 3:
        network.pooling = "class_token"
    options = spec.config[OPTIONS] | {"pooling": network.pooling}
    return spec.model_copy(update={"config": spec.config | {OPTIONS: options}})


@contextmanager
def quiet_transformers(name: str) -> Iterator[Any]:
    """Yield transformers, which is slow to import, with its log off and its errors as UserError."""
    import transformers

    logs = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except Exception as error:  # a bad configuration or a missing package raises many kinds
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{name}: transformers cannot build this model ({cause}).") from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


class _Features(nn.Module):
    """A transformers model that returns one tensor, which the backbone averages unless pooled."""

    def __init__(self, model: Any, spec: BackboneSpec, random_pooler: bool = False) -> None:
        super().__init__()
        if model.main_input_name != "pixel_values":
            raise UserError(f"{spec.name} is not an image encoder.")
        self.model, self.random_pooler = model, random_pooler
        options = spec.config.get(OPTIONS, {})
        self.pooling, self.bgr = options.get("pooling", "mean"), options.get("bgr", False)

    def outputs(self, x: Tensor) -> Any:
        config, inputs = self.model.config, {"pixel_values": x.flip(1) if self.bgr else x}
        if config.model_type == "vit_mae" and not config.mask_ratio:
            # MAE sorts its patches by random noise even when it masks none.
            patches = (x.shape[2] // config.patch_size) * (x.shape[3] // config.patch_size)
            inputs["noise"] = torch.arange(patches, device=x.device).float().expand(x.shape[0], -1)
        return self.model(**inputs, return_dict=True)

    def forward(self, x: Tensor) -> Tensor:
        output = self.outputs(x)
        if self.pooling == "class_token":
            return output.last_hidden_state[:, 0]
        return output["last_hidden_state" if self.pooling == "mean" else self.pooling]


def _vision_config(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Return the configuration of the image encoder, without a text encoder's or any masking."""
    vision = config.get("vision_config") or config
    if "model_type" not in config:
        raise UserError(f"{name}: its {hub.CONFIG} describes no model of transformers or timm.")
    if "model_type" not in vision:
        with quiet_transformers(name) as transformers:
            whole = transformers.AutoConfig.for_model(config["model_type"])
        vision = vision | {"model_type": whole.vision_config.model_type}
    return vision | {"mask_ratio": 0.0} if vision["model_type"] == "vit_mae" else vision


def _constructor(transformers: Any, spec: BackboneSpec) -> tuple[Any, dict[str, Any]]:
    """Return the model's class in transformers, and the arguments that build it."""
    values = {key: value for key, value in spec.config.items() if key != OPTIONS}
    config = build_config(transformers, values)
    arguments = {"config": config}
    # This family's classifier reads a pooler that its bare model leaves out by default.
    if OPTIONS in spec.config and config.model_type == "data2vec-vision":
        arguments["add_pooling_layer"] = True
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)], arguments
    # AutoModel does not list the image encoders of BLIP and of some variants of CLIP.
    return getattr(transformers, type(config).__name__.replace("Config", "Model")), arguments


def _preprocessing(name: str, default_size: int) -> Preprocessing:
    settings = hub.read_preprocessor(name)
    if not settings:
        settings = _family_settings(name)
    names_class = "image_processor_type" in settings or "feature_extractor_type" in settings
    if names_class and "auto_map" not in settings:  # that key names code, which is never run
        path = hub.on_disk(name, hub.PREPROCESSOR) or hub.fetch(name, hub.PROCESSOR)
        with quiet_transformers(name) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(
                path.parent, trust_remote_code=False
            )
            return from_processor(processor, default_size)
    try:
        return from_settings(settings, default_size)
    except (ValueError, TypeError) as error:
        raise UserError(f"{name}: its image processor is not for RGB images ({error}).") from error


@cache  # one command describes its backbone several times
def _warn_of_no_processor(name: str) -> None:
    log.warning(
        f"{name}: found no {hub.PREPROCESSOR}, so images get ImageNet's mean and std. If the model "
        "expects others, save its image processor beside it."
    )


def _family_settings(name: str) -> dict[str, Any]:
    """Return the normalisation of a model without a processor, if its whole family shares one."""
    kind = str(hub.read_config(name).get("model_type"))
    if kind.startswith("siglip"):
        return {"image_mean": 0.5, "image_std": 0.5}
    if kind.startswith(("clip", "blip", "chinese_clip", "altclip")):
        return {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    _warn_of_no_processor(name)
    return {}


def _image_size(config: dict[str, Any]) -> int:
    size = (config.get("vision_config") or config).get("image_size")
    return size if isinstance(size, int) else DEFAULT_SIZE
