"""How far images lie from the source, by their nearest neighbours (Sun et al., ICML 2022).

Unlike a distance between means, this finds no shift when a camera merely sees only one class.
"""

from typing import Literal

import numpy as np
import torch

FAMILIAR = 0.95  # the share of the source's own images that count as familiar
CHUNK = 4096  # rows compared at once
MODERATE_SHIFT, STRONG_SHIFT = 0.2, 0.6  # these choose a word, and were not fitted to any data

ShiftLevel = Literal["none", "moderate", "strong"]


class SourceNeighbours:
    """Compares embeddings with those of at least two held-out source images.

    `distances` measures embeddings, and every other method takes its result.
    """

    def __init__(self, source: np.ndarray) -> None:
        self._source = unit(source)
        self._own = np.sort(1 - nearest(self._source, self._source)[1]).clip(0)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Return each row's cosine distance to the nearest source image."""
        # In torch, because numpy's threads would spin on, and slow a server's next forward pass.
        source = torch.from_numpy(self._source)
        rows = torch.from_numpy(unit(features)).to(source).split(CHUNK)
        return (1 - torch.cat([(part @ source.T).amax(1) for part in rows])).clamp_min(0).numpy()

    def ranks(self, distances: np.ndarray) -> np.ndarray:
        """Return, for each image, the share of the source's own distances that it exceeds."""
        ranks = self._own.searchsorted(distances, "left") + self._own.searchsorted(
            distances, "right"
        )
        return ranks / (2 * len(self._own))

    def shift(self, distances: np.ndarray) -> float:
        """Return 2·AUC − 1 of these distances against the source's own, or 0 if that is less."""
        return max(0.0, 2 * float(self.ranks(distances).mean()) - 1)

    def unfamiliar(self, distances: np.ndarray) -> float:
        """Return the share of the images beyond the `FAMILIAR` quantile of the source's own."""
        return float(np.mean(distances > np.quantile(self._own, FAMILIAR)))

    def relative_to_median(self, distances: np.ndarray) -> np.ndarray:
        """Return each distance over the source's own median, which is shown as `distance`."""
        return distances / max(float(np.median(self._own)), 1e-6)


def shift_level(shift: float, images: int) -> ShiftLevel:
    """Return a word for the shift of so many images, less two standard errors of chance."""
    least = shift - 2 / np.sqrt(3 * images)  # without a shift, the images' ranks are uniform
    return "strong" if least >= STRONG_SHIFT else "moderate" if least >= MODERATE_SHIFT else "none"


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def nearest(rows: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit row's closest in `known`, and their cosine. No row is its own neighbour."""
    found, cosines = np.empty(len(rows), np.int64), np.empty(len(rows), rows.dtype)
    for start in range(0, len(rows), CHUNK):
        table = rows[start : start + CHUNK] @ known.T
        if rows is known:
            np.fill_diagonal(table[:, start:], -np.inf)
        found[start : start + CHUNK], cosines[start : start + CHUNK] = table.argmax(1), table.max(1)
    return found, cosines
