"""Making a `Model` of a classifier that anyshift did not train."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from anyshift.core.errors import UserError
from anyshift.core.settings import validate
from anyshift.data import Decoding
from anyshift.data.names import composed, format_list
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import BackboneSpec
from anyshift.encoders.backbones.hub_encoders import read_preprocessing
from anyshift.encoders.backbones.wrapped import take_apart
from anyshift.evaluation.metrics import summarise, true_labels
from anyshift.model.history import Score
from anyshift.model.model import Model, new_model, with_site
from anyshift.training.calibrating import calibrated
from anyshift.training.source import Split, TrainingData

log = logging.getLogger(__name__)

USUAL: dict[str, Any] = {"size": 224, "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
NEAR_CHANCE = 1.25  # times the accuracy of guessing


def wrap(
    module: nn.Module,
    classes: Sequence[str] | None = None,
    *,
    size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    interpolation: Literal["bilinear", "bicubic"] | None = None,
    source: Any = None,
) -> Model:
    """Make a model of your own trained classifier, for every function that takes one.

    The module is copied, and is not changed. Whatever is left unsaid comes from a timm or
    `transformers` model's own configuration.

    Parameters
    ----------
    module
        A torch module that maps normalised RGB images to class scores, such as a torchvision,
        timm or `transformers` classifier. A single score is that of the second of two classes.
    classes
        The class names, in the order of the module's outputs.
    size, interpolation
        The side in pixels to which the whole picture is resized, and the filter for that.
    mean, std
        The normalisation of pixels in [0, 1]. If neither you nor the module gives them, or the
        size, a warning says that ImageNet's are used.
    source
        Labelled images like those that the module was trained on, but held out from its training.
        They calibrate its confidence, and `estimate`, novelty and drift need them.

    Returns
    -------
    Model
        Its `save` writes a folder for the command line. A network that torchvision, timm or
        `transformers` cannot rebuild by name opens only with `load(folder, backbone=module)`.

    Examples
    --------
    >>> model = anyshift.wrap(network, ["cat", "dog"], size=224, mean=MEAN, std=STD, source="val")
    >>> anyshift.estimate(model, "field").accuracy
    0.71
    >>> model.save("model")
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UserError(f"wrap takes an ordinary torch module, not a {type(module).__name__}.")
    while isinstance(inner := _inside_wrapper(module), nn.Module):
        module = inner
    given: dict[str, Any] = {"classes": classes, "size": size, "mean": mean, "std": std}
    given = {key: value for key, value in given.items() if value is not None}
    values = _configuration(module, read_files=not USUAL.keys() <= given.keys()) | given
    if guessed := [f"{key}={value}" for key, value in USUAL.items() if key not in values]:
        log.warning(f"Assuming {', '.join(guessed)}. If it was trained otherwise, tell wrap so.")
    values = USUAL | values
    filter_name = interpolation or values.get("interpolation", "bilinear")
    decoding = validate(Decoding, {"size": values["size"], "interpolation": filter_name})
    scaling = {key: np.ravel(values[key]).tolist() for key in ("mean", "std")}
    scaling = {key: value * 3 if len(value) == 1 else value for key, value in scaling.items()}
    about = {"name": type(module).__name__, "library": "custom", "size": decoding.size}
    about["config"] = {"bgr": values.get("bgr", False)}
    names = _class_names(values.get("classes"))

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        classifier = _classifier(module, validate(BackboneSpec, about | scaling), len(names))
    spec = classifier.backbone.spec
    info = {"wrapped": {"library": spec.library, "name": spec.name}}
    model = new_model(classifier, names, decoding, record=info)
    return model if source is None else with_source(model, source)


def with_source(model: Model, data: Any) -> Model:
    """Return a wrapped model that is calibrated on held-out `data`, and remembers it."""
    source, size = TrainingData(data, model.decoding), model.decoding.size
    images = source.images(size)
    if unknown := {
        images.classes[i] for i in images.labels[true_labels(images, model.classes) < 0]
    }:
        log.warning(
            f"{images.name}: left out classes that the model lacks: {format_list(sorted(unknown))}."
        )
    model = calibrated(model, images)
    site = model.active_site
    scores = summarise(site.head(site.source.features), site.source.labels.numpy())
    present = len(site.source.labels.unique())
    if present > 1 and scores["balanced_accuracy"] < NEAR_CHANCE / present:
        log.warning(
            f"The model gets only {scores['accuracy']:.0%} of {images.name} right. Check the order "
            "of `classes`, and that `size`, `mean` and `std` are those that it was trained with."
        )
    score = Score(basis="held-out", images=len(site.source), **scores)
    record = {**model.record, "data": source.record(size, Split(images.subset([]), images))}
    return dataclasses.replace(with_site(model, site.with_history(validation=score)), record=record)


def _inside_wrapper(module: nn.Module) -> nn.Module | None:
    """Return the network inside `torch.compile`, `DataParallel` or its distributed form."""
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return getattr(module, "module" if parallel else "_orig_mod", None)


def _configuration(module: Any, read_files: bool) -> dict[str, Any]:
    """Return what a timm or `transformers` model says of its classes and its input."""
    if config := getattr(module, "pretrained_cfg", None):
        side = getattr(getattr(module, "patch_embed", None), "img_size", config.get("input_size"))
        found = {key: config.get(key) for key in ("mean", "std")}
        found |= {"size": side and side[-1], "classes": config.get("label_names")}
        found["interpolation"] = "bicubic" if config.get("interpolation") == "bicubic" else None
    elif hasattr(getattr(module, "config", None), "id2label"):
        config = module.config
        labels = [config.id2label[key] for key in sorted(config.id2label)]
        found = {"size": getattr(config, "image_size", None), "classes": labels}
        if read_files and config.name_or_path:
            with suppress(UserError):  # its files are gone, so a warning will name what is assumed
                found |= read_preprocessing(config.name_or_path)._asdict()
        if len(set(labels)) < len(labels):  # as ImageNet's two kinds of crane are
            counts = Counter(labels)
            found["classes"] = [f"{n} ({i})" if counts[n] > 1 else n for i, n in enumerate(labels)]
    else:
        found = {}
    return {key: value for key, value in found.items() if value}


def _class_names(classes: Any) -> tuple[str, ...]:
    if classes is None or isinstance(classes, str | set | frozenset | Mapping):
        raise UserError("Give `classes`: a list of names, in the order of the module's outputs.")
    names = tuple(composed(str(name).strip()) for name in classes)
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise UserError(f"`classes` needs two or more different names, not: {format_list(names)}.")
    return names


def _classifier(module: nn.Module, spec: BackboneSpec, classes: int) -> Classifier:
    backbone, last = take_apart(module, spec)
    if last.out_features != classes and (last.out_features, classes) != (1, 2):
        raise UserError(
            f"{spec.name} has {last.out_features} outputs, but there are {classes} classes."
        )
    classifier = Classifier(backbone, classes).eval().requires_grad_(False)
    # A single score is the second class's logit, against 0 for the first.
    classifier.head.weight.zero_()[-last.out_features :] = last.weight.detach()
    classifier.head.bias.zero_()[-last.out_features :] = (
        0 if last.bias is None else last.bias.detach()
    )
    return classifier
