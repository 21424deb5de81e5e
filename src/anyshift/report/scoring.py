"""Everything that a run's page says about one labelled set."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from anyshift.data import ImageSet, related_units
from anyshift.evaluation.metrics import (
    Calibration,
    TargetScore,
    calibration,
    score,
    share_interval,
    true_labels,
)
from anyshift.field.samples import drawn_at_random
from anyshift.model.maps import draw_map, evidence_grids
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt
from anyshift.model.shares import Shares
from anyshift.report.charts import Chart, coverage_chart, reliability_chart
from anyshift.report.confusion import Confusion, confusion
from anyshift.report.novel import NovelGroup, novel_groups
from anyshift.report.pictures import picture_url, thumbnail
from anyshift.transforms.streams import stream_order

MISTAKES = 8
SURE = 0.9


class Scoring(NamedTuple):
    """How targets are fed to the model; as for `evaluate`."""

    adapt: str | None
    adapter_settings: Mapping[str, Any] | None
    batch_size: int
    seed: int
    device: str
    names: Mapping[str, str] = {}  # the model's class for each label that is named otherwise
    shares: Shares = None


class Mistake(NamedTuple):
    file: str
    truth: str
    answer: str
    confidence: float
    picture: str
    heat_map: str


class Part(NamedTuple):
    accuracy: float
    images: int
    interval: tuple[float, float] | None = None  # unless none of its images can stand for others
    precision: float | None = None  # of a class: the share of such answers that are right


@dataclass(frozen=True)
class Scored:
    name: str
    adapter: str
    score: TargetScore
    by_column: dict[str, dict[str, Part]]
    by_class: dict[str, Part]
    confusion: Confusion
    calibration: Calibration
    reliability: Chart
    confidence: float  # the mean
    sure_share: float  # of answers at least `SURE` confident
    sure_accuracy: float | None
    mistakes: list[Mistake]  # the most confident first
    interval: tuple[float, float] | None  # of the accuracy
    biased: int  # images that were chosen or learnt from, and so enter no interval
    coverage: Chart
    novel: list[NovelGroup]


def score_set(
    model: Model, predictor: Predictor, images: ImageSet, scoring: Scoring, learnt: Learnt
) -> Scored:
    """Score a set. `learnt` holds the images whose labels the model has seen."""
    labels = true_labels(images, model.classes)
    order = stream_order("shuffled", labels, scoring.seed)
    outputs = predictor.predict(images, order, scoring.batch_size, features=True, novelty=True)
    answers = outputs.labels.numpy()
    confidence = outputs.probabilities.numpy()[np.arange(len(answers)), answers]
    known, right = labels >= 0, answers == labels
    sure = known & (confidence >= SURE)
    bins = calibration(confidence[known], right[known])

    wrong = np.flatnonzero(known & ~right)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]]
    grids = evidence_grids(predictor, images, worst, answers[worst])

    def mistake(index: int, grid: np.ndarray) -> Mistake:
        picture = images.original(index)
        heat_map = draw_map(picture, grid, images.decoding.region)
        return Mistake(
            file="/".join(PurePath(images.paths[index]).parts[-2:]),
            truth=model.classes[labels[index]],
            answer=model.classes[answers[index]],
            confidence=float(confidence[index]),
            picture=picture_url(thumbnail(np.asarray(picture))),
            heat_map=picture_url(thumbnail(np.asarray(heat_map))),
        )

    fair = drawn_at_random(images) & ~learnt.relates_to(images)
    groups = related_units(images)

    def interval(rows: np.ndarray) -> tuple[float, float] | None:
        return share_interval(right, rows & fair, groups) if (rows & fair).any() else None

    def of_class(name: str, recall: float) -> Part:
        members, given = (rows == model.classes.index(name) for rows in (labels, answers))
        precision = float(right[given].mean()) if given.any() else None
        return Part(recall, int(members.sum()), interval(members), precision)

    novel = []
    if outputs.novelty is not None and outputs.features is not None:
        novel = novel_groups(images, outputs.features.numpy(), outputs.novelty.numpy())
    result = score(images, model.classes, answers, outputs.withheld.numpy())
    return Scored(
        name=images.name,
        adapter=predictor.adapter.name,
        score=result,
        by_column={c: _parts(means, images.columns[c]) for c, means in result.by.items()},
        by_class={name: of_class(name, recall) for name, recall in result.recall.items()},
        confusion=confusion(model.classes, labels[known], answers[known]),
        calibration=bins,
        reliability=reliability_chart(images.name, bins),
        confidence=float(confidence[known].mean()),
        sure_share=float(sure[known].mean()),
        sure_accuracy=float(right[sure].mean()) if sure.any() else None,
        mistakes=list(map(mistake, worst.tolist(), grids)),
        interval=interval(fair),
        biased=int((~fair).sum()),
        coverage=coverage_chart(images.name, confidence, right),
        novel=novel,
    )


def _parts(accuracies: Mapping[str, float], keys: np.ndarray) -> dict[str, Part]:
    counts = Counter(keys.tolist())
    return {key: Part(accuracy, counts[key]) for key, accuracy in accuracies.items()}
