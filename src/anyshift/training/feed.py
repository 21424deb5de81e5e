"""Training batches. Which images come when, and how they are augmented, follows from the seed."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.methods.base import Batch
from anyshift.methods.learner import component_settings, components
from anyshift.models.backbone import Backbone
from anyshift.models.classifier import to_images
from anyshift.shifts.augment import augment
from anyshift.training.settings import TrainSettings


def known_groups(images: ImageSet) -> Tensor | None:
    """Each image's group as a number, from the most specific column that has several."""
    for column in ("subgroup", "group", "domain"):
        if column in images.columns:
            names, numbers = np.unique(images.columns[column], return_inverse=True)
            if len(names) > 1:
                return torch.from_numpy(numbers)
    return None


class Feed:
    def __init__(self, images: ImageSet, settings: TrainSettings, backbone: Backbone) -> None:
        self.images, self.settings, self.backbone = images, settings, backbone
        self.labels = torch.tensor(images.labels)
        self.groups = known_groups(images)
        self.strata = self._strata()
        # Images that a method added, and for every image the original whose label it has.
        self.added = torch.empty(0, *[images.decoding.size] * 2, 3, dtype=torch.uint8)
        self.origin = torch.arange(len(images))

    def add(self, pixels: Tensor, index: Tensor) -> None:
        self.added = torch.cat([self.added, pixels.cpu()])
        self.origin = torch.cat([self.origin, self.origin[index.cpu()]])

    def plan(self, epoch: int) -> np.ndarray:
        """An epoch's image indices, `(step, 2, batch)`: each step's batch and its second batch.

        The last batch is filled up from the first, since a tiny one would upset batch norm.
        """
        count = len(self.origin)
        size = min(self.settings.batch_size, count)
        shape = (math.ceil(count / size), size)
        return np.stack([np.resize(self._order(epoch, draw), shape) for draw in (0, 1)], axis=1)

    def batch(self, indices: np.ndarray, seed: int, *, second: bool) -> Batch:
        """The augmented batch for one row of `plan`."""
        generator = torch.Generator().manual_seed(seed)
        batch = self._load(indices[0], generator)
        if second:
            batch = dataclasses.replace(batch, other=self._load(indices[1], generator))
        return batch

    def source(self, batch_size: int = 64) -> Iterator[Batch]:
        for start in range(0, len(self.origin), batch_size):
            yield self._load(np.arange(start, min(start + batch_size, len(self.origin))), None)

    def _strata(self) -> Tensor | None:
        """What is drawn evenly: what the method asks for, else the classes under `balance`."""
        kind = components(self.settings.method)[0]
        values = component_settings(kind, self.settings.components.get(kind.name, {}))
        strata = kind.strata(self.labels, self.groups, values)
        return self.labels if strata is None and self.settings.balance else strata

    def _order(self, epoch: int, draw: int) -> np.ndarray:
        rng = np.random.default_rng(derive_seed(self.settings.seed, "order", epoch, draw))
        if self.strata is None:
            return rng.permutation(len(self.origin))
        strata = self.strata[self.origin].numpy()
        weights = 1 / np.bincount(strata)[strata]
        return rng.choice(len(strata), len(strata), p=weights / weights.sum())

    def _load(self, indices: np.ndarray, generator: torch.Generator | None) -> Batch:
        device, origin = self.backbone.mean.device, self.origin[indices]
        pixels = self.images.pixels(origin.numpy())
        added = indices >= len(self.images)
        pixels[added] = self.added.numpy()[indices[added] - len(self.images)]
        images = to_images(pixels, device)
        if generator is not None:
            images = augment(images, self.settings.augmentation, generator)
        return Batch(
            x=self.backbone.normalize(images),
            y=self.labels[origin].to(device),
            index=torch.tensor(indices).to(device),
            group=None if self.groups is None else self.groups[origin].to(device),
        )
