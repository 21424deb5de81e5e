"""The most novel images of a set, in groups of look-alikes, so that a new class stands out."""

from collections import Counter
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from anyshift.data import ImageSet
from anyshift.heads.neighbours import unit
from anyshift.report.pictures import picture_url, thumbnail

MOST_IMAGES, SHARE = 120, 0.25  # of a set, that are grouped
GROUPS, SHOWN = 6, 6  # at most, and pictures of each
SIDE = 128


class NovelGroup(NamedTuple):
    images: int
    novelty: float  # the mean
    labels: list[tuple[str, int]]  # the commonest, with their counts
    pictures: list[tuple[str, str]]  # each file's name, and its picture


def novel_groups(images: ImageSet, features: np.ndarray, novelty: np.ndarray) -> list[NovelGroup]:
    """Cluster the most novel images, and return the largest group first."""
    count = min(MOST_IMAGES, max(2, int(SHARE * len(images))))
    rows = np.argsort(-novelty, kind="stable")[:count]
    if len(rows) < 2:
        return []
    tree = linkage(unit(features[rows] - features.mean(0)), "ward")
    clusters = fcluster(tree, min(GROUPS, -(-len(rows) // SHOWN)), "maxclust")

    def describe(members: np.ndarray) -> NovelGroup:
        labels = Counter(images.classes[label] for label in images.labels[members] if label >= 0)
        pictures = [
            (PurePath(images.paths[row]).name, picture_url(thumbnail(images.pixels(row)[0], SIDE)))
            for row in members[:SHOWN].tolist()
        ]
        mean = float(novelty[members].mean())
        return NovelGroup(len(members), mean, labels.most_common(3), pictures)

    groups = [describe(rows[clusters == cluster]) for cluster in np.unique(clusters)]
    return sorted(groups, key=lambda group: -group.images)
