"""Samples that depend on the images alone."""

import numpy as np

from anyshift.data.imageset import ImageSet
from anyshift.data.stores import digest


def content_order(images: ImageSet, seed: int = 0) -> np.ndarray:
    """A shuffle by content: renaming or adding files leaves the others in their order."""
    salt = str(seed).encode()
    keys = np.array([digest(salt + bytes(key)) for key in images.records["digest"]], "S16")
    return keys.argsort(kind="stable")


def balanced_sample(images: ImageSet, limit: int | None, seed: int) -> ImageSet:
    """At most `limit` images, or one a class if that is more, spread evenly over the classes.

    A larger sample contains every smaller one, so cached features are never wasted.
    """
    if limit is None or len(images) <= limit:
        return images
    order = content_order(images, seed)
    labels, ranks = images.labels[order], np.empty(len(order), np.int64)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange((labels == label).sum())
    count = max(limit, int((ranks == 0).sum()))
    return images.subset(np.sort(order[ranks.argsort(kind="stable")[:count]]))
