"""A new head from the old one, the remembered source rows and a few field labels.

Each candidate is one ridge regression on the field's labels, with or without the source's rows, of
what the old head's scores leave unexplained or of the labels themselves. The candidates are blended
by how well their held-out scores, which ridge regression gives in closed form, separate the labels.
That fixes the slopes. `operating_point` then sets the scale and the bias.
"""

import itertools
import math
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from anyshift.field.operating_point import OperatingPoint, fit_operating_point
from anyshift.heads.head import Head
from anyshift.heads.neighbours import unit

SOURCE_WEIGHT = 100  # the source's rows together count as this many labels, at most
PENALTIES = (0.3, 3.0)
INTERCEPT = 3.0  # the constant feature, which is large so that the penalty hardly restrains it
BALANCE = 0.5  # a label's weight is its class's count to the power of -BALANCE
# A candidate's weight is its error to the power of -EVIDENCE times the effective number of labels.
EVIDENCE = 0.15
CLEAR_DIFFERENCE = 0.5  # between two mean scores, in the field's standard deviations
MOST_ROWS = 5000  # of the field, from which its centre and spread are measured


class Examples(NamedTuple):
    features: np.ndarray  # (rows, width)
    labels: np.ndarray  # (rows,), indices of classes


@dataclass(frozen=True)
class Refit:
    head: Head
    held_out: np.ndarray  # (labels, classes): logits from slopes fitted without the label's group
    source_share: float  # the weight of the candidates that use the old head or the source's rows
    point: OperatingPoint


class FieldSpace:
    """Features centred on the field and scaled to its spread, so that penalties suit any model.

    `source` holds remembered source rows, which must come from the same encoders as `features`.
    """

    def __init__(self, features: np.ndarray, head: Head, source: Examples | None = None) -> None:
        sample = self.sample = features[:: math.ceil(len(features) / MOST_ROWS)]
        self.features, self.centre = features, sample.mean(0)
        self.spread = math.sqrt(sample.var(0).sum()) or 1.0
        slopes = (head.weight - head.weight.mean(0)).numpy()
        # The old scores get the spread that one-hot labels of even classes would have.
        spread = math.sqrt((self.scaled(sample) @ slopes.T).var(0).sum()) or 1.0
        self.old_slopes = slopes * math.sqrt(1 - 1 / len(slopes)) / spread
        self.source = None
        if source is not None and len(np.unique(source.labels)) > 1:
            self.source = SourceMoments(self.scaled(source.features), source.labels, len(slopes))

    def scaled(self, features: np.ndarray) -> np.ndarray:
        return (features - self.centre) / self.spread

    def refit(
        self,
        labelled: Examples,
        field_rows: np.ndarray,
        classes: int,
        groups: np.ndarray | None = None,
        max_false_alarms: float | None = None,
    ) -> Refit:
        """Fit a head of `classes` rows, of which the last ones may be new.

        `field_rows` gives each label's row in the field, or -1 for an image from elsewhere, which
        says nothing about the field's class shares. The labels of a group are held out together.
        """
        labels, in_field = labelled.labels, field_rows >= 0
        presumed = labels[:0] if in_field.any() else self._unlabelled_classes_in_field(labelled)
        usual = next(x for x in (labels[in_field], presumed, labels) if len(x))
        groups = np.arange(len(labels)) if groups is None else groups
        slopes, held_out, source_share = self._blend(labelled, usual, classes, groups)
        weight = (slopes / self.spread).astype(np.float32)
        origin = weight @ self.centre
        unlabelled = np.delete(self.features @ weight.T - origin, field_rows[in_field], 0)
        gaps = self.source.gaps(slopes) if self.source else np.zeros(classes)
        point = fit_operating_point(
            held_out, labels, in_field, unlabelled, gaps, max_false_alarms, presumed
        )
        parts = point.scale * weight, point.bias - point.scale * origin
        head = Head(*(torch.tensor(x, dtype=torch.float32) for x in parts))
        return Refit(head, point.scale * held_out + point.bias, source_share, point)

    def _blend(
        self, labelled: Examples, usual: np.ndarray, classes: int, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the blend's slopes, its held-out scores, and the source's share in it."""
        typical, count = self._typical_rows(labelled.labels, usual), len(labelled.labels)
        x = np.concatenate([self.scaled(labelled.features), typical.features])
        labels = np.concatenate([labelled.labels, typical.labels])
        groups = np.concatenate([groups, groups.max() + 1 + np.arange(len(typical.labels))])
        weights = np.bincount(labels)[labels] ** -BALANCE
        old = np.pad(self.old_slopes, ((0, classes - len(self.old_slopes)), (0, 0)))
        old *= math.sqrt(
            len(self.old_slopes) / classes
        )  # new classes take their part of the spread
        slopes, held_out, uses_source = [], [], []
        for source, penalty in itertools.product(dict.fromkeys([None, self.source]), PENALTIES):
            ridge = JointRidge(x, weights / weights.mean(), penalty, source)
            for start in (np.zeros_like(old), old):
                fitted, scores = ridge.fit(labels, start, groups)
                slopes.append(fitted)
                held_out.append(scores[:count])
                uses_source.append(source is not None or start is old)
        errors = [_unexplained(scores, labelled.labels) for scores in held_out]
        # Classes count alike in the errors, so the rarest ones limit what an error can show.
        sizes = np.unique(labelled.labels, return_counts=True)[1]
        effective = len(sizes) * harmonic_mean(sizes.tolist())
        votes = softmax(-EVIDENCE * effective * np.log(np.add(errors, 1 / effective)))
        share = float(votes @ uses_source)
        return np.tensordot(votes, slopes, 1), np.tensordot(votes, held_out, 1), share

    def _typical_rows(self, labels: np.ndarray, usual: np.ndarray) -> Examples:
        """Return a row for each old class without a label, so that no candidate forgets it.

        It lies off the field's centre as the class lay off the `usual` ones at the source.
        """
        means = unit(self.old_slopes) / 2
        if self.source:
            means[self.source.present] = self.source.means[self.source.present]
        absent = np.setdiff1d(np.arange(len(means)), labels)
        counts = np.bincount(usual, minlength=len(means))[: len(means)]
        return Examples(means[absent] - counts @ means / len(usual), absent)

    def _unlabelled_classes_in_field(self, labelled: Examples) -> np.ndarray:
        """Return the classes that the old head sees more in the field than in any labelled class.

        If only known defects are labelled, this is the class of the good parts.
        """
        field, scores = (
            self.scaled(x) @ self.old_slopes.T for x in (self.sample, labelled.features)
        )
        means = [scores[labelled.labels == label].mean(0) for label in np.unique(labelled.labels)]
        seen = np.flatnonzero(np.max(means, 0) < -CLEAR_DIFFERENCE * field.std(0))
        return np.setdiff1d(seen, labelled.labels)


class SourceMoments:
    """The class means and the covariance of the source's rows, in which classes count alike."""

    def __init__(self, x: np.ndarray, labels: np.ndarray, classes: int) -> None:
        counts = np.bincount(labels, minlength=classes)
        self.present, self.weight = counts > 0, min(SOURCE_WEIGHT, len(x))
        shares = 1 / (counts[labels] * self.present.sum())
        x = x - (shares @ x).astype(x.dtype)  # which gives the source an intercept of its own
        self.means = (np.eye(classes)[labels].T @ x / counts.clip(1)[:, None]).astype(x.dtype)
        x *= np.sqrt(shares)[:, None]
        variances, vectors = np.linalg.eigh(x @ x.T)  # several times faster than an SVD of `x`
        kept = variances > 1e-6 * variances[-1]
        self.variances = variances[kept]
        self.axes = (vectors[:, kept] / np.sqrt(self.variances)).T @ x

    def gaps(self, slopes: np.ndarray) -> np.ndarray:
        """Return the mean lead of a class's score on its own rows, for each class that has some."""
        gap = (slopes[: len(self.means)] * self.means).sum() / (self.present.sum() - 1)
        return np.pad(gap * self.present, (0, len(slopes) - len(self.means)))

    def residual_moment(self, slopes: np.ndarray) -> np.ndarray:
        """Return the covariance of the features with what `slopes` leave of the one-hot labels."""
        means = np.pad(self.means, ((0, len(slopes) - len(self.means)), (0, 0)))
        return means / int(self.present.sum()) - slopes @ self.axes.T * self.variances @ self.axes


class JointRidge:
    """Ridge regression of one-hot labels on weighted field rows `x`, and on any `source` rows.

    The source's rows enter through their moments, as the penalty's centre and metric. That equals
    stacking them under `x`, and needs no system larger than the labels'.
    """

    def __init__(
        self, x: np.ndarray, weights: np.ndarray, penalty: float, source: SourceMoments | None
    ) -> None:
        self.x, self.roots = x, np.sqrt(weights)[:, None]
        self.penalty, self.source = penalty, source
        design = self.roots * np.pad(self._whiten(x), ((0, 0), (0, 1)), constant_values=INTERCEPT)
        self.u, self.s, self.vt = np.linalg.svd(design, full_matrices=False)

    def fit(
        self, labels: np.ndarray, start: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return slopes that are penalised for leaving `start`, and each row's held-out scores.

        The scores have no intercept, which would move against whichever class was held out.
        """
        if self.source:
            moment = self.source.weight * self.source.residual_moment(start)
            start = start + self._whiten(self._whiten(moment))
        u, s, targets = self.u, self.s, np.eye(len(start))[labels] - 1 / len(start)
        wanted, kept = self.roots * (targets - self.x @ start.T), s**2 / (s**2 + 1)
        parts = u.T @ wanted
        step = (s / (s**2 + 1) * parts.T) @ self.vt
        residuals = wanted - u @ (kept[:, None] * parts)

        pull = u @ (s / (s**2 + 1) * self.vt[:, -1])  # of each row's residual on the intercept
        misses = residuals / (1 - u**2 @ kept)[:, None]
        intercepts = step[:, -1] - pull[:, None] * misses
        names, sizes = np.unique(groups, return_counts=True)
        for rows in (groups == name for name in names[sizes > 1]):
            leverage = u[rows] * kept @ u[rows].T
            misses[rows] = np.linalg.solve(np.eye(len(leverage)) - leverage, residuals[rows])
            intercepts[rows] = step[:, -1] - pull[rows] @ misses[rows]
        held_out = targets - misses / self.roots - INTERCEPT * intercepts
        return start + self._whiten(step[:, :-1].astype(self.x.dtype)), held_out

    def _whiten(self, rows: np.ndarray) -> np.ndarray:
        """Multiply by the inverse square root of the penalty plus the source's scatter."""
        if source := self.source:
            change = (1 + source.weight * source.variances / self.penalty) ** -0.5 - 1
            rows = rows + rows @ source.axes.T * change @ source.axes
        return rows / math.sqrt(self.penalty)


def _unexplained(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return 1 minus the squared correlation of scores and labels, with classes counting alike.

    A squared error would reward the candidate that always answers the commonest class.
    """
    weights = 1 / np.bincount(labels)[labels]
    x, y = (
        np.sqrt(weights)[:, None] * (z - np.average(z, 0, weights))
        for z in (scores, np.eye(scores.shape[1])[labels])
    )
    correlation = (x * y).sum() / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9)
    return 1 - float(np.clip(correlation, 0, 1 - 1e-9)) ** 2
