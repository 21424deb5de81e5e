"""Accuracy without labels: from confidence near the source, and from clusters far from it.

    error = (1 − shift) · (1 − ATC) + SLOPE · shift · (1 − agreement with the clusters)

Stated class shares bound the accuracy from both sides. `experiments/estimates.py` fits `CONSTANTS`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshift.heads.neighbours import SourceNeighbours, nearest, unit

FEWEST_IMAGES, FEWEST_SOURCE_IMAGES = 20, 10
CLUSTERS, ROUNDS = 8, 5  # about so many clusters, or one a class if that is more
Z = 1.645  # of a 90% interval
# A class whose share of the answers has grown by SURGE, while the clusters find DOUBT of error.
SURGE, DOUBT = 1 / 3, 0.1
LEAST_DOUBT = 0.1  # of error that an interval allows for, since both signals can miss all errors
SHARES_MARGIN = 0.025  # by which stated shares may be off in any case


@dataclass(frozen=True)
class Evidence:
    """All that can be seen without labels. Features come from the model as it was trained."""

    source_features: np.ndarray
    source_labels: np.ndarray
    source_probabilities: np.ndarray
    features: np.ndarray
    probabilities: np.ndarray  # after any adapter
    answers: np.ndarray  # after any rule; their accuracy is in question
    shares: np.ndarray | None = None  # of the classes, if the user has stated them

    @property
    def source_accuracy(self) -> float:
        return float(np.mean(self.source_probabilities.argmax(1) == self.source_labels))


@dataclass(frozen=True)
class Constants:
    slope: float
    spread: float  # the interval's half-width beyond sampling noise, in units of `exposure`


CONSTANTS = Constants(slope=1.01, spread=0.8)


@dataclass(frozen=True)
class Signals:
    images: int
    source_images: int
    source_accuracy: float
    shift: float
    atc: float
    agreement: float
    surge: float  # the most that any class's share of the answers exceeds its share at the source
    bounds: Sequence[float] | None = None  # the `share_bounds`, if shares were stated


@dataclass(frozen=True)
class Verdict:
    accuracy: float | None
    low: float = 0.0
    high: float = 1.0
    reason: str | None = None  # why there is no accuracy


def assess(seen: Evidence) -> Verdict:
    if len(seen.features) < FEWEST_IMAGES:
        return Verdict(None, reason=f"it takes at least {FEWEST_IMAGES} images")
    if len(seen.source_labels) < FEWEST_SOURCE_IMAGES:
        return Verdict(
            None, reason=f"fewer than {FEWEST_SOURCE_IMAGES} source images were held out"
        )
    return judge(signals(seen))


def judge(s: Signals, constants: Constants = CONSTANTS) -> Verdict:
    least, most = s.bounds or (0.0, 1.0)
    if s.surge > SURGE and s.shift * (1 - s.agreement) > DOUBT:
        if s.bounds:  # the clusters are no guide in such a field, but the shares are
            return Verdict((least + most) / 2, least, most)
        return Verdict(
            None,
            reason="one class takes far more of the answers than at the source: either it is that "
            "common here, or the model has collapsed. --shares would tell which",
        )
    accuracy = min(max(expected(s, constants.slope), least), most)
    # A small network's features can hide a shift, which then shows only as signals that disagree.
    margin = noise(s, accuracy) + max(constants.spread * exposure(s, accuracy), s.atc - s.agreement)
    return Verdict(accuracy, max(accuracy - margin, least), min(accuracy + margin, most))


def expected(s: Signals, slope: float) -> float:
    return max(0.0, 1 - (1 - s.shift) * (1 - s.atc) - slope * s.shift * (1 - s.agreement))


def exposure(s: Signals, accuracy: float) -> float:
    """Return how far an estimate may stray, which grows with the shift and with the errors."""
    return math.sqrt(s.shift * max(1 - accuracy, 1 - s.source_accuracy, LEAST_DOUBT))


def noise(s: Signals, accuracy: float) -> float:
    """Return the margin that so few images leave, in the field and at the source."""

    def variance(share: float, count: int) -> float:
        share = (share * count + 1) / (count + 2)  # never quite certain
        return share * (1 - share) / count

    return Z * math.sqrt(
        variance(accuracy, s.images) + variance(s.source_accuracy, s.source_images)
    )


def signals(seen: Evidence) -> Signals:
    neighbours = SourceNeighbours(seen.source_features)
    source_shares, shares = (
        np.bincount(answers, minlength=seen.probabilities.shape[1]) / len(answers)
        for answers in (seen.source_probabilities.argmax(1), seen.answers)
    )
    return Signals(
        images=len(seen.features),
        source_images=len(seen.source_labels),
        source_accuracy=seen.source_accuracy,
        shift=neighbours.shift(neighbours.distances(seen.features)),
        atc=thresholded_confidence(seen),
        agreement=cluster_agreement(seen),
        surge=float((shares - source_shares).max()),
        bounds=None if seen.shares is None else share_bounds(seen.answers, seen.shares),
    )


def share_bounds(answers: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """Return the least and the most accuracy that these answers can have on classes of `shares`.

    Answers beyond a class's share must be wrong. A class that has most of the images and most of
    the answers must often be right. Both allow for shares that are rough, or that are the long
    run's and not quite these images'.
    """
    given = np.bincount(answers, minlength=len(shares)) / len(answers)
    margin = max(SHARES_MARGIN, np.sqrt(shares * (1 - shares) / len(answers)).sum() / 2)
    least, most = (given + shares).max() - 1, np.minimum(given, shares).sum()
    return float(max(least - margin, 0)), float(min(most + margin, 1))


def thresholded_confidence(seen: Evidence) -> float:
    """Return ATC (Garg et al., ICLR 2022): the share above a confidence set on the source."""
    threshold = np.quantile(seen.source_probabilities.max(1), 1 - seen.source_accuracy)
    confidence = seen.probabilities[np.arange(len(seen.answers)), seen.answers]
    return float(np.mean(confidence >= threshold))


def cluster_agreement(seen: Evidence) -> float:
    """Return how often the model agrees with k-means, started from the source's classes.

    A shift moves the images across the head's boundaries more than it breaks up their clusters.
    """
    centre = seen.source_features.mean(0)
    source = unit(seen.source_features - centre)
    prototypes, classes = _prototypes(source, seen.source_labels)

    def agreement(features: np.ndarray, answers: np.ndarray) -> float:
        start = nearest(unit(features - centre), prototypes)[0]
        clusters = _k_means(unit(features - features.mean(0)), start)
        return float(np.mean(classes[clusters] == answers))

    # Where classes make poor clusters even at the source, that much disagreement is no error.
    at_source = agreement(seen.source_features, seen.source_probabilities.argmax(1))
    allowance = max(1.0, seen.source_accuracy / max(at_source, 1e-6))
    return min(1.0, allowance * agreement(seen.features, seen.answers))


def _prototypes(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return cluster centres and their classes. A large class, such as `other`, gets several."""
    centres, classes = [], []
    for label in np.unique(labels):
        members = rows[labels == label]
        count = max(1, round(CLUSTERS * len(members) / len(rows)))
        seeds = members[np.linspace(0, len(members) - 1, count).astype(int)]
        centres.append(_centres(members, _k_means(members, nearest(members, seeds)[0]))[0])
        classes += [label] * len(centres[-1])
    return np.concatenate(centres), np.array(classes)


def _k_means(rows: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Run a few rounds of spherical k-means. Clusters keep their numbers, or vanish if empty."""
    for _ in range(ROUNDS):
        centres, numbers = _centres(rows, clusters)
        clusters = numbers[nearest(rows, centres)[0]]
    return clusters


def _centres(rows: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.unique(clusters)
    return unit(np.stack([rows[clusters == number].sum(0) for number in numbers])), numbers
