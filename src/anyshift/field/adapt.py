"""Saving a model that is adapted to unlabelled images."""

import dataclasses
import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from anyshift.adapters import Adapter
from anyshift.data import ImageSet, require_readable
from anyshift.data.sampling import content_order
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.model.memory import Memory, image_ids
from anyshift.model.model import (
    Model,
    Run,
    open_model,
    open_predictor,
    read_inputs,
    without_rule,
)
from anyshift.model.predictor import Predictor
from anyshift.training.run_folder import RunFolder

log = logging.getLogger(__name__)

REMEMBERED_IMAGES = 500


def adapt(
    run: Run,
    *images: Any,
    out: str | PathLike[str],
    adapt: str = "auto",
    adapter_settings: Mapping[str, Any] | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Model:
    """Adapt a model to unlabelled images, and save it as one that needs no adapter.

    Parameters
    ----------
    run, *images, adapt, adapter_settings, batch_size, seed, device, strict
        As for `predict`.
    out, overwrite
        The folder for the adapted model, and whether a model there may be replaced.

    Returns
    -------
    Model
        Its `info["adaptations"]` says what it was adapted with and on. It keeps its temperature.
        If its features have changed, it no longer remembers its source images.

    Examples
    --------
    >>> adapted = anyshift.adapt("model", "field", out="adapted")
    >>> anyshift.export(adapted, "model.onnx")
    """
    folder = RunFolder(out)
    folder.refuse_input(run)
    model = without_rule(open_model(run))
    predictor = open_predictor(model, adapt, adapter_settings, device)
    adapter = predictor.adapter
    if type(adapter).frozen is Adapter.frozen:
        adapter.frozen()  # its refusal, before any work
    inputs = read_inputs(model, images, strict)
    require_readable(inputs)
    with folder.claim(overwrite) as claim:
        adapted = adapted_model(model, predictor, inputs, batch_size, seed)
        if decision := adapter.decision():
            log.info(decision)
        adapted.save(claim.folder.path)
    log.info(f"Saved the model as it stands after {len(inputs)} images in {folder.path}")
    return adapted


def adapted_model(
    model: Model, predictor: Predictor, images: ImageSet, batch_size: int, seed: int
) -> Model:
    """Return a model that holds what the predictor's adapter learns from `images`."""
    predictor.predict(images, None, batch_size, seed=seed).require_finite()
    classifier = predictor.adapted_classifier()
    # The last update comes after the last answer, so it too may have diverged.
    plain = Predictor(classifier, device=predictor.classifier.head.weight.device)
    plain.predict(images.subset([0])).require_finite()
    record = _record(predictor.adapter, images, batch_size, seed)
    changed = _changed(model.classifier, classifier)
    if not all(name.startswith("head.") for name in changed):
        # The stored features are void. Those of some field images let novelty be measured still.
        sample = images.subset(content_order(images)[:REMEMBERED_IMAGES])
        ids, learnt = torch.from_numpy(image_ids(sample)), classifier.memory.learnt_ids
        unlabelled = torch.full_like(ids, -1)
        classifier.reference = None
        classifier.memory = Memory(torch.from_numpy(learnt), plain.embed(sample), ids, unlabelled)
    info = with_step(model.info, "adaptations", record | {"changed": bool(changed)}, bool(changed))
    return dataclasses.replace(model, classifier=classifier, adapter="none", info=info)


def with_step(
    info: dict[str, Any], kind: str, step: dict[str, Any], changed: bool
) -> dict[str, Any]:
    """Add a step to a model's history. If it changed the model, it takes the source's scores."""
    if changed and info.get("validation"):
        step, info = step | {"validation_before": info["validation"]}, info | {"validation": None}
    return info | {kind: [*info.get(kind, []), step]}


def as_it_predicts(model: Model, images: ImageSet, seed: int, device: str) -> Model:
    """Return the model with its own adapter built in, so that its answers no longer vary."""
    if model.adapter == "none":
        return model
    predictor = Predictor(
        model.classifier, model.adapter, None, device, temperature=model.temperature
    )
    return adapted_model(model, predictor, images, BATCH_SIZE, seed)


def _record(adapter: Adapter, images: ImageSet, batch_size: int, seed: int) -> dict[str, Any]:
    return {
        "adapter": adapter.name,
        "revision": adapter.revision,
        "settings": adapter.settings.model_dump(mode="json"),
        "batch_size": batch_size,
        "seed": seed,
        "decision": adapter.decision(),
        "data": {
            "name": images.name,
            "images": len(images),
            "skipped": len(images.skipped),
            "fingerprint": images.content_key,
        },
    }


def _changed(before: Classifier, after: Classifier) -> list[str]:
    old, new = (classifier.state_dict(keep_vars=True) for classifier in (before, after))
    return [k for k, v in new.items() if k not in old or not (v is old[k] or v.equal(old[k].cpu()))]
