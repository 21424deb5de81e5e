"""Everything that a run's page says about one labelled set."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anyshift.data import related_units
from anyshift.evaluation.metrics import Calibration, TargetScore, calibration, score, share_interval
from anyshift.report.answered import Answered
from anyshift.report.charts import Chart, coverage_chart, misses_chart, reliability_chart
from anyshift.report.confusion import Confusion, confusion
from anyshift.report.misses import MissCurve, miss_curves
from anyshift.report.mistakes import Confusions, by_confusion

SURE = 0.9


class Part(NamedTuple):
    accuracy: float
    images: int
    interval: tuple[float, float] | None = None  # unless its images cannot stand for others
    precision: float | None = None  # of a class: the share of such answers that are right


@dataclass(frozen=True)
class Scored:
    name: str
    fair: bool  # its images were neither chosen nor learnt from, so they may judge the model
    score: TargetScore
    by_column: dict[str, dict[str, Part]]
    by_class: dict[str, Part]
    confusion: Confusion
    calibration: Calibration
    reliability: Chart
    confidence: float  # the mean
    sure_share: float  # of answers at least `SURE` confident
    sure_accuracy: float | None
    mistakes: Confusions
    interval: tuple[float, float] | None  # of the accuracy, if the set is fair
    coverage: Chart
    miss_curves: list[MissCurve]
    misses: Chart | None


def score_labelled(found: Answered) -> list[Scored]:
    """Score a set's labelled images. Those that would bias the figures are scored apart."""
    parts = {
        "": found.fair,
        ", chosen for labelling": ~found.drawn & ~found.learnt,
        ", learnt from": found.learnt,
    }
    return [
        _score(found.subset(rows & found.labelled, found.images.name + ending))
        for ending, rows in parts.items()
        if (found.truth[rows] >= 0).any()
    ]


def _score(found: Answered) -> Scored:
    images, classes, labels, answers = found.images, found.classes, found.truth, found.answers
    known, right, confidence = labels >= 0, answers == labels, found.confidence
    sure = known & (confidence >= SURE)
    bins = calibration(confidence[known], right[known])
    fair, groups = bool(found.fair.all()), related_units(images)

    def interval(rows: np.ndarray) -> tuple[float, float] | None:
        return share_interval(right, rows, groups) if fair else None

    def of_class(name: str, recall: float) -> Part:
        members, given = (rows == classes.index(name) for rows in (labels, answers))
        precision = float(right[given].mean()) if given.any() else None
        return Part(recall, int(members.sum()), interval(members), precision)

    result = score(images, classes, answers, found.outputs.withheld.numpy(), groups)
    curves = miss_curves(found)
    return Scored(
        name=images.name,
        fair=fair,
        score=result,
        by_column={c: _parts(means, images.columns[c]) for c, means in result.by.items()},
        by_class={name: of_class(name, recall) for name, recall in result.recall.items()},
        confusion=confusion(classes, labels[known], answers[known]),
        calibration=bins,
        reliability=reliability_chart(images.name, bins),
        confidence=float(confidence[known].mean()),
        sure_share=float(sure[known].mean()),
        sure_accuracy=float(right[sure].mean()) if sure.any() else None,
        mistakes=by_confusion(found, found.mistakes),
        interval=interval(found.labelled),
        coverage=coverage_chart(images.name, confidence, right),
        miss_curves=curves,
        misses=misses_chart(images.name, curves) if curves else None,
    )


def _parts(accuracies: Mapping[str, float], keys: np.ndarray) -> dict[str, Part]:
    counts = Counter(keys.tolist())
    return {key: Part(accuracy, counts[key]) for key, accuracy in accuracies.items()}
