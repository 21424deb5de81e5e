"""The one loop that passes an image set through a network, and the embeddings that it gives."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from anyshift.core.progress import progress
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier, to_images
from anyshift.encoders.backbones.base import evaluating
from anyshift.encoders.frozen import image_store, with_frozen_encoders

BATCH_SIZE = 32

Transform = Callable[[Tensor, np.ndarray], Tensor]  # of images in [0, 1], given their rows


def even_batches(count: int, size: int = BATCH_SIZE) -> list[np.ndarray]:
    """Split the rows below `count` into batches of at most `size`, without a tiny last one."""
    return np.array_split(np.arange(count), math.ceil(count / size)) if count else []


def pixel_batches(
    images: ImageSet, batches: Sequence[np.ndarray], *, quiet: bool = False
) -> Iterator[np.ndarray]:
    """Yield the pixels of each batch of rows, and show the progress."""
    return map(images.pixels, _with_progress(images, batches, quiet))


def _with_progress(
    images: ImageSet, batches: Sequence[np.ndarray], quiet: bool
) -> Iterator[np.ndarray]:
    with nullcontext() if quiet else progress(images.name, sum(map(len, batches))) as advance:
        for rows in batches:
            yield rows
            if advance:
                advance(len(rows))


def embed(
    classifier: Classifier,
    images: ImageSet,
    *,
    batch_size: int = BATCH_SIZE,
    transform: Transform | None = None,
    quiet: bool = False,
) -> Tensor:
    """Return the `(images, width)` features that the classifier's head reads, on the CPU."""
    batches = even_batches(len(images), batch_size)
    features = torch.empty(len(images), classifier.head.in_features)
    parts = embed_batches(classifier, images, batches, transform, quiet)
    for z, rows in zip(parts, batches, strict=True):
        features[rows] = z
    return features


def embed_batches(
    classifier: Classifier,
    images: ImageSet,
    batches: Sequence[np.ndarray],
    transform: Transform | None = None,
    quiet: bool = False,
) -> Iterator[Tensor]:
    """Yield the features of each batch of rows, on the CPU.

    A frozen encoder's features come from the cache wherever it has seen the same input before. If
    a classifier has no others, the pixels of an image that it has seen are not even read.
    """
    network = with_frozen_encoders(classifier)
    store = None if transform else image_store(network)

    def compute(rows: np.ndarray) -> Tensor:
        with evaluating(classifier):
            x = to_images(images.pixels(rows), classifier.head.weight.device)
            x = classifier.backbone.normalize(transform(x, rows) if transform else x)
            return network.features(x).float().cpu()

    for rows in _with_progress(images, batches, quiet):
        if store is None:
            yield compute(rows)
        else:
            keys = [key.tobytes() for key in images.records["digest"][rows]]
            yield store.get_or_make(keys, lambda missing, rows=rows: compute(rows[missing]))  # type: ignore[misc]


@torch.no_grad()
def head_logits(classifier: Classifier, features: Tensor) -> Tensor:
    """Return the logits of the classifier's head for embeddings, on the CPU."""
    return classifier.head(features.to(classifier.head.weight)).float().cpu()
