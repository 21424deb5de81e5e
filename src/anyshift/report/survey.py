"""What a run's page says about a target without looking at its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anyshift.core.errors import UserError
from anyshift.field.estimate import Estimate, estimate
from anyshift.heads.neighbours import ShiftLevel, shift_level
from anyshift.model.model import Model
from anyshift.report.answered import Answered, Scoring
from anyshift.report.novel import NovelGroup, novel_groups
from anyshift.report.pictures import Card, cards

LEAST_SURE = 12


class Share(NamedTuple):
    """How often a class is the answer, and how common it was expected to be."""

    name: str
    images: int
    share: float
    expected: float | None


@dataclass(frozen=True)
class Survey:
    name: str
    estimate: Estimate | None  # if some of the images that may judge the model have no label
    spread: list[Share]  # the commonest answer first
    withheld: int
    least_sure: list[Card]
    novel: list[NovelGroup]

    @property
    def shift_level(self) -> ShiftLevel | None:
        if self.estimate is None or self.estimate.shift is None:
            return None
        return shift_level(self.estimate.shift, self.estimate.images)


def survey(
    model: Model, found: Answered, scoring: Scoring, expected: Sequence[float] | None
) -> Survey:
    """Describe a target's answers. `expected` has each class's share, if that is known."""
    counts = np.bincount(found.answers, minlength=len(found.classes)).tolist()
    spread = [
        Share(name, count, count / len(found.answers), expected[label] if expected else None)
        for label, (name, count) in enumerate(zip(found.classes, counts, strict=True))
        if count or (expected and expected[label])
    ]
    least_sure = np.argsort(found.confidence, kind="stable")[:LEAST_SURE]
    return Survey(
        name=found.images.name,
        estimate=_estimate(model, found, scoring) if (found.fair & ~found.labelled).any() else None,
        spread=sorted(spread, key=lambda share: -share.images),
        withheld=int(found.outputs.withheld.sum()),
        least_sure=list(cards(found, least_sure).values()),
        novel=novel_groups(found),
    )


def _estimate(model: Model, found: Answered, scoring: Scoring) -> Estimate | None:
    options = {key: value for key, value in scoring._asdict().items() if key != "names"}
    try:
        return estimate(model, found.images.subset(found.fair), **options)
    except UserError:  # the same options have just been used, so it lacks source images
        return None
