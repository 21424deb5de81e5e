"""The most novel images of a set, in groups of look-alikes, so that a new class stands out."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from anyshift.heads.neighbours import unit
from anyshift.report.answered import Answered
from anyshift.report.pictures import Card, cards

MOST_IMAGES, SHARE = 120, 0.25  # of a set, that are grouped
GROUPS, SHOWN = 6, 6  # at most, and pictures of each


class NovelGroup(NamedTuple):
    images: int
    novelty: float  # the mean
    labels: list[tuple[str, int]]  # the commonest, with their counts
    cards: list[Card]


def novel_groups(found: Answered) -> list[NovelGroup]:
    """Cluster the most novel images, and return the largest group first."""
    if found.outputs.novelty is None or found.outputs.features is None or len(found.images) < 2:
        return []
    features, novelty = found.outputs.features.numpy(), found.outputs.novelty.numpy()
    count = min(MOST_IMAGES, max(2, int(SHARE * len(novelty))))
    rows = np.argsort(-novelty, kind="stable")[:count]
    tree = linkage(unit(features[rows] - features.mean(0)), "ward")
    clusters = fcluster(tree, min(GROUPS, -(-len(rows) // SHOWN)), "maxclust")

    def describe(members: np.ndarray) -> NovelGroup:
        labels = Counter(filter(None, map(found.label_of, members)))
        shown = list(cards(found, members[:SHOWN]).values())
        mean = float(novelty[members].mean())
        return NovelGroup(len(members), mean, labels.most_common(3), shown)

    groups = [describe(rows[clusters == cluster]) for cluster in np.unique(clusters)]
    return sorted(groups, key=lambda group: -group.images)
