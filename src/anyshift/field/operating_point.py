"""The scale and the bias that turn a field's scores into answers. This is arithmetic only.

A few labels, chosen for being hard, cannot place a threshold. The unlabelled field can: it shows
where the scores of its common classes lie. So a Gaussian mixture is fitted to labelled and
unlabelled scores together, and a logistic regression then corrects it as far as the labels ask.
Both stay valid when images were chosen for labelling by their features.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, ndtri, softmax

# Until labels say otherwise, two classes are taken to lie this many standard deviations apart, or
# this share of their distance at the source if that is more. The guess counts as so many labels.
SEPARATION, SOURCE_GAP_SHARE, GUESS_WEIGHT = 2.5, 0.5, 4.0
LEAST_SEPARATION = 0.3  # in standard deviations, so that scores are never reversed
CORRECTION_PENALTY = 6.0  # on the logistic regression's departure from the mixture
DOMINANT = 0.8  # once one class has this share of the field, the others are rare
STEPS = 20  # of expectation maximisation


@dataclass(frozen=True)
class OperatingPoint:
    """The logits are `scale` times the scores, plus `bias`."""

    scale: float
    bias: np.ndarray  # (classes,)
    counts: np.ndarray  # the field's images of each class, as estimated
    false_alarms: float  # the estimated share of the commonest class that gets another answer

    @property
    def common(self) -> int:
        return int(self.counts.argmax())


def fit_operating_point(
    held_out: np.ndarray,
    labels: np.ndarray,
    in_field: np.ndarray,
    unlabelled: np.ndarray,
    source_gaps: np.ndarray,
    max_false_alarms: float | None = None,
    presumed: np.ndarray | None = None,
) -> OperatingPoint:
    """Return the point at which classes count alike, or at which `max_false_alarms` are raised.

    Parameters
    ----------
    held_out
        The labelled images' held-out scores.
    labels
        Their classes.
    in_field
        Whether each is part of the field.
    unlabelled
        The scores of the rest of the field. Each row of scores sums to 0.
    source_gaps
        By how much a class's score was higher on its own source rows than on others, or else 0.
    max_false_alarms
        The share of the commonest class that may get another answer.
    presumed
        The classes that the unlabelled images are first taken for, where no label shows that.
    """
    classes, known = held_out.shape[1], np.eye(held_out.shape[1])[labels]
    scale, bias = _fit_mixture(held_out, known, in_field, unlabelled, source_gaps.max(), presumed)
    factor, offset = _fit_correction(scale * held_out[in_field] + bias, known[in_field])
    scale, bias = factor * scale, factor * bias + offset

    scores = np.concatenate([held_out[in_field], unlabelled])
    members = np.concatenate([known[in_field], softmax(scale * unlabelled + bias, 1)])
    shares = _shares(members)
    bias, common = bias - np.log(shares), int(shares.argmax())
    weights, counts = members[:, common], known.sum(0)
    # A few labels may all show one glaring kind of defect, so the source's kinds are kept too.
    for rare in np.flatnonzero((counts > 0) & (source_gaps > 0)):
        if rare == common or shares[common] < DOMINANT:
            continue
        values = scores[:, rare] - scores[:, common]
        threshold = _source_threshold(values, weights, source_gaps[rare], counts[rare])
        bias[rare] = max(bias[rare], bias[common] - scale * threshold)
    # Once one class is most of the field, its errors come to count as much as all others' together.
    weight = max(1 / classes, shares[common] - 0.5)
    bias[common] += np.log(weight / (1 - weight) * (classes - 1))

    logits = scale * scores + bias
    margins = np.delete(logits, common, 1).max(1) - logits[:, common]
    shift = 0.0
    if max_false_alarms is not None:
        shift = exceeded_by(margins, weights, max_false_alarms)
        bias[common] += shift
    false_alarms = float(np.average(margins > shift, weights=weights))
    temperature = _temperature(scale * scores + bias, len(labels))
    return OperatingPoint(scale / temperature, bias / temperature, members.sum(0), false_alarms)


def _fit_mixture(
    held_out: np.ndarray,
    known: np.ndarray,
    in_field: np.ndarray,
    unlabelled: np.ndarray,
    source_gap: float,
    presumed: np.ndarray | None,
) -> tuple[float, np.ndarray]:
    """Return the scale and bias of the field's posterior, under a mixture of round Gaussians.

    Their variance is shared, and each one's mean is a common origin plus one gap on its own score.
    """
    scores, freedom = np.concatenate([held_out, unlabelled]), known.shape[1] - 1
    members = np.concatenate([known, np.zeros_like(unlabelled)])
    if presumed is not None and len(presumed):
        members[len(known) :, presumed] = 1 / len(presumed)
    in_field = np.concatenate([in_field, np.ones(len(unlabelled), bool)])
    variance = scores.var(0).sum() / freedom
    for _ in range(STEPS):
        weights, count, mix = members.sum(1), members.sum(), members.sum(0) / members.sum()
        centre = weights @ scores / count
        deviations, between = scores - centre, count * (1 - mix @ mix)
        covariance, deviation = (deviations * members).sum(), np.sqrt(variance / 2)
        guess = max(SEPARATION * deviation, SOURCE_GAP_SHARE * source_gap)
        gap = (covariance + GUESS_WEIGHT * guess) / (between + GUESS_WEIGHT)
        gap = max(gap, LEAST_SEPARATION * deviation)
        within = weights @ np.square(deviations).sum(1) - 2 * gap * covariance + gap**2 * between
        variance = max(within / count / freedom, 1e-6)
        scale = float(gap / variance)
        bias = np.log(_shares(members[in_field])) - scale * (centre - gap * mix)
        members[len(known) :] = softmax(scale * unlabelled + bias, 1)
    return scale, bias - bias.mean()


def _fit_correction(logits: np.ndarray, known: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the factor and offset of a penalised logistic regression of the labels on `logits`."""

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(values[0]) * logits
        log_p = log_softmax(scaled + values[1:], 1)
        misses = np.exp(log_p) - known
        gradient = np.append((misses * scaled).sum(), misses.sum(0)) + CORRECTION_PENALTY * values
        return CORRECTION_PENALTY * values @ values / 2 - (log_p * known).sum(), gradient

    values = minimize(cost, np.zeros(known.shape[1] + 1), jac=True, method="L-BFGS-B").x
    return float(np.exp(values[0])), values[1:]


def _source_threshold(
    values: np.ndarray, weights: np.ndarray, source_gap: float, labels: float
) -> float:
    """Return the threshold that a rare class would get if only the source's kinds of it counted.

    `values` are its lead over the common class, whose images `weights` picks out. The share of the
    class that is like the source's, and unlike its labelled images, falls with their number.
    """
    mean, variance = _moments(values, weights)
    gap, share = 2 * SOURCE_GAP_SHARE * source_gap, GUESS_WEIGHT / (GUESS_WEIGHT + labels)
    return mean + max(gap / 2 - variance / gap * np.log(share), SEPARATION * variance**0.5 / 2)


def _temperature(logits: np.ndarray, labels: int) -> float:
    """Return the least temperature, from 1, at which the median image's odds are `labels` + 1.

    So few labels prove no more (Platt, 1999), and probabilities that round to 1 rank no images.
    """
    second, first = np.partition(logits, -2, axis=1)[:, -2:].T
    return max(1.0, float(np.median(first - second) / np.log((labels + 1) * (logits.shape[1] - 1))))


def _moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean and variance."""
    mean = np.average(values, weights=weights)
    return float(mean), float(np.average((values - mean) ** 2, weights=weights))


def _shares(members: np.ndarray) -> np.ndarray:
    counts = members.sum(0) + 0.5  # Jeffreys's prior
    return counts / counts.sum()


def exceeded_by(margins: np.ndarray, weights: np.ndarray, share: float) -> float:
    """Return the value that a new margin exceeds with probability `share`.

    The k-th largest of n margins is exceeded with probability k / (n + 1). Beyond the largest, the
    tail is taken to be normal.
    """
    order, count = np.argsort(-margins), weights.sum()
    ranks, reached = (
        np.cumsum(weights[order]) + (1 - weights[order]) / 2,
        max(share, 1 / (count + 1)),
    )
    beyond = np.sqrt(_moments(margins, weights)[1]) * (ndtri(reached) - ndtri(share))
    return float(np.interp(reached * (count + 1), ranks, margins[order]) + beyond)
