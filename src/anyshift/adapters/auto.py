"""The `auto` adapter, which makes a model's answers agree with the class shares that a user states.

A shift moves every image's logits in much the same direction, and so does a field that is mostly
one class. The images alone cannot tell the two apart, but the stated shares can.
"""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, field_validator
from torch import Tensor

from anyshift.adapters.base import ADAPTERS, Adapter, Batches, plain_tensors
from anyshift.adapters.common.memory import RecentRows, reservoir_sample
from anyshift.adapters.common.norms import (
    PooledStatistics,
    batch_moments,
    write_statistics,
)
from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms
from anyshift.heads.head import Head
from anyshift.heads.shares import match_shares, share_overlap

MIN_IMAGES = 32  # fewer change nothing
# How many feature rows, and how many whole images, decide for a folder and for a stream.
SAMPLE_FEATURES, SAMPLE_IMAGES = 2048, 512
WINDOW_FEATURES, WINDOW_IMAGES = 256, 128
CHUNK = 64  # the most images that pass through the network at once
MANY_CHANGED = 0.15  # the share of changed answers from which the message advises labels


class AutoSettings(Settings):
    shares: tuple[NonNegativeFloat, ...] | None = Field(
        None, description="each class's share of the images, in the model's order; null is even"
    )
    batch_norm: bool = Field(True, description="whether batch norms adapt, or only the head")
    source_shares: tuple[NonNegativeFloat, ...] | None = Field(
        None, description="each class's share of the training batches; null is even"
    )

    @field_validator("shares", "source_shares")
    @classmethod
    def _sum_to_one(cls, shares: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if shares is not None and not math.isclose(sum(shares), 1, abs_tol=1e-3):
            raise ValueError(f"must sum to 1, not to {sum(shares):g}")
        return shares


@ADAPTERS.register
class Auto(Adapter):
    """Corrects the head, and any batch norms, so that the answers have the stated class shares.

    After `survey` it stands still until `reset`. On a stream it decides again from recent images.
    Every decision starts from the model as it was given.
    """

    name = "auto"
    revision = 4
    trains_backbone = False
    Settings = AutoSettings

    surveyed: Tensor
    waiting: Tensor  # the number of images since the last decision
    decided: Tensor
    answered: Tensor
    changed: Tensor  # how many of those answers differ from the unadapted model's

    def __init__(self, classifier: Classifier, settings: AutoSettings) -> None:
        super().__init__(classifier, settings)
        classes = classifier.head.out_features
        self.shares = _per_class(settings.shares, classes, "shares")
        source_shares = _per_class(settings.source_shares, classes, "source_shares")
        # Batch statistics subtract what the images have in common, a dominant class included.
        self.field_weight = share_overlap(self.shares, source_shares)
        self.head_only = not (settings.batch_norm and batch_norms(classifier) and self.field_weight)
        self.unadapted = self.plain_copy()
        limit = WINDOW_FEATURES if self.head_only else WINDOW_IMAGES
        self.window = RecentRows(limit, classifier.head.weight)
        for name in ("surveyed", "waiting", "decided", "answered", "changed"):
            self.register_buffer(name, torch.tensor(0, device=classifier.head.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        return self._answer(self._rows(x))

    def classify(self, z: Tensor) -> Tensor:
        return self._answer(z)

    def survey(self, batches: Batches) -> None:
        self._survey(lambda: map(self._rows, batches()))

    def survey_features(self, batches: Batches) -> None:
        self._survey(batches)

    def frozen(self) -> Classifier:
        return self.plain_copy()

    def decision(self) -> str:
        if not self.decided:
            return f"Left the model as it is, because adapting needs at least {MIN_IMAGES} images."
        parts = "last layer" if self.head_only else "batch norms and last layer"
        changed, answered = int(self.changed), int(self.answered)
        said = (
            f"Adapted the model's {parts} to the stated class shares, "
            f"which changed {changed} of {answered} answers."
        )
        if changed >= MANY_CHANGED * answered:
            said += " Under so large a shift, a few labels will do more: see `anyshift label`."
        return said

    def _rows(self, x: Tensor) -> Tensor:
        """Return what the adapter works on: features if only the head adapts, or else images."""
        return self.classifier.features(x) if self.head_only else x

    def _logits(self, classifier: Classifier, rows: Tensor) -> Tensor:
        return classifier.head(rows) if self.head_only else classifier(rows)

    def _survey(self, batches: Batches) -> None:
        with plain_tensors():
            self.reset()
            self.surveyed.fill_(True)
            sample = reservoir_sample(
                batches(), SAMPLE_FEATURES if self.head_only else SAMPLE_IMAGES
            )
            if len(sample) >= MIN_IMAGES:
                self._decide(sample)
                for rows in batches():
                    self._count_changes(rows)

    def _answer(self, rows: Tensor) -> Tensor:
        if self.surveyed:
            return self._logits(self.classifier, rows)
        self.window.add(rows)
        if self.waiting.add_(len(rows)) >= max(MIN_IMAGES, len(self.window.rows) // 2):
            self.waiting.zero_()
            self._decide(self.window.rows)
        return self._count_changes(rows)

    def _count_changes(self, rows: Tensor) -> Tensor:
        """Return the adapted logits, and count the answers that differ from the unadapted ones."""
        before, after = (self._logits(model, rows) for model in (self.unadapted, self.classifier))
        self.answered += len(rows)
        self.changed += (before.argmax(1) != after.argmax(1)).sum()
        return after

    def _decide(self, rows: Tensor) -> None:
        features = rows if self.head_only else self._adapt_batch_norms(rows)
        head = match_shares(Head.of(self.unadapted.head), features.float().cpu(), self.shares)
        self.classifier.head.weight.copy_(head.weight)
        self.classifier.head.bias.copy_(head.bias)
        self.decided.fill_(True)

    def _adapt_batch_norms(self, images: Tensor) -> Tensor:
        """Mix the images' statistics into every batch norm, and return their features after it."""
        images = images.contiguous(memory_format=torch.channels_last)
        chunks = images.tensor_split(math.ceil(len(images) / CHUNK))
        pooled, sources = PooledStatistics(self.classifier), batch_norms(self.unadapted)
        with ExitStack() as hooks:
            for name, layer in batch_norms(self.classifier).items():
                mix = partial(_mix_statistics, sources[name], self.field_weight)
                hooks.enter_context(layer.register_forward_pre_hook(mix))
            for chunk in chunks:
                self.classifier.features(chunk)
                pooled.add(self.classifier, len(chunk))
        write_statistics(self.classifier, pooled.mean, pooled.var)
        return torch.cat([self.classifier.features(chunk) for chunk in chunks])


def _mix_statistics(source: Any, weight: float, layer: Any, inputs: tuple[Tensor, ...]) -> None:
    mean, var = batch_moments(inputs[0].to(source.running_mean.dtype), source.running_mean)
    layer.running_mean.copy_(source.running_mean.lerp(mean, weight))
    layer.running_var.copy_(source.running_var.lerp(var, weight))


def _per_class(shares: tuple[float, ...] | None, classes: int, name: str) -> Tensor:
    if shares is None:
        return torch.full((classes,), 1 / classes)
    if len(shares) != classes:
        raise UserError(f"auto.{name} has {len(shares)} values, for a model of {classes} classes.")
    return torch.tensor(shares, dtype=torch.float32)
