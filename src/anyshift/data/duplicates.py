"""Finding the same picture twice, exactly or after resizing, recompression or a change of light.

Random projections of coarse features propose a few neighbours for each image, so the work is
near-linear. A pair then has to agree everywhere and in its fine detail, which is what tells a
copy from two handwritten ones or two photos of one product.
"""

import logging

import numpy as np

from anyshift.core.progress import progress
from anyshift.data.imageset import ImageSet
from anyshift.data.stores import batches

log = logging.getLogger(__name__)

_SIDE = 32
_FREQUENCIES = 8
_ORDERINGS, _NEIGHBOURS, _MOST_PAIRS_EACH = 12, 4, 4
_MOST_COMPARED = 16  # of the images that a `CopyFilter` remembers, the coarsely nearest
_COARSE_AGREEMENT = 0.98
_DETAIL_AGREEMENT = 0.8
_WORST_PIXEL = 0.35  # as a share of the picture's contrast
_MOST_GAIN = 1.35
_MOST_OFFSET = 40
_LEAST_SIDE = 16  # below it, different pictures are too often alike


def find_duplicates(images: ImageSet) -> np.ndarray:
    """Give each image a number below `len(images)`, which its exact and near copies share."""
    _, first, exact = np.unique(images.records["digest"], return_index=True, return_inverse=True)
    if len(first) < 2 or images.decoding.size < _LEAST_SIDE:
        return exact
    pairs = _candidates(_features(images, first))
    same = np.zeros(len(pairs), bool)
    for batch in batches(len(pairs), max(images.decoding.size, 4 * _SIDE)):
        left, right = (_thumbnails(images, first[side]) for side in pairs[batch].T)
        same[batch] = _same_picture(left, right)
    near = connect(pairs[same], len(first))
    return _without_lookalikes(images, first, near)[exact]


class CopyFilter:
    """Remembers a few images, and tells whether another is an exact or a near copy of one."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._thumbnails: list[np.ndarray] = []
        self._features = np.empty((1, _FREQUENCIES**2), np.float32)  # doubled whenever it is full

    def add(self, images: ImageSet, row: int) -> None:
        if (key := images.records["digest"][row].tobytes()) not in self._digests:
            self._digests.add(key)
            if (count := len(self._thumbnails)) == len(self._features):
                self._features = np.concatenate([self._features] * 2)
            self._thumbnails.append(picture := _thumbnails(images, np.array([row])))
            self._features[count] = _coarse(picture)[0]

    def has_copy(self, images: ImageSet, row: int) -> bool:
        if images.records["digest"][row].tobytes() in self._digests:
            return True
        # To a patch head, two frames may differ in nothing but a defect that a thumbnail hides.
        if not self._thumbnails or images.decoding.size < _LEAST_SIDE or images.decoding.tile:
            return False
        picture = _thumbnails(images, np.array([row]))
        distances = self._features[: len(self._thumbnails)] @ -_coarse(picture)[0]
        count = min(_MOST_COMPARED, len(distances))
        nearest = [self._thumbnails[at] for at in distances.argpartition(count - 1)[:count]]
        return bool(_same_picture(np.concatenate(nearest), picture).any())


def connect(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, return the lowest node that a chain of `pairs` joins it to."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    graph = coo_matrix((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components]


def _thumbnails(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    """Return float32 (n, 3, side, side), smoothed so that compression's noise averages out."""
    size = images.decoding.size
    side = min(_SIDE, size)
    centres = (np.arange(side) + 0.5) * size / side - 0.5
    weights = np.exp(-0.5 * ((np.arange(size) - centres[:, None]) / (0.6 * size / side)) ** 2)
    weights[weights < 1e-4] = 0  # subnormal numbers make products many times slower
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    pixels = images.pixels(indices).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return weights @ pixels @ weights.T


def _features(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    features = np.empty((len(indices), _FREQUENCIES**2), np.float32)
    with progress("Looking for duplicates", len(indices)) as advance:
        for batch in batches(len(indices), images.decoding.size):
            features[batch] = _coarse(_thumbnails(images, indices[batch]))
            advance(len(batch))
    return features


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors of low cosine frequencies, weighted so that the lowest do not rule."""
    side, steps = thumbnails.shape[-1], np.arange(_FREQUENCIES)
    basis = np.cos(np.pi * steps[:, None] * (np.arange(side) + 0.5) / side).astype(np.float32)
    waves = basis @ thumbnails.mean(1) @ basis.T * np.hypot(steps[:, None], steps)
    features = waves.reshape(len(thumbnails), -1).astype(np.float32)
    return features / (np.linalg.norm(features, axis=1, keepdims=True) + 1)  # a plain image is 0


def _candidates(features: np.ndarray) -> np.ndarray:
    """Return the pairs (m, 2) with close features, at most a few for each image."""
    rng = np.random.default_rng(0)
    centred = features - features.mean(0)
    found, scores = [], []
    for _ in range(_ORDERINGS):
        signs = centred @ rng.standard_normal((features.shape[1], 64), np.float32) > 0
        order = np.packbits(signs, axis=1).view(">u8").ravel().argsort(kind="stable")
        ordered = features[order]
        for step in range(1, _NEIGHBOURS + 1):
            score = np.einsum("ij,ij->i", ordered[:-step], ordered[step:])
            close = np.flatnonzero(score > _COARSE_AGREEMENT)
            found.append(np.sort([order[close], order[close + step]], axis=0).T)
            scores.append(score[close])
    codes, once = np.unique(np.concatenate(found) @ [len(features), 1], return_index=True)
    left, right = np.divmod(codes, len(features))
    order = np.lexsort((-np.concatenate(scores)[once], left))
    rank = np.arange(len(order)) - left.searchsorted(left)
    return np.stack([left, right], axis=1)[order[rank < _MOST_PAIRS_EACH]]


def _same_picture(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    axes = (1, 2, 3)
    means = [side.mean(axes, keepdims=True) for side in (left, right)]
    spreads = [side.std(axes, keepdims=True) + 1e-3 for side in (left, right)]
    left, right = (left - means[0]) / spreads[0], (right - means[1]) / spreads[1]
    same_light = (abs(np.log(spreads[0] / spreads[1])) < np.log(_MOST_GAIN)) & (
        abs(means[0] - means[1]) < _MOST_OFFSET
    )
    same_colours = abs(left - right).mean(axes) < _WORST_PIXEL / 3
    left, right = left.mean(1), right.mean(1)
    same_everywhere = abs(left - right).max((1, 2)) < _WORST_PIXEL
    same_detail = (_detail(left) * _detail(right)).sum(1) > _DETAIL_AGREEMENT
    return same_light.ravel() & same_colours & same_everywhere & same_detail


def _detail(grey: np.ndarray) -> np.ndarray:
    """Return each image's Laplacian as a unit vector."""
    edges = np.diff(grey, 2, axis=1)[:, :, 1:-1] + np.diff(grey, 2, axis=2)[:, 1:-1]
    edges = edges.reshape(len(grey), -1)
    return edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6)


def _without_lookalikes(images: ImageSet, first: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Undo a cluster that takes in most of a class: under a fixed camera, all are alike."""
    labels, sizes = images.labels[first] + 1, np.bincount(near)
    cells, counts = np.unique(np.stack([near, labels]), axis=1, return_counts=True)
    most_of_class = 2 * counts > np.bincount(labels)[cells[1]]
    undone = np.isin(near, cells[0][most_of_class & (sizes[cells[0]] >= 10)])
    if undone.any():
        log.warning(
            f"{images.name}: {undone.sum()} images look nearly the same, so only exact copies "
            "among them count as duplicates. If they show the same objects, add a `group` column."
        )
    return np.where(undone, np.arange(len(near)), near)
