"""Passing images through a classifier's encoders, to get the features that its head reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from anyshift.core.progress import progress
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier, to_images
from anyshift.encoders.architectures.staged import StagedClassifier
from anyshift.encoders.backbones.base import evaluating
from anyshift.encoders.devices import place
from anyshift.encoders.folding import with_folded_norms
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.sharing import sharing_weights

BATCH_SIZE = 32
CPU_PIXELS = 16 * 224**2  # in one pass; the maps of more are slow to allocate

Transform = Callable[[Tensor], Tensor]  # of images in [0, 1]


class Embedder:
    """Computes a classifier's features, and returns them on the CPU.

    The classifier is never changed. Without a `device`, it runs where it is. With `cache`, the
    features of frozen encoders are kept on disk, and with `float32` those never run in int8.
    """

    def __init__(
        self,
        classifier: Classifier,
        device: torch.device | None = None,
        *,
        cache: bool = True,
        float32: bool = False,
    ) -> None:
        where = device or classifier.backbone.mean.device
        self.encoders = [FrozenEncoder(x, where, float32) for x in classifier.frozen_encoders()]
        if device and not self.encoders:
            classifier = place(sharing_weights(classifier), device)
            if isinstance(classifier, StagedClassifier):
                classifier = place(with_folded_norms(classifier), device)
        self.classifier, self.cache = classifier, cache

    def __call__(
        self,
        images: ImageSet,
        batch_size: int = BATCH_SIZE,
        *,
        transform: Transform | None = None,
        quiet: bool = False,
    ) -> Tensor:
        """Return the `(images, width)` features of a whole set."""
        features = torch.empty(len(images), self.classifier.head.in_features)
        for rows in with_progress(images, even_batches(len(images), batch_size), quiet):
            features[rows] = (
                self._forward(images.pixels(rows), transform)
                if transform
                else self.of_rows(images, rows)
            )
        return features

    def of_rows(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        """Return the features of one batch of a set."""
        # A lone image is typically a camera's frame, which would only fill the disk.
        if self.cache and self.encoders and len(images) > 1:
            return self.classifier.join([x.cached(images, rows) for x in self.encoders])
        return self.of_pixels(images.pixels(rows))

    def of_pixels(self, pixels: np.ndarray) -> Tensor:
        """Return the features of uint8 `(images, size, size, 3)`, which are never cached."""
        if self.encoders:
            return self.classifier.join([x.encode(pixels) for x in self.encoders])
        if not self.classifier.backbone.mean.is_cpu:
            return self._forward(pixels)
        parts = np.array_split(pixels, min(math.ceil(pixels.size / 3 / CPU_PIXELS), len(pixels)))
        return torch.cat([self._forward(part) for part in parts])

    def _forward(self, pixels: np.ndarray, transform: Transform | None = None) -> Tensor:
        backbone = self.classifier.backbone
        with evaluating(self.classifier):
            x = to_images(pixels, backbone.mean.device)
            x = backbone.normalize(transform(x) if transform else x)
            return self.classifier.features(x).float().cpu()


def even_batches(count: int, size: int = BATCH_SIZE) -> list[np.ndarray]:
    """Split the rows below `count` into batches of at most `size`, without a tiny last one."""
    return np.array_split(np.arange(count), math.ceil(count / size)) if count else []


def with_progress(
    images: ImageSet, batches: Sequence[np.ndarray], quiet: bool = False
) -> Iterator[np.ndarray]:
    """Yield each batch of rows, and show the progress."""
    with nullcontext() if quiet else progress(images.name, sum(map(len, batches))) as advance:
        for rows in batches:
            yield rows
            if advance:
                advance(len(rows))
