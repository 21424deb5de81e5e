"""How far to trust a model on images that nobody has labelled."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import UserError
from anyshift.core.outputs import check_output
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet, require_readable
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.evaluation.metrics import LEVEL, exact_interval
from anyshift.field.label_free import Evidence, Verdict, assess
from anyshift.field.samples import Labels, learnt_ids, read_labels, write_sample
from anyshift.field.wrap import with_source
from anyshift.model.memory import image_ids
from anyshift.model.model import (
    Model,
    Run,
    open_model,
    open_predictor,
    read_inputs,
    source_neighbours,
)
from anyshift.model.predictor import NotFinite, Outputs, Predictor
from anyshift.training.calibrating import calibrated
from anyshift.training.source import training_split

log = logging.getLogger(__name__)

SAMPLE_SIZE, LISTED = 50, 10
CAVEAT = (
    "Without labels this is an informed guess. A broken shortcut can fool it: a model that relies "
    "on a cue such as the background stays confident when the cue stops matching the class."
)


@dataclass(frozen=True)
class Estimate(Tabular):
    """The accuracy to expect, and the shift. Shares are fractions; what is unknown is None.

    `accuracy` is that on the classes which the model has. With labels, `overall_accuracy` counts
    images of any other class as errors. Without labels it is None, since they cannot be seen.
    """

    accuracy: float | None  # None: cannot tell, for the `reason` given
    low: float
    high: float
    level: float  # of the interval
    reason: str | None
    labelled: int  # images behind the interval; 0 if it was made without labels
    caveat: str | None
    images: int
    adapter: str
    source_accuracy: float | None  # on held-out source images, without an adapter
    shift: float | None  # 0: as close to the source as its own images; 1: all are further
    unfamiliar: float | None  # the share that is further than 95% of the source's own images
    least_familiar: list[dict[str, Any]]  # path, label, confidence, distance
    overall_accuracy: float | None = None
    overall_low: float | None = None
    overall_high: float | None = None
    unknown_labelled: int = 0  # labelled images of classes that the model lacks

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _rows(self) -> Iterator[dict[str, Any]]:
        yield {key: value for key, value in vars(self).items() if key != "least_familiar"}


def estimate(
    run: Run,
    *images: Any,
    adapt: str | None = None,
    adapter_settings: Mapping[str, Any] | None = None,
    sample: str | PathLike[str] | None = None,
    sample_size: int = SAMPLE_SIZE,
    labels: str | PathLike[str] | None = None,
    map: ClassMap = None,
    source: Any = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Estimate:
    """Estimate the accuracy of `predict` on images, whose own labels are never used.

    Parameters
    ----------
    run, *images, adapt, adapter_settings, batch_size, seed, device, strict
        As for `predict`.
    sample, sample_size, overwrite
        A CSV file for a random sample to label, its length, and whether it may replace a file.
    labels
        That file with its labels filled in, which makes the interval an exact one. Labels that
        `label` chose, and those that the model has learnt from, are left out.
    map
        As for `evaluate`.
    source
        For a model that remembers no source images: its training data or, if it was wrapped,
        labelled images that it did not train on.

    Returns
    -------
    Estimate
        The `accuracy` with its interval, and how far the images have shifted.

    Examples
    --------
    >>> result = anyshift.estimate("model", "field")
    >>> result.low, result.accuracy, result.high
    (0.43, 0.59, 0.76)
    """
    if sample is not None:
        # An earlier sample is never taken for our own, since someone may be filling it in.
        sample = check_output(sample, "sample.csv", lambda _: False, overwrite, [*images, labels])
        if sample_size < 1:
            raise UserError(f"A sample needs at least 1 image, not {sample_size}.")
    names, stored = read_class_map(map), open_model(run)
    model = _with_reference(stored, source)
    if model.classifier.reference is None and labels is None and sample is None:
        raise UserError(_no_reference(model))
    if labels is None and model is not stored and stored.info.get("adaptations"):
        log.warning(
            "This model was adapted away from its source, which the estimate was not measured for. "
            "Prefer the original model with --adapt."
        )
    predictor = open_predictor(stored, adapt, adapter_settings, device)  # as `predict` opens it
    predictor.temperature = model.temperature
    field = read_inputs(model, images, strict)
    require_readable(field)
    field = field.replace(labels=np.full(len(field), -1), classes=())
    learnt = np.empty(0) if labels is None and sample is None else _unfair_ids(model, field)
    known = None if labels is None else read_labels(labels, field, model, names, learnt)

    overall: dict[str, Any] = {}
    try:
        probabilities, evidence = observe(model, predictor, field, batch_size, seed)
    except NotFinite:
        if known is not None:
            raise
        verdict, evidence = Verdict(None, reason="the model's outputs are not finite"), None
    else:
        if known is not None:
            verdict, overall = _proven(known, probabilities.argmax(1))
        elif model.info.get("updates"):
            verdict = Verdict(None, reason="the model was updated, so its source is no guide")
        elif evidence is None:
            verdict = Verdict(None, reason="the model remembers no held-out source images")
        else:
            verdict = assess(evidence)
    if decision := predictor.adapter.decision():
        log.info(decision)
    if sample is not None:
        write_sample(Path(sample), field, sample_size, seed, learnt)
        log.info(f"Fill in the labels in {sample}, from the top, and give it as --labels.")
    return Estimate(
        **asdict(verdict),
        level=LEVEL,
        labelled=0 if known is None else int((known.truth >= 0).sum()),
        caveat=CAVEAT if known is None else None,
        images=len(field),
        adapter=predictor.adapter.name,
        source_accuracy=evidence.source_accuracy if evidence else None,
        **_shift(model, evidence, field),
        **overall,
    )


def observe(
    model: Model,
    predictor: Predictor,
    images: ImageSet,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> tuple[np.ndarray, Evidence | None]:
    """Return the probabilities of `predict` and, if the model has a reference, the evidence."""
    reference = model.classifier.reference
    outputs = predictor.predict(images, None, batch_size, seed=seed, features=reference is not None)
    if reference is None or outputs.features is None:
        return outputs.probabilities, None
    at_source = predictor.classify(reference.features)
    if reference.logits is not None:
        at_source = Outputs(reference.logits, predictor.temperature)
    return outputs.probabilities, Evidence(
        reference.features.numpy(),
        reference.labels.numpy(),
        at_source.probabilities,
        outputs.features.numpy(),
        predictor.classify(outputs.features).probabilities,
        outputs.probabilities,
    )


def _with_reference(model: Model, source: Any) -> Model:
    """Return the model with a reference, which is rebuilt from its source if it has none."""
    if model.classifier.reference is not None:
        return model
    if source is not None and "wrapped" in model.info:
        return with_source(model, source)
    if split := training_split(model, source):
        return calibrated(model, split.validation)
    if source is not None:
        raise UserError(
            "The source is not the images and labels that this model was trained on. "
            "Give the same sources in the same order."
        )
    return model


def _no_reference(model: Model) -> str:
    if "wrapped" in model.info:
        cause = "This model was wrapped without source images, which an estimate needs."
        way_out = "Name labelled images that it did not train on with --source"
    elif model.info.get("data", {}).get("validation_images") == 0:
        cause = "This model was trained without validation images, which an estimate needs."
        way_out = "Train it with some"
    else:
        cause = "This model remembers no source images, and its training data cannot be found."
        way_out = "Name that data with --source"
    return f"{cause} {way_out}, or label a few of these images with --sample and --labels."


def _unfair_ids(model: Model, field: ImageSet) -> np.ndarray:
    """Return the ids of the images whose labels may not stand for `field`.

    Those are the images that the model has learnt from, unless `field` is its own training set.
    """
    learnt, updated = learnt_ids(model), model.classifier.memory.updated_ids
    if np.isin(image_ids(field), np.setdiff1d(learnt, updated)).mean() <= 0.5:
        return learnt
    log.warning(
        f"{field.name}: the model was trained on most of these images, so a figure from their "
        "labels says nothing about any others."
    )
    return updated


def _proven(known: Labels, predicted: np.ndarray) -> tuple[Verdict, dict[str, Any]]:
    """Return the verdict on the model's own classes, and the fields for that on all images."""
    right, blank = int((predicted[known.rows] == known.truth).sum()), len(known.passed_over)
    count, own = len(known.rows), int((known.truth >= 0).sum())
    low, high = exact_interval(right, count - right, blank)
    overall = {"overall_accuracy": right / count, "overall_low": low, "overall_high": high}
    verdict = Verdict(right / own, *exact_interval(right, own - right, blank))
    return verdict, overall | {"unknown_labelled": count - own}


def _shift(model: Model, seen: Evidence | None, field: ImageSet) -> dict[str, Any]:
    """Return the fields of an `Estimate` that say how far the images lie from the source."""
    if seen is None or (neighbours := source_neighbours(model)) is None:
        return {"shift": None, "unfamiliar": None, "least_familiar": []}
    distances = neighbours.distances(seen.features)
    relative = neighbours.relative_to_median(distances)
    furthest = [
        {
            "path": field.paths[row],
            "label": model.classes[seen.probabilities[row].argmax()],
            "confidence": float(seen.probabilities[row].max()),
            "distance": float(relative[row]),
        }
        for row in np.argsort(-distances, kind="stable")[:LISTED].tolist()
    ]
    shift, unfamiliar = neighbours.shift(distances), neighbours.unfamiliar(distances)
    return {"shift": shift, "unfamiliar": unfamiliar, "least_familiar": furthest}
