"""Choosing the field images whose labels will help most. This is arithmetic only.

Each choice is the image that best represents those which nothing so far resembles (greedy facility
location). Without labels all images count alike, so the choices are typical and diverse. With
labels, an image counts for more the less sure the refitted head is of it, or the more novel it is.
Once the answers show that a class is rare, most choices are the images likeliest to be that class.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.special import log_softmax

from anyshift.data.sampling import random_order
from anyshift.field.refit import Examples, FieldSpace
from anyshift.heads.neighbours import nearest, unit

FIRST_ROUND, ROUND = 20, 5  # images that the page asks for, before it chooses again
FEWEST_LABELS = 10  # with fewer, the head's doubts mean little
FOCUS = 0.1  # an image's weight falls by a factor of e with each such share of the ranking
NOVELTY_WEIGHT = 0.3  # against 1 for doubt
RARE = 4  # a class is rare if the commonest has this many times its labels
HUNTING_SHARE = 0.6  # of a round; the rest can find a rare class that the head does not recognise
POOL = 2000  # images that are compared with each other at once, which bounds time and memory
TWIN_COSINE = 0.98  # an image this near to one that is listed comes last


class Chooser:
    """Chooses among the images of a field.

    With `anomalies`, the head's second class is known to be rare before any answer shows it.
    """

    def __init__(self, space: FieldSpace, seed: int, anomalies: bool = False) -> None:
        self.anomalies = anomalies
        self.space, self.units = space, unit(space.scaled(space.features))
        self.order = random_order(len(self.units), seed, "choose")

    def choose(
        self,
        count: int,
        listed: Examples,
        field_rows: np.ndarray,
        classes: int,
        free: np.ndarray,
        accept: Callable[[int], bool] = lambda row: True,
    ) -> list[int]:
        """Return up to `count` rows among the `free` ones, each of which `accept` has let pass.

        `listed` holds the images that were asked for already, with the label -1 for those that have
        no answer. `field_rows` gives their rows in the field, or -1.
        """
        free, answered = free.copy(), listed.labels >= 0
        nearness, weights = self._nearness(listed.features), np.ones(len(free), np.float32)
        if answered.sum() >= FEWEST_LABELS:
            labelled = Examples(listed.features[answered], listed.labels[answered])
            head = self.space.refit(labelled, field_rows[answered], classes).head
            logits = head(torch.from_numpy(self.space.features)).numpy()
            weights = self._weights(logits, labelled.features)
            likelihoods = log_softmax(logits, 1)[:, rare_classes(labelled.labels, classes)]
        else:
            sought = self.space.old_slopes[[1] if self.anomalies else []]
            likelihoods = self.space.features @ sought.T
        wanted = math.ceil(HUNTING_SHARE * count)
        if chosen := self._hunt(wanted, likelihoods, listed.features, free, accept):
            free[chosen] = False
            nearness = np.maximum(nearness, self._nearness(self.space.features[chosen]))
        while len(chosen) < count and free.any():
            pool = self._pool(free, weights)
            picks = _cover(
                self.units[pool], nearness[pool], weights[pool], pool, accept, count - len(chosen)
            )
            chosen += picks
            free[pool] = False  # it is used up, unless enough were found
            if picks and len(chosen) < count:
                nearness = np.maximum(nearness, self._nearness(self.space.features[picks]))
        return chosen

    def _hunt(
        self,
        count: int,
        likelihoods: np.ndarray,
        listed: np.ndarray,
        free: np.ndarray,
        accept: Callable[[int], bool],
    ) -> list[int]:
        """Choose the likeliest free image of each column in turn, passing over twins.

        Twins are told by distance, since a whole rare class can lie in one direction.
        """
        chosen, columns, untried = list[int](), itertools.cycle(likelihoods.T), free.copy()
        taken = np.pad(self.space.scaled(listed), ((0, min(count, len(free))), (0, 0)))
        squares, end = np.square(taken).sum(1), len(listed)
        while likelihoods.size and len(chosen) < count and untried.any():
            untried[best := int(np.where(untried, next(columns), -np.inf).argmax())] = False
            row = self.space.scaled(self.space.features[best])
            distance = (squares[:end] - 2 * (taken[:end] @ row)).min(initial=np.inf) + row @ row
            if distance >= 2 * (1 - TWIN_COSINE) and accept(best):
                chosen.append(best)
                taken[end], squares[end], end = row, row @ row, end + 1
        return chosen

    def _nearness(self, listed: np.ndarray) -> np.ndarray:
        """Return each field image's cosine with the nearest of `listed`, and at least 0."""
        if not len(listed):
            return np.zeros(len(self.units), np.float32)
        return nearest(self.units, unit(self.space.scaled(listed)))[1].clip(0)

    def _weights(self, logits: np.ndarray, labelled: np.ndarray) -> np.ndarray:
        second, first = np.partition(logits, -2, axis=1)[:, -2:].T
        doubt, novelty = (
            np.exp(-values.argsort(kind="stable").argsort() / len(values) / FOCUS)
            for values in (first - second, self._nearness(labelled))
        )
        return (doubt + NOVELTY_WEIGHT * novelty).astype(np.float32)

    def _pool(self, free: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the free rows that weigh most. Among equals, they are a random sample."""
        rows = self.order[free[self.order]]
        return rows[np.argsort(-weights[rows], kind="stable")[:POOL]]


def rare_classes(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return the classes that one more label would leave rare, the rarest first."""
    counts = np.bincount(labels, minlength=classes)
    order = counts.argsort(kind="stable")
    return order[RARE * (counts[order] + 1) <= counts.max()]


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
