"""Choosing the field images whose labels will help most. This is arithmetic only.

Each choice is the image that best represents those which nothing so far resembles (greedy facility
location). Without labels all images count alike, so the choices are typical and diverse. With
labels, an image counts for more the less sure the refitted head is of it, or the more novel it is.
"""

from collections.abc import Callable

import numpy as np

from anyshift.data.sampling import random_order
from anyshift.field.refit import FieldSpace, scores
from anyshift.heads.neighbours import nearest, unit

FIRST_ROUND, ROUND = 20, 10  # images that the page asks for, before it chooses again
FEWEST_LABELS = 10  # with fewer, the head's doubts mean little
FOCUS = 0.1  # an image's weight falls by a factor of e with each such share of the ranking
NOVELTY_WEIGHT = 0.3  # against 1 for doubt
POOL = 2000  # images that are compared with each other at once, which bounds time and memory
TWIN_COSINE = 0.98  # an image this near to one that is listed comes last


class Chooser:
    """Chooses among the field's `features`, given a `head` whose bias is its last column."""

    def __init__(self, features: np.ndarray, head: np.ndarray, seed: int) -> None:
        self.features, self.space = features, FieldSpace(features, head)
        self.units, self.order = self._units(features), random_order(len(features), seed, "choose")

    def choose(
        self,
        count: int,
        listed: np.ndarray,
        labels: np.ndarray,
        classes: int,
        free: np.ndarray,
        accept: Callable[[int], bool] = lambda row: True,
    ) -> list[int]:
        """Return up to `count` rows among the `free` ones, each of which `accept` has let pass.

        `listed` holds the features of the images that were asked for already, and `labels` their
        classes, with -1 for those that have no answer.
        """
        free, chosen = free.copy(), list[int]()
        nearness = self._nearness(listed)
        weights = self._weights(listed[labels >= 0], labels[labels >= 0], classes)
        while len(chosen) < count and free.any():
            pool = self._pool(free, weights)
            picks = _cover(
                self.units[pool], nearness[pool], weights[pool], pool, accept, count - len(chosen)
            )
            chosen += picks
            free[pool] = False  # it is used up, unless enough were found
            if picks and len(chosen) < count:
                nearness = np.maximum(nearness, self._nearness(self.features[picks]))
        return chosen

    def _units(self, features: np.ndarray) -> np.ndarray:
        return unit(features - self.space.centre)

    def _nearness(self, listed: np.ndarray) -> np.ndarray:
        """Return each field image's cosine with the nearest of `listed`, and at least 0."""
        if not len(listed):
            return np.zeros(len(self.units), np.float32)
        return nearest(self.units, self._units(listed))[1].clip(0)

    def _weights(self, features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        if len(labels) < FEWEST_LABELS:
            return np.ones(len(self.units), np.float32)
        head = self.space.refit(features, labels, classes).head
        second, first = np.partition(scores(head, self.features), -2, axis=1)[:, -2:].T
        doubt, novelty = (
            np.exp(-values.argsort(kind="stable").argsort() / len(values) / FOCUS)
            for values in (first - second, self._nearness(features))
        )
        return (doubt + NOVELTY_WEIGHT * novelty).astype(np.float32)

    def _pool(self, free: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the free rows that weigh most. Among equals, they are a random sample."""
        rows = self.order[free[self.order]]
        return rows[np.argsort(-weights[rows], kind="stable")[:POOL]]


def _cover(
    units: np.ndarray,
    nearness: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    accept: Callable[[int], bool],
    count: int,
) -> list[int]:
    """Choose `rows` one by one, each adding the most to all images' weighted nearness."""
    cosines, chosen = units @ units.T, list[int]()
    gains, tried = (cosines - nearness).clip(0) @ weights, np.zeros(len(rows), bool)
    while len(chosen) < count and not tried.all():
        fresh = ~tried & (nearness < TWIN_COSINE)
        best = int(np.where(fresh if fresh.any() else ~tried, gains, -np.inf).argmax())
        tried[best] = True
        if accept(int(rows[best])):
            chosen.append(int(rows[best]))
            closer = np.flatnonzero(cosines[best] > nearness)
            old, new = nearness[closer], cosines[best, closer]
            gains -= (cosines[:, closer].clip(old, new) - old) @ weights[closer]
            nearness[closer] = new
    return chosen
