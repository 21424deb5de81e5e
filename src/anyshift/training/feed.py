"""Training batches. Which images come when, and how they are augmented, follows from the seed."""

import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.backbones.base import Backbone
from anyshift.methods.base import Batch
from anyshift.methods.learner import component_settings, components
from anyshift.training.settings import TrainSettings
from anyshift.transforms.augment import augment_as_drawn, draw
from anyshift.transforms.transfer import send

CPU_PIXELS = 2**18  # augmented at once, so that the many passes over them stay in the caches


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
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[bytes, Future[Tensor]] = {}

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
        return np.stack([np.resize(self._order(epoch, turn), shape) for turn in (0, 1)], axis=1)

    def batch(self, indices: np.ndarray, seed: int, *, second: bool) -> Batch:
        """The augmented batch for one row of `plan`."""
        generator = torch.Generator().manual_seed(seed)
        batch = self._load(indices[0], generator)
        if second:
            batch = dataclasses.replace(batch, other=self._load(indices[1], generator))
        return batch

    def prefetch(self, indices: np.ndarray, *, second: bool) -> None:
        """Start reading the row of `plan` that `batch` will be asked for next."""
        rows = indices[: 1 + second]
        self._ahead = {row.tobytes(): self._reader.submit(self._read, row) for row in rows}

    def source(self, batch_size: int = 64) -> Iterator[Batch]:
        for start in range(0, len(self.origin), batch_size):
            yield self._load(np.arange(start, min(start + batch_size, len(self.origin))), None)

    def _strata(self) -> Tensor | None:
        """What is drawn evenly: what the method asks for, else the classes under `balance`."""
        kind = components(self.settings.method)[0]
        values = component_settings(kind, self.settings.components.get(kind.name, {}))
        strata = kind.strata(self.labels, self.groups, values)
        return self.labels if strata is None and self.settings.balance else strata

    def _order(self, epoch: int, turn: int) -> np.ndarray:
        rng = np.random.default_rng(derive_seed(self.settings.seed, "order", epoch, turn))
        if self.strata is None:
            return rng.permutation(len(self.origin))
        strata = self.strata[self.origin].numpy()
        weights = 1 / np.bincount(strata)[strata]
        return rng.choice(len(strata), len(strata), p=weights / weights.sum())

    def _read(self, indices: np.ndarray) -> Tensor:
        pixels = self.images.pixels(self.origin[indices].numpy())
        added = indices >= len(self.images)
        pixels[added] = self.added.numpy()[indices[added] - len(self.images)]
        device = self.backbone.mean.device
        if device.type != "cuda":
            return torch.from_numpy(pixels)
        with torch.cuda.device(device):  # a new thread starts on the first GPU
            return torch.from_numpy(pixels).pin_memory()

    def _load(self, indices: np.ndarray, generator: torch.Generator | None) -> Batch:
        device, origin = self.backbone.mean.device, self.origin[indices]
        ahead = self._ahead.pop(indices.tobytes(), None)
        pixels = ahead.result() if ahead else self._read(indices)
        return Batch(
            x=self._inputs(pixels, generator),
            y=send(self.labels[origin], device),
            index=send(torch.tensor(indices), device),
            group=None if self.groups is None else send(self.groups[origin], device),
        )

    def _inputs(self, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        backbone, device = self.backbone, self.backbone.mean.device
        if generator is None:
            return backbone.normalize(to_images(pixels, device))
        count, size = pixels.shape[:2]
        draws = draw(count, generator, device)
        x = torch.empty(count, size, size, 3, device=device).permute(0, 3, 1, 2)
        step = max(1, CPU_PIXELS // size**2) if device.type == "cpu" else count
        for part in (slice(start, start + step) for start in range(0, count, step)):
            images = to_images(pixels[part], device)
            images = augment_as_drawn(images, self.settings.augmentation, draws[:, part])
            x[part] = images.sub_(backbone.mean).div_(backbone.std)
        return x
