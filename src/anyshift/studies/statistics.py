"""From the accuracies of single runs to the figures of a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

Accuracies = Sequence[Mapping[int, float]]
"""For each pair of a source and a target, the accuracy of each seed that has finished."""


@dataclass(frozen=True)
class Mean:
    value: float
    spread: float | None


@dataclass(frozen=True)
class Difference:
    value: float
    interval: tuple[float, float] | None


def aggregate(pairs: Accuracies) -> Mean | None:
    """The mean of the pairs' means and of their standard deviations (Duboudin et al., 2023).

    None unless every pair has a result, as a mean of the easy pairs alone would mislead.
    """
    if not pairs or not all(pairs):
        return None
    repeated = all(len(pair) > 1 for pair in pairs)
    spread = fmean(stdev(pair.values()) for pair in pairs) if repeated else None
    return Mean(fmean(fmean(pair.values()) for pair in pairs), spread)


def paired_difference(ours: Accuracies, baseline: Accuracies) -> Difference | None:
    """The mean gain over the seeds that both finished, with Student's 95% interval.

    A seed is one observation: its targets share a model, so they are not independent.
    """
    seeds = sorted(set.intersection(*map(set, [*ours, *baseline]))) if ours else []
    if not seeds:
        return None
    gains = [fmean(a[s] - b[s] for a, b in zip(ours, baseline, strict=True)) for s in seeds]
    gain = fmean(gains)
    if len(gains) == 1:
        return Difference(gain, None)
    from scipy.special import stdtrit

    half = float(stdtrit(len(gains) - 1, 0.975)) * stdev(gains) / math.sqrt(len(gains))
    return Difference(gain, (gain - half, gain + half))
