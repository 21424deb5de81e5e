"""Which images an adapter got right, stored compactly, and its paired gain over another."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

UNSCORED = -1  # beside 0 for wrong and 1 for right


def pack(outcomes: Sequence[np.ndarray]) -> str:
    """A word for each set of images."""
    raw = (zlib.compress(one.astype(np.int8).tobytes(), 9) for one in outcomes)
    return " ".join(base64.b64encode(one).decode() for one in raw)


def unpack(text: str) -> list[np.ndarray]:
    try:
        raw = [zlib.decompress(base64.b64decode(word)) for word in text.split()]
    except (ValueError, zlib.error) as error:
        raise ValueError("they are damaged") from error
    return [np.frombuffer(one, np.int8) for one in raw]


def accuracy(outcomes: Sequence[np.ndarray]) -> float:
    """The unweighted mean over sets."""
    return fmean(float(one[one != UNSCORED].mean()) for one in outcomes)


@dataclass(frozen=True)
class Gain:
    value: float
    variance: float
    clusters: int

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's, at 95%."""
        if self.clusters < 2:
            return None
        from scipy.special import stdtrit

        half = float(stdtrit(self.clusters - 1, 0.975)) * math.sqrt(self.variance)
        return self.value - half, self.value + half


def paired_gain(ours: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> Gain:
    """The difference of two `accuracy`s, paired by image, with a cluster-robust variance.

    A cluster is a position in the sets. That joins an image's repeats under other seeds and its
    corrupted copies in other targets, and joining unrelated images does no harm.
    """
    residuals = np.zeros(max(map(len, ours)))
    seen = np.zeros(len(residuals), bool)
    gains = []
    for a, b in zip(ours, baseline, strict=True):
        scored = np.flatnonzero(a != UNSCORED)
        differences = (a[scored] - b[scored]).astype(float)
        gains.append(differences.mean())
        residuals[scored] += (differences - gains[-1]) / (len(scored) * len(ours))
        seen[scored] = True
    clusters = int(seen.sum())
    variance = float(residuals @ residuals) * clusters / max(1, clusters - 1)
    return Gain(fmean(gains), variance, clusters)


def mean_gain(gains: Sequence[Gain]) -> Gain:
    """Over benchmarks, which share no images."""
    variance = sum(gain.variance for gain in gains) / len(gains) ** 2
    return Gain(fmean(g.value for g in gains), variance, min(g.clusters for g in gains))
