"""Making a `Model` of a classifier that anyshift did not train."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.core.settings import validate
from anyshift.data import Decoding
from anyshift.data.names import composed, format_list
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import BackboneSpec, evaluating
from anyshift.encoders.backbones.checkpoints import configuration, open_checkpoint
from anyshift.encoders.backbones.taking_apart import Parts, take_apart
from anyshift.encoders.backbones.wrapped import (
    as_logits,
    find_output,
    inside_wrappers,
    trial_pictures,
)
from anyshift.evaluation.metrics import summarise, true_labels
from anyshift.model.foreign import refuse_foreign
from anyshift.model.history import Score
from anyshift.model.model import Model, load, new_model, with_site
from anyshift.model.storage import CARD
from anyshift.training.calibrating import calibrated
from anyshift.training.run_folder import RunFolder
from anyshift.training.source import Split, TrainingData

log = logging.getLogger(__name__)

INPUT = ("size", "mean", "std")
NEAR_CHANCE = 1.25  # times the accuracy of guessing
# The largest difference in a probability. The second is for half precision and for a GPU.
EXACT, ROUNDED = 0.001, 0.05


def wrap(
    module: nn.Module | str | PathLike[str],
    classes: Sequence[str] | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    interpolation: Literal["bilinear", "bicubic"] | None = None,
    output: str | int | None = None,
    source: Any = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
) -> Model:
    """Make a model of your own trained classifier, for every function that takes one.

    The module is copied, and is not changed. It is refused unless the model gives the module's own
    probabilities for trial pictures, both before and after saving. Whatever is left unsaid comes
    from a timm or `transformers` model's own configuration, and a torchvision model has ImageNet's
    input. Any other module needs `classes`, `size`, `mean` and `std`.

    Parameters
    ----------
    module
        A torch module that maps normalised RGB or grey images to class scores, or the folder or
        Hub name of a timm or `transformers` classifier. A single score is that of the second of
        two classes.
    classes
        The class names, in the order of the module's outputs.
    size
        The side in pixels to which the whole picture is resized, or a `(height, width)` pair.
    mean
        What is subtracted from pixels in [0, 1]: one number, or one for each channel.
    std
        What they are then divided by.
    interpolation
        The filter that resizes a picture. If neither you nor the module names one, it is bilinear.
    output
        The key or position of the class scores, if the module returns several that could be them.
    source
        Labelled images like those that the module was trained on, but held out from its training.
        They calibrate its confidence, and `estimate`, novelty and drift need them.
    out
        A folder to save the model in.
    overwrite
        Whether a model in `out` may be replaced.

    Returns
    -------
    Model
        Its `save` writes a folder for the command line. A network with code of your own opens only
        with `load(folder, backbone=module)`.

    Examples
    --------
    >>> network = timm.create_model("resnet18", num_classes=3)  # and train it
    >>> model = anyshift.wrap(network, ["dent", "good", "scratch"], source="photos-held-out")
    >>> anyshift.estimate(model, "field").accuracy
    0.71
    >>> model.save("wrapped")
    """
    given = {"classes": classes, "size": size, "mean": mean, "std": std}
    given = {k: x for k, x in (given | {"interpolation": interpolation}).items() if x is not None}
    folder = None if out is None else RunFolder(out)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        network = _open(module, size)
        with torch.autocast("cpu", enabled=False):
            model = _checked_model(network, given, None if output is None else str(output))
    with folder.claim(overwrite) if folder else nullcontext() as claim:
        model = model if source is None else with_source(model, source)
        if claim:
            model.save(claim.folder.path)
            log.info(f"Saved a model of {len(model.classes):,} classes in {out}")
    return model


def with_source(model: Model, data: Any) -> Model:
    """Return a wrapped model that is calibrated on held-out `data`, and remembers it."""
    source, size = TrainingData(data, model.decoding), model.decoding.size
    images = source.images(size)
    lacking = true_labels(images, model.classes) < 0
    if lacking.all():
        raise UserError(
            f"{images.name}: its classes ({format_list(images.classes)}) are not the model's "
            f"({format_list(model.classes)}). Wrap the model with those names as its `classes`."
        )
    if unknown := {images.classes[i] for i in images.labels[lacking]}:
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


def _open(module: Any, size: Any) -> nn.Module:
    if isinstance(module, str | PathLike):
        path = Path(module).expanduser()
        if (path / CARD).is_file():
            raise UserError(f"{path} is already an anyshift model, which every command takes.")
        if path.is_file() or (path.is_dir() and not (path / "config.json").exists()):
            refuse_foreign(path)
        name = str(path) if path.exists() else str(module).removeprefix("hf://")
        return open_checkpoint(name, None if size is None else _shape(size))
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UserError(f"wrap takes an ordinary torch module, not a {type(module).__name__}.")
    return inside_wrappers(module)


def _checked_model(module: nn.Module, given: dict[str, Any], output: str | None) -> Model:
    stated = configuration(module, read_files=not given.keys() >= set(INPUT))
    names = _class_names(given.get("classes"), stated.get("classes"))
    values = stated | given
    if unknown := [f"`{key}`" for key in INPUT if key not in values]:
        raise UserError(
            f"{type(module).__name__} does not say what input it was trained on, and a guess could "
            f"change its answers. Give {', '.join(unknown)}. ImageNet's are size=224, "
            "mean=(0.485, 0.456, 0.406) and std=(0.229, 0.224, 0.225), and pixels that were only "
            "scaled to [0, 1] have mean=0 and std=1."
        )
    spec, decoding = _input(type(module).__name__, values)
    parts = take_apart(module, spec, len(names), output)
    spec = parts.backbone.spec
    if spec.config["grey"] and len({*zip(spec.mean, spec.std, strict=True)}) > 1:
        raise UserError(
            f"{spec.name} takes grey images, so give the one `mean` and the one `std` that it was "
            "trained with. For pixels that were only scaled to [0, 1], they are 0 and 1."
        )
    info = {"wrapped": {"library": spec.library, "name": spec.name}}
    model = new_model(_classifier(parts, len(names)), names, decoding, record=info)
    _compare(model, module, parts.probabilities)
    if spec.library == "custom":
        log.warning(
            f"{spec.name} has code of your own, which is not saved. Once saved, the model opens "
            f"only in Python, with anyshift.load(RUN, backbone={spec.name}(...))."
        )
    return model


def _input(name: str, values: Mapping[str, Any]) -> tuple[BackboneSpec, Decoding]:
    """Describe the module's input. One that is not square is decoded at its longer side."""
    height, width = _shape(values["size"])
    config = {"bgr": values.get("bgr", False)}
    reading = {"size": max(height, width), "interpolation": values.get("interpolation", "bilinear")}
    if height != width:
        config["shape"] = reading["resize"] = [height, width]
    decoding = validate(Decoding, reading)
    scaling = {key: np.ravel(values[key]).tolist() for key in ("mean", "std")}
    scaling = {key: value * 3 if len(value) == 1 else value for key, value in scaling.items()}
    about = {"name": name, "library": "custom", "size": decoding.size, "config": config}
    return validate(BackboneSpec, about | scaling), decoding


def _shape(size: Any) -> tuple[int, int]:
    sides = np.ravel(size)
    if sides.dtype.kind not in "iu" or len(sides) not in (1, 2) or sides.min() < 1:
        raise UserError(f"`size` is a number of pixels, or a height and a width, not {size}.")
    return int(sides[0]), int(sides[-1])


def _class_names(given: Any, stated: Sequence[str] | None) -> tuple[str, ...]:
    classes = stated if given is None else given
    if classes is None or isinstance(classes, str | set | frozenset | Mapping):
        raise UserError("Give `classes` (--classes): its names, in the order of its outputs.")
    names, own = (tuple(composed(str(n).strip()) for n in x) for x in (classes, stated or ()))
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise UserError(f"`classes` needs two or more different names, not: {format_list(names)}.")
    if set(names) == set(own) and names != own:
        raise UserError(
            f"The model's configuration has these classes in another order: {format_list(own)}. "
            "Leave out `classes` (--classes), or correct the configuration."
        )
    return names


def _classifier(parts: Parts, classes: int) -> Classifier:
    classifier, last = Classifier(parts.backbone, classes).eval().requires_grad_(False), parts.head
    # A single score is the second class's logit, against 0 for the first.
    classifier.head.weight.zero_()[-last.out_features :] = last.weight.detach()
    classifier.head.bias.zero_()[-last.out_features :] = (
        0 if last.bias is None else last.bias.detach()
    )
    return classifier


def _compare(model: Model, module: nn.Module, returns_probabilities: bool) -> None:
    """Refuse a model that does not give the module's answers, before and after it is saved."""
    spec = model.network.backbone.spec
    pictures = trial_pictures(*spec.config.get("shape", (spec.size, spec.size)))
    pictures = pictures[..., :1].repeat(3, -1) if spec.config["grey"] else pictures
    weight = next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))
    exact = weight.is_cpu and weight.element_size() >= 4
    step = "in its own precision"
    try:
        expected = _own_probabilities(module, spec, pictures, weight, returns_probabilities)
        step = "once it is wrapped"
        gap = np.abs(model.predict_proba(list(pictures), device="cpu") - expected).max()
        if gap <= (EXACT if exact else ROUNDED):
            step = "once it is saved and opened again"
            with tempfile.TemporaryDirectory() as folder:
                model.save(folder)
                opened = load(folder, backbone=module)
            found = opened.predict_proba(list(pictures), batch_size=1, device="cpu")
            gap = np.abs(found - expected).max()
    except OSError:  # a full disk is no fault of the module
        raise
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"{spec.name} cannot be wrapped, as it fails {step}: {error}") from error
    if not gap <= (EXACT if exact else ROUNDED):
        raise UserError(
            f"{spec.name} cannot be wrapped, as its probabilities differ by {gap:.3f} {step}. Its "
            "scores must depend only on the image and its own weights, and not on a hook's state."
        )


def _own_probabilities(
    module: nn.Module, spec: BackboneSpec, pictures: np.ndarray, like: Tensor, squashed: bool
) -> np.ndarray:
    """Run the user's own module on pictures of its own shape, without any of anyshift's steps."""
    x = torch.from_numpy((pictures / 255 - spec.mean) / spec.std).permute(0, 3, 1, 2)
    x = x[:, :1] if spec.config["grey"] else x.flip(1) if spec.config["bgr"] else x
    with evaluating(module):
        returned = module(x.contiguous().to(like.dtype).to(like.device))
    scores = find_output(returned, spec.config["output"]).float().cpu().reshape(len(x), -1)
    logits = as_logits(scores) if squashed else scores
    return nn.functional.pad(logits, (int(logits.shape[1] == 1), 0)).softmax(1).numpy()
