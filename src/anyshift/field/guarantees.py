"""Rules with finite-sample guarantees, from a random labelled sample. This is arithmetic only.

Each candidate rule is a hypothesis under an exact binomial test, and the tests are ordered so that
a bad rule passes with a chance of at most `RISK` in all (Angelopoulos et al., Learn then Test,
2021). The candidates come from the unlabelled field, so the labels are used only once.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from anyshift.core.errors import UserError
from anyshift.evaluation.metrics import LEVEL
from anyshift.field.samples import Labels
from anyshift.heads.rule import Rule

RISK = 1 - LEVEL
STEPS = 100  # candidate rules, from the strictest to one that answers every image
HEADROOM = 1.5  # a run of tests starts where it expects this many times the answers that it needs
# A limit lies this far below the probability that sets it, so that rounding moves no image across.
MARGIN = 1 - 1e-4
MOST_LABELS = 100_000  # that a message suggests


@dataclass(frozen=True)
class Field:
    """A model's outputs for all field images, and the labels of a random sample of them."""

    classes: Sequence[str]
    probabilities: np.ndarray
    sample: Labels


def fit_rule(field: Field, max_error: float | None, min_recall: Mapping[str, float]) -> Rule:
    """Return the most generous rule that the sample proves, or say what it would take.

    Without `max_error`, each class in `min_recall` is answered from a lower probability. With it,
    no answer is changed, and an image that goes to a person is not missed.
    """
    for name, recall in min_recall.items():
        _require_members(field, name, recall)
    if max_error is None:
        thresholds = {name: _class_threshold(field, name, x) for name, x in min_recall.items()}
        return Rule(class_thresholds=thresholds)
    confidence = field.probabilities.max(1)
    limits = MARGIN * np.quantile(confidence, np.linspace(1, 0, STEPS + 1)[1:], method="lower")
    limits[-1] = 0
    answered = confidence >= limits[:, None]  # (step, image)
    proven = _prove_error(field, answered, max_error)
    for name, recall in min_recall.items():
        label = field.classes.index(name)
        missed = answered & (field.probabilities.argmax(1) != label)
        proven &= _keeps_recall(field.sample, label, missed, recall)
    if not proven.any():
        raise UserError(
            "The sample proves no rule that keeps both the error and the recall. Ask for less, or "
            "improve the model with `anyshift label` and `anyshift update`."
        )
    return Rule(min_confidence=float(limits[proven].min()))


def labels_needed(rate: float, risk: float = RISK) -> int:
    """Return how many observations without a failure prove that failures are at most `rate`."""
    return math.ceil(math.log(risk) / math.log(1 - rate))


def _passes(failures: np.ndarray, count: np.ndarray, rate: float, risk: float) -> np.ndarray:
    return bdtr(failures, count, rate) <= risk


def _require_members(field: Field, name: str, recall: float) -> None:
    members = int((field.sample.truth == field.classes.index(name)).sum())
    if members < (needed := labels_needed(1 - recall)):
        share = max(members, 1) / len(field.sample.rows)
        raise UserError(
            f"A recall of {recall:.4g} takes at least {needed} labels of '{name}', and the sample "
            f"has {members}. At that rate, label about {math.ceil(needed / share)} random images."
        )


def _keeps_recall(sample: Labels, label: int, missed: np.ndarray, recall: float) -> np.ndarray:
    """Test rules by the images that each would miss. A blank row counts wherever it hurts."""
    members, blank = sample.rows[sample.truth == label], missed[:, sample.passed_over].sum(1)
    return _passes(missed[:, members].sum(1) + blank, len(members) + blank, 1 - recall, RISK)


def _class_threshold(field: Field, name: str, recall: float) -> float:
    label, sample = field.classes.index(name), field.sample
    scores = field.probabilities[:, label]
    limits = MARGIN * np.unique([0, *scores[sample.rows[sample.truth == label]]])
    return float(limits[_keeps_recall(sample, label, scores < limits[:, None], recall)].max())


def _prove_error(field: Field, answered: np.ndarray, rate: float) -> np.ndarray:
    """Return which candidates are proven. Each run of tests goes on until its first failure.

    Strict rules answer few of the sample, and fail for want of evidence. So runs start at several
    places, which depend on the sample's size alone, and share the risk.
    """
    sample = field.sample
    wrong = field.probabilities[sample.rows].argmax(1) != sample.truth
    blank = answered[:, sample.passed_over].sum(1)
    errors = answered[:, sample.rows[wrong]].sum(1) + blank
    counts, size = answered[:, sample.rows].sum(1) + blank, len(wrong) + len(sample.passed_over)
    runs = max(1, int(math.log2(size / labels_needed(rate))))
    passes, proven = _passes(errors, counts, rate, RISK / runs), np.zeros(STEPS, bool)
    for run in range(runs):
        share = HEADROOM * labels_needed(rate, RISK / runs) * 2**run / size
        start = min(int(answered.mean(1).searchsorted(share)), STEPS - 1)
        proven[start:] |= np.logical_and.accumulate(passes[start:])
    if not proven.any():
        raise UserError(_shortfall(errors, counts, rate))
    return proven


def _shortfall(errors: np.ndarray, counts: np.ndarray, rate: float) -> str:
    """Say how many labels would do, if more of them showed the same errors as these."""
    size, least = int(counts[-1]), labels_needed(rate)
    if size < least:
        return (
            f"{size} labels cannot prove an error of at most {rate:.4g}. That takes at least "
            f"{least}, and more if any is wrong. Draw them with `anyshift label --random`."
        )
    seen = counts >= min(least, size) // 2
    while (size := math.ceil(1.25 * size)) <= MOST_LABELS:
        runs, scale = max(1, int(math.log2(size / least))), size / counts[-1]
        more = np.ceil(scale * errors).astype(int), np.ceil(scale * counts).astype(int)
        if (seen & _passes(*more, rate, RISK / runs)).any() and size >= HEADROOM * counts[-1]:
            return (
                f"{counts[-1]} labels, with {errors[-1]} errors among them, prove no rule with an "
                f"error of at most {rate:.4g}. It would take about {size} labels. Draw more with "
                "`anyshift label --random`, or allow a larger --max-error."
            )
    return (
        f"Even the model's surest answers are wrong more often than {rate:.4g}, so more labels "
        f"would prove no rule ({errors[-1]} of all {counts[-1]} are wrong). Allow a larger "
        "--max-error, or improve the model with `anyshift label` and `anyshift update`."
    )
