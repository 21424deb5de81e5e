"""Confusion matrices that stay readable with many classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

WHOLE_UP_TO = 70  # classes
EXCERPT = 24  # classes shown of a larger matrix
PAIRS = 10


class Pair(NamedTuple):
    truth: str
    answer: str
    images: int
    share: float  # of the true class


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]  # [true class][answer]
    totals: list[int]  # images of each true class, with answers outside the excerpt
    whole: bool
    pairs: list[Pair]  # the commonest mistakes


def confusion(classes: Sequence[str], labels: np.ndarray, answers: np.ndarray) -> Confusion:
    """The matrix over the classes that occur or, if they are many, over the most confused."""
    counts = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    totals = Counter(labels.tolist())
    mistakes = sorted((p for p in counts if p[0] != p[1]), key=lambda p: (-counts[p], p))
    shown = sorted({label for pair in counts for label in pair})
    whole = len(shown) <= WHOLE_UP_TO
    if not whole:
        shown = sorted(list(dict.fromkeys(label for p in mistakes for label in p))[:EXCERPT])
    return Confusion(
        classes=[classes[label] for label in shown],
        counts=[[counts[truth, answer] for answer in shown] for truth in shown],
        totals=[totals[label] for label in shown],
        whole=whole,
        pairs=[
            Pair(classes[a], classes[b], counts[a, b], counts[a, b] / totals[a])
            for a, b in mistakes[:PAIRS]
        ],
    )
