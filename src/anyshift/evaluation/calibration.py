"""Whether a model's confidence matches how often it is right."""

from dataclasses import dataclass

import numpy as np

BINS = 10


@dataclass(frozen=True)
class Calibration:
    """One entry for each bin of confidence that holds any image."""

    confidence: np.ndarray
    accuracy: np.ndarray
    share: np.ndarray  # of all images

    @property
    def error(self) -> float:
        """The expected calibration error (Guo et al., ICML 2017)."""
        return float(self.share @ np.abs(self.accuracy - self.confidence))


def calibration(confidence: np.ndarray, right: np.ndarray, bins: int = BINS) -> Calibration:
    """Group answers into `bins` equal intervals of confidence, each closed at the top."""
    index = np.searchsorted(np.arange(1, bins) / bins, confidence)
    counts = np.bincount(index)
    used = counts > 0
    return Calibration(
        confidence=np.bincount(index, confidence)[used] / counts[used],
        accuracy=np.bincount(index, right)[used] / counts[used],
        share=counts[used] / len(index),
    )
