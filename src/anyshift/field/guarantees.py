"""Rules with finite-sample guarantees, from a random labelled sample. This is arithmetic only.

Each candidate rule is a hypothesis under an exact binomial test, and the tests are ordered so that
a bad rule passes with a chance of at most `RISK` in all (Angelopoulos et al., Learn then Test,
2021). The candidates come from the unlabelled field, so the labels are used only once.

Related images make every test stricter, by `label_weight`. The promise is then still about single
images, but it extends from the field's own groups to new ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from anyshift.core.errors import UserError
from anyshift.evaluation.metrics import BLANK, LEVEL, label_weight, share_interval
from anyshift.field.labels import Labels
from anyshift.heads.rule import Rule

RISK = 1 - LEVEL
STEPS = 100  # candidate rules, from the strictest to one that answers every image
HEADROOM = 1.5  # a run of tests starts where it expects this many times the answers that it needs
# A limit lies this far below the probability that sets it, so that rounding moves no image across.
MARGIN = 1 - 1e-4
MOST_LABELS = 100_000  # that a message suggests
GROUP_ADVICE = (
    "Above all, give images of more clips, patients or lots. If the promise need not extend to new "
    "patients or lots, add --group-column none."
)


@dataclass(frozen=True)
class Field:
    """A model's outputs for all field images and then for any collected ones, and the labels."""

    classes: Sequence[str]
    probabilities: np.ndarray
    labels: Labels
    pool: np.ndarray  # the rows from which the random sample was drawn


def fit_rule(field: Field, max_error: float | None, min_recall: Mapping[str, float]) -> Rule:
    """Return the most generous rule that the labels prove, or say what it would take.

    Without `max_error`, each class in `min_recall` is answered from a lower probability. With it,
    no answer is changed, and an image that goes to a person is not missed.
    """
    for name, recall in min_recall.items():
        _require_members(field, name, recall)
    if max_error is None:
        thresholds = {name: _class_threshold(field, name, x) for name, x in min_recall.items()}
        return Rule(class_thresholds=thresholds)
    labels, confidence = field.labels, field.probabilities.max(1)
    _require_sample(labels, max_error)
    if not min_recall:
        _require_meaning(field, max_error)
    own = confidence[field.pool]
    limits = MARGIN * np.quantile(own, np.linspace(1, 0, STEPS + 1)[1:], method="lower")
    limits[-1] = 0
    answered = confidence[labels.rows] >= limits[:, None]  # (step, label)
    answers = field.probabilities[labels.rows].argmax(1)
    shares = (own >= limits[:, None]).mean(1)
    proven = _prove_error(labels, answered, answers != labels.truth, shares, max_error)
    for name, recall in min_recall.items():
        label = field.classes.index(name)
        proven &= _keeps_recall(labels, label, answered & (answers != label), recall)
    if not proven.any():
        raise UserError(
            "The labels prove no rule that keeps both the error and the recall. Ask for the recall "
            "alone, or improve the model with `anyshift label` and `anyshift update`."
        )
    return Rule(min_confidence=float(limits[proven].min()))


def labels_needed(rate: float, risk: float = RISK) -> int:
    """Return how many observations without a failure prove that failures are at most `rate`."""
    return math.ceil(math.log(risk) / math.log(1 - rate))


def _passes(failures: np.ndarray, count: np.ndarray, rate: float, risk: float) -> np.ndarray:
    """Return where so few failures are unlikely at `rate`. The counts need not be whole."""
    return (count > failures) & (betainc(count - failures, failures + 1, 1 - rate) <= risk)


def _effective(
    failed: np.ndarray, counted: np.ndarray, labels: Labels
) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's failures and count, as if they came from unrelated images."""
    weight = label_weight(counted, labels.groups)
    return weight * (failed & counted).sum(1), weight * counted.sum(1)


def _as_counted(labels: Labels, counted: np.ndarray) -> str:
    """Give the number of some labels, and what is left of it if they are related."""
    count, worth = int(counted.sum()), int(labels.effective(counted) + 1e-9)
    return f"{count}" if worth == count else f"{count}, which count as {worth} as they are related"


def _group_advice(labels: Labels, counted: np.ndarray) -> str:
    return f" {GROUP_ADVICE}" if 2 * labels.effective(counted) <= counted.sum() > 0 else ""


def _require_members(field: Field, name: str, recall: float) -> None:
    labels = field.labels
    members = labels.truth == field.classes.index(name)
    if (missing := (needed := labels_needed(1 - recall)) - labels.effective(members)) > 0:
        share = max(labels.effective(members & labels.drawn), 1) / labels.labelled
        raise UserError(
            f"A recall of {recall:.4g} takes at least {needed} labels of '{name}', and there are "
            f"{_as_counted(labels, members)}. Collect {math.ceil(missing)} more that the model has "
            f"not learnt from, as from a scrap bin, in a folder such as scrap/{name}, and add "
            f"--labels scrap. Or label about {labels.labelled + math.ceil(missing / share)} random "
            f"images in all.{_group_advice(labels, members)}"
        )


def _require_sample(labels: Labels, rate: float) -> None:
    if labels.effective(labels.drawn) < (least := labels_needed(rate)):
        raise UserError(
            f"An error of at most {rate:.4g} takes at least {least} random labels, and more if any "
            f"is wrong. There are {_as_counted(labels, labels.drawn)}. Draw more with "
            f"`anyshift label --random`.{_group_advice(labels, labels.drawn)}"
        )


def _require_meaning(field: Field, rate: float) -> None:
    """Refuse a limit on the error unless the sample shows that a constant answer would break it."""
    labels, common = field.labels, field.labels.commonest
    others = labels.drawn & (labels.truth != common) & (labels.truth != BLANK)
    if share_interval(others, labels.drawn, labels.groups)[0] > rate:
        return
    counts = np.bincount(labels.truth[labels.truth >= 0], minlength=len(field.classes))
    counts[common] = -1
    raise UserError(
        f"Always answering '{field.classes[common]}' is wrong on only {others.sum()} of these "
        f"{labels.labelled} labels, and may well meet an error of {rate:.4g}. That limit could "
        "hold while every other class is missed. Ask for the recall of each class that matters, as "
        f"in --min-recall {field.classes[int(counts.argmax())]}=0.9, or for a smaller --max-error."
    )


def _keeps_recall(labels: Labels, label: int, missed: np.ndarray, recall: float) -> np.ndarray:
    """Test rules by the images that each would miss. A blank row counts wherever it hurts."""
    counted = (labels.truth == label) | (missed & (labels.truth == BLANK))
    return _passes(*_effective(missed, counted, labels), 1 - recall, RISK)


def _class_threshold(field: Field, name: str, recall: float) -> float:
    label = field.classes.index(name)
    labels = field.labels[np.isin(field.labels.truth, (label, BLANK))]
    scores = field.probabilities[labels.rows, label]
    limits = MARGIN * np.unique([0, *scores[labels.truth == label]])
    return float(limits[_keeps_recall(labels, label, scores < limits[:, None], recall)].max())


def _prove_error(
    labels: Labels, answered: np.ndarray, wrong: np.ndarray, shares: np.ndarray, rate: float
) -> np.ndarray:
    """Return which candidates are proven. Each run of tests goes on until its first failure.

    Strict rules answer small `shares` of the field, and fail for want of evidence. So runs start at
    several places, which depend on the sample's size alone, and share the risk.
    """
    errors, counts = _effective(wrong, answered & labels.drawn, labels)
    runs = _runs(counts[-1], rate)
    passes, proven = _passes(errors, counts, rate, RISK / runs), np.zeros(STEPS, bool)
    for run in range(runs):
        share = HEADROOM * labels_needed(rate, RISK / runs) * 2**run / counts[-1]
        start = min(int(shares.searchsorted(share)), STEPS - 1)
        proven[start:] |= np.logical_and.accumulate(passes[start:])
    if not proven.any():
        size, mistakes = int(labels.drawn.sum()), int((wrong & labels.drawn).sum())
        blank = size - labels.labelled
        raise UserError(
            _shortfall(size, mistakes, _growth_needed(errors, counts, rate), rate)
            + f" The {blank} blank rows count as wrong, so label those first." * bool(blank)
            + _group_advice(labels, labels.drawn)
        )
    return proven


def _runs(size: float, rate: float) -> int:
    return max(1, int(math.log2(size / labels_needed(rate))))


def _growth_needed(errors: np.ndarray, counts: np.ndarray, rate: float) -> float | None:
    """Return by what factor the sample must grow, if more labels show the same errors as these."""
    seen, scale = counts >= labels_needed(rate) // 2, 1.0
    while (scale := 1.25 * scale) * counts[-1] <= MOST_LABELS:
        risk = RISK / _runs(scale * counts[-1], rate)
        passes = _passes(np.ceil(scale * errors), np.ceil(scale * counts), rate, risk)
        if (seen & passes).any() and scale >= HEADROOM:
            return scale
    return None


def _shortfall(size: int, mistakes: int, growth: float | None, rate: float) -> str:
    if growth is None:
        return (
            f"Even the model's surest answers are wrong more often than {rate:.4g}, so more labels "
            f"would prove no rule ({mistakes} of all {size} are wrong). Allow a larger "
            "--max-error, or improve the model with `anyshift label` and `anyshift update`."
        )
    return (
        f"{size} labels, with {mistakes} errors among them, prove no rule with an error of at most "
        f"{rate:.4g}. It would take about {math.ceil(growth * size)} labels. Draw more with "
        "`anyshift label --random`, or allow a larger --max-error."
    )
