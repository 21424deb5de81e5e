"""How far to trust a model on images that nobody has labelled."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.outputs import check_output
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet, require_readable
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.evaluation.metrics import BLANK, LEVEL, UNEVEN, ClassReport, class_report
from anyshift.field.label_free import Evidence, Verdict, assess, share_bounds
from anyshift.field.labels import Labels, read_labels
from anyshift.field.samples import learnt_images, write_sample
from anyshift.field.wrap import with_source
from anyshift.heads.neighbours import SourceNeighbours
from anyshift.model.model import Model, Run, open_model, read_inputs
from anyshift.model.predictor import AUTO, Predictor, open_predictor
from anyshift.model.rows import Learnt
from anyshift.model.shares import Shares, parse_shares
from anyshift.model.site import SOURCE, Answers, NotFinite, Site
from anyshift.training.calibrating import calibrated
from anyshift.training.source import training_split

log = logging.getLogger(__name__)

SAMPLE_SIZE, LISTED = 50, 10
WIDEST_USEFUL = 0.25  # an interval without labels that is wider than this supports no decision
LOW_ACCURACY = 0.85  # below this, labelling is suggested
CAVEAT = (
    "Without labels this is an informed guess. A broken shortcut can fool it: a model that relies "
    "on a cue such as the background stays confident when the cue stops matching the class."
)


@dataclass(frozen=True)
class Estimate(Tabular):
    """The accuracy to expect, and the shift. Shares are fractions; what is unknown is None.

    With labels, an image of a class that the model lacks counts as an error, and is left out of
    `known_class_accuracy`. Without labels, such images cannot be seen. An image that the model's
    rule leaves to a person is scored by its guess.
    """

    accuracy: float | None  # None: cannot tell, for the `reason` given
    low: float
    high: float
    level: float  # of the interval
    reason: str | None
    needs_labels: bool  # there were none, and the interval is too wide to act on
    labelled: int  # images behind the interval; 0 if it was made without labels
    caveat: str | None
    images: int
    adapter: str
    source_accuracy: float | None  # of this very head, on source images that it did not learn
    shift: float | None  # 0: as close to the source as its own images; 1: all are further
    unfamiliar: float | None  # the share that is further than 95% of the source's own images
    least_familiar: list[dict[str, Any]]  # path, label, confidence, distance
    known_class_accuracy: float | None = None
    unknown_labelled: int = 0  # labelled images of classes that the model lacks
    by_class: ClassReport | None = None  # with labels: each class's recall, with its interval
    abstained: int = 0  # images that the rule leaves to a person
    answered_accuracy: float | None = None  # on the other labelled images, if there are both kinds
    least_error: float | None = None  # that follows from the stated shares

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _rows(self) -> Iterator[dict[str, Any]]:
        nested = ("least_familiar", "by_class")
        yield {key: value for key, value in vars(self).items() if key not in nested}


def estimate(
    run: Run,
    *images: Any,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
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
    run
        A model, or its folder.
    *images
        Any sources of images, as for `anyshift.predict`.
    site
        The site that answers. By default, it is the one that was written last.
    adapt
        A test-time adapter, as for `anyshift.predict`.
    adapter_settings
        The adapter's settings.
    batch_size
        How many images the adapter sees at once.
    seed
        The seed of the sample, and of the order in which an adapter sees the images.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    shares
        Each class's share of the images, as for `predict`. It needs no adapter here: answers whose
        shares differ from these must be wrong, which improves an estimate without labels.
    sample
        A CSV file in which to write a random sample to label.
    sample_size
        The number of images in that sample.
    overwrite
        Whether `sample` may replace a file.
    labels
        That file with its labels filled in, which makes the interval an exact one. Labels that
        were not drawn at random, and those that the model has learnt from, are left out.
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
    names, model = read_class_map(map), open_model(run, site)
    trained = _with_source_rows(model.at_site(SOURCE if SOURCE in model.sites else None), source)
    if not len(trained.active_site.source) and labels is None and sample is None:
        raise UserError(_no_source_rows(model))
    counts = model.record.get("class_counts")
    stated = None if shares is None else np.array(parse_shares(shares, model.classes, counts))
    for_adapter = shares if adapt == AUTO else None
    predictor = open_predictor(model, adapt, for_adapter, adapter_settings, device)
    field, known = read_inputs(model, images, strict), None
    require_readable(field)
    field = field.replace(labels=np.full(len(field), -1), classes=())
    learnt = Learnt() if labels is None and sample is None else _excluded_from_sample(model, field)
    if labels is not None:
        field, collected, known, _ = read_labels([labels], field, model, names, learnt, strict)
        if len(collected):
            log.warning(
                f"{labels}: left out {len(collected)} labels that were not drawn at random, "
                "which would bias the result. `anyshift evaluate` gives the recall on such images."
            )

    bounds = 0.0, 1.0
    score, figures = model.active_site.history.validation, dict[str, Any]()
    figures |= {"shift": None, "unfamiliar": None, "least_familiar": []}
    try:
        answers, features = observe(trained, predictor, field, batch_size, seed)
    except NotFinite:
        if known is not None:
            raise
        verdict = Verdict(None, reason="the model's outputs are not finite")
    else:
        if features is not None and len(trained.active_site.source) > 1:
            figures |= _shift(trained.active_site, features, answers, model.classes, field)
        figures["abstained"] = int(answers.withheld.sum())
        if stated is not None:
            bounds = share_bounds(answers.labels.numpy(), stated)
            figures["least_error"] = 1 - bounds[1]
        if known is not None:
            verdict, measured = _measured(known[known.drawn], answers, model.classes)
            figures |= measured
        elif model.active_site.history.updates:
            verdict = Verdict(None, reason="the model was updated, so its source is no guide")
        elif features is None or trained.active_site.source_logits is None:
            verdict = Verdict(None, reason="the model remembers no held-out source images")
        else:
            verdict = assess(evidence(trained.active_site, features, answers, stated))
    if verdict.accuracy is None:
        verdict = Verdict(None, *bounds, verdict.reason)
    wide = verdict.accuracy is None or verdict.high - verdict.low > WIDEST_USEFUL
    if decision := predictor.adapter.decision():
        log.info(decision)
    if sample is not None:
        write_sample(Path(sample), field, sample_size, seed, learnt)
        log.info(f"Fill in the labels in {sample}, from the top, and give it as --labels.")
    return Estimate(
        **asdict(verdict),
        level=LEVEL,
        needs_labels=known is None and wide,
        labelled=0 if known is None else known.labelled,
        caveat=_caveat(model.classes, stated) if known is None else None,
        images=len(field),
        adapter=predictor.adapter.name,
        source_accuracy=score.accuracy if score else None,
        **figures,
    )


def observe(
    trained: Model,
    predictor: Predictor,
    images: ImageSet,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> tuple[Answers, Tensor | None]:
    """Return the answers of `predict`, and features that compare with `trained`'s source rows."""
    comparable = len(trained.active_site.source) > 0
    same = comparable and not predictor.site.overrides
    answers = predictor.predict(images, None, batch_size, seed=seed, features=same)
    if same or not comparable:
        return answers, answers.features
    return answers, Predictor(trained, device=predictor.device).embed(images, batch_size)


def evidence(
    trained: Site, features: Tensor, answers: Answers, shares: np.ndarray | None = None
) -> Evidence:
    """Return what can be seen without labels, with all confidences at the source's temperature."""
    logits = trained.source_logits, answers.logits
    at_source, given = (trained.answer(None, x).probabilities.numpy() for x in logits)
    source = trained.source.features.numpy(), trained.source.labels.numpy(), at_source
    return Evidence(*source, features.numpy(), given, answers.labels.numpy(), shares)


def _caveat(classes: Sequence[str], shares: np.ndarray | None) -> str:
    if shares is None or shares.max() < UNEVEN * shares.min():
        return CAVEAT
    return (
        f"Always answering '{classes[int(shares.argmax())]}' would score {shares.max():.0%}, so "
        f"this accuracy says little about the rarer classes. {CAVEAT}"
    )


def _with_source_rows(model: Model, source: Any) -> Model:
    """Return the model with remembered source rows, which are rebuilt if it has none."""
    if len(model.active_site.source):
        return model
    if source is not None and "wrapped" in model.record:
        return with_source(model, source)
    if split := training_split(model, source):
        return calibrated(model, split.validation)
    if source is not None:
        raise UserError(
            "The source is not the images and labels that this model was trained on. "
            "Give the same sources in the same order."
        )
    return model


def _no_source_rows(model: Model) -> str:
    if "wrapped" in model.record:
        cause = "This model was wrapped without source images, which an estimate needs."
        way_out = "Name labelled images that it did not train on with --source"
    elif model.record.get("data", {}).get("validation_images") == 0:
        cause = "This model was trained without validation images, which an estimate needs."
        way_out = "Train it with some"
    else:
        cause = "This model remembers no source images, and its training data cannot be found."
        way_out = "Name that data with --source"
    return f"{cause} {way_out}, or label a few of these images with --sample and --labels."


def _excluded_from_sample(model: Model, field: ImageSet) -> Learnt:
    """Return the images whose labels may not stand for `field`.

    Those are the images that the model has learnt from, unless `field` is its own training set.
    """
    learnt, updated = learnt_images(model), model.active_site.learnt
    if (learnt.includes(field) & ~updated.includes(field)).mean() <= 0.5:
        return learnt
    log.warning(
        f"{field.name}: the model was trained on most of these images, so a figure from their "
        "labels says nothing about any others."
    )
    return updated


def _measured(
    known: Labels, answers: Answers, classes: Sequence[str]
) -> tuple[Verdict, dict[str, Any]]:
    """Return the verdict on a random sample, and the fields of an `Estimate` that need labels."""
    given, withheld = (x.numpy()[known.rows] for x in (answers.labels, answers.withheld))
    right, filled = given == known.truth, known.truth != BLANK
    answered = right[filled & ~withheld]
    return Verdict(float(right[filled].mean()), *known.interval(right)), {
        "known_class_accuracy": float(right[known.truth >= 0].mean()),
        "unknown_labelled": int((known.truth == -1).sum()),
        "by_class": class_report(classes, known.truth, given, groups=known.groups),
        "answered_accuracy": float(answered.mean()) if 0 < len(answered) < filled.sum() else None,
    }


def _shift(
    trained: Site, features: Tensor, answers: Answers, classes: Sequence[str], field: ImageSet
) -> dict[str, Any]:
    """Return the fields of an `Estimate` that say how far the images lie from the source."""
    neighbours = SourceNeighbours(trained.source.features.numpy())
    distances = neighbours.distances(features.numpy())
    relative = neighbours.relative_to_median(distances)
    furthest = [
        {
            "path": field.paths[row],
            "label": classes[int(answers.labels[row])],
            "confidence": float(answers.probabilities[row, answers.labels[row]]),
            "distance": float(relative[row]),
        }
        for row in np.argsort(-distances, kind="stable")[:LISTED].tolist()
    ]
    shift, unfamiliar = neighbours.shift(distances), neighbours.unfamiliar(distances)
    return {"shift": shift, "unfamiliar": unfamiliar, "least_familiar": furthest}
