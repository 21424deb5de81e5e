"""The `auto` adapter, which makes a model's answers agree with the class shares that a user states.

A shift moves every image's logits in much the same direction, and so does a field that is mostly
one class. The images alone cannot tell the two apart, but the stated shares can.

The head's bias is corrected first, to within a range around each share. So a model that fits is
left as it is, and a class at 0% can still be answered. If that changes `MANY_CHANGED` of the
answers, the field's statistics are tried in any batch norms, and kept if they separate the classes
better. They would subtract a dominant class, so their weight falls to zero as one fills the field.
"""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, field_validator
from torch import Tensor

from anyshift.adapters.base import ADAPTERS, Adapter, Batches, plain_tensors
from anyshift.adapters.common.memory import RecentRows, reservoir_sample
from anyshift.adapters.common.norms import (
    PooledStatistics,
    batch_moments,
    read_statistics,
    write_statistics,
)
from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms
from anyshift.heads.shares import separation, share_bias, share_overlap

MIN_IMAGES = 32  # fewer change nothing
# How many feature rows, and how many whole images, decide for a folder and for a stream.
SAMPLE_FEATURES, SAMPLE_IMAGES = 2048, 512
WINDOW_FEATURES, WINDOW_IMAGES = 256, 128
CHUNK = 64  # the most images that pass through the network at once
MANY_CHANGED = 0.15  # the share of changed answers from which a shift counts as large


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


class Correction(NamedTuple):
    bias: Tensor  # to add to the head's own
    changed: float  # the share of the answers that the bias changes
    separation: float  # how clearly the logits then tell the classes apart


@ADAPTERS.register
class Auto(Adapter):
    """Corrects the head's bias, and any batch norms, so that the answers fit the stated shares.

    After `survey` it stands still until `reset`. On a stream it decides again from recent images.
    Every decision starts from the model as it was given.
    """

    name = "auto"
    revision = 5
    trains_backbone = False
    Settings = AutoSettings

    source_bias: Tensor
    source_statistics: Tensor  # the means and the variances of all batch norms, as two rows
    surveyed: Tensor
    renormalised: Tensor  # whether the batch norms hold statistics of the field
    sample_size: Tensor  # the number of images behind the last decision
    waiting: Tensor  # the number of images since then
    answered: Tensor
    changed: Tensor  # how many of those answers differ from the unadapted model's

    def __init__(self, classifier: Classifier, settings: AutoSettings) -> None:
        super().__init__(classifier, settings)
        head = self.classifier.head
        self.shares = _per_class(settings.shares, head.out_features, "shares")
        source_shares = _per_class(settings.source_shares, head.out_features, "source_shares")
        # Batch statistics subtract what the images have in common, a dominant class included.
        self.field_weight = share_overlap(self.shares, source_shares)
        self.head_only = not (settings.batch_norm and batch_norms(classifier) and self.field_weight)
        self.window = RecentRows(WINDOW_FEATURES if self.head_only else WINDOW_IMAGES, head.weight)
        self.register_buffer("source_bias", head.bias.clone())
        self.register_buffer("source_statistics", torch.stack(read_statistics(self.classifier)))
        for name in ("surveyed", "renormalised", "sample_size", "waiting", "answered", "changed"):
            self.register_buffer(name, torch.tensor(0, device=head.weight.device))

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
        if not self.sample_size:
            return f"Left the model as it is, because adapting needs at least {MIN_IMAGES} images."
        changed, answered = int(self.changed), int(self.answered)
        if not (changed or self.renormalised) and self.classifier.head.bias.equal(self.source_bias):
            return "Left the model as it is, because no correction fits the stated shares better."
        parts = "batch norms and last layer" if self.renormalised else "last layer"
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

    def _features(self, rows: Tensor) -> Tensor:
        return rows if self.head_only else self.classifier.features(rows)

    def _source_head(self, z: Tensor) -> Tensor:
        return F.linear(z, self.classifier.head.weight, self.source_bias)

    def _survey(self, batches: Batches) -> None:
        with plain_tensors():
            self.reset()
            self.surveyed.fill_(True)
            limit = SAMPLE_FEATURES if self.head_only else SAMPLE_IMAGES
            self._decide(reservoir_sample(batches(), limit))
            if self.sample_size:
                for rows in batches():
                    self._answer_and_count(rows)

    def _answer(self, rows: Tensor) -> Tensor:
        if self.surveyed:
            return self.classifier.head(self._features(rows))
        self.window.add(rows)
        # The time between decisions doubles until it is the window's length.
        if self.waiting.add_(len(rows)) >= max(MIN_IMAGES, int(self.sample_size)):
            self.waiting.zero_()
            self._decide(self.window.rows)
        return self._answer_and_count(rows)

    def _answer_and_count(self, rows: Tensor) -> Tensor:
        """Return the adapted logits, and count the answers that differ from the unadapted ones."""
        z = self._features(rows)
        logits = self.classifier.head(z)
        if self.renormalised:
            adapted = read_statistics(self.classifier)
            write_statistics(self.classifier, *self.source_statistics)
            z = self._features(rows)
            write_statistics(self.classifier, *adapted)
        self.answered += len(rows)
        self.changed += (logits.argmax(1) != self._source_head(z).argmax(1)).sum()
        return logits

    def _decide(self, rows: Tensor) -> None:
        """Correct the bias. If that changes many answers, try the field's statistics as well."""
        if len(rows) < MIN_IMAGES:
            return
        count = math.ceil(len(rows) / CHUNK)
        if not self.head_only:  # joining and saving images undo the layout that they came in
            rows = rows.contiguous(memory_format=torch.channels_last)
        chunks = [rows[start::count] for start in range(count)]  # each spans the whole window
        write_statistics(self.classifier, *self.source_statistics)
        best = plain = self._correction(chunks)
        if not self.head_only and plain.changed >= MANY_CHANGED:
            self._mix_statistics(chunks)
            if (mixed := self._correction(chunks)).separation > plain.separation:
                best = mixed
            else:
                write_statistics(self.classifier, *self.source_statistics)
        self.classifier.head.bias.copy_(self.source_bias + best.bias.to(self.source_bias))
        self.renormalised.fill_(best is not plain)
        self.sample_size.fill_(len(rows))

    def _correction(self, chunks: list[Tensor]) -> Correction:
        """Find the bias for these rows, under the statistics that the batch norms hold now."""
        logits = torch.cat([self._source_head(self._features(x)) for x in chunks]).float().cpu()
        if not logits.isfinite().all():  # such outputs are an error where they are answered
            return Correction(torch.zeros(len(self.shares)), 0.0, -math.inf)
        bias = share_bias(logits, self.shares)
        answers = (logits + bias).argmax(1)
        changed = float((answers != logits.argmax(1)).float().mean())
        return Correction(bias, changed, separation(logits, answers))

    def _mix_statistics(self, chunks: list[Tensor]) -> None:
        """Move every batch norm from the source's statistics towards those of these images."""
        pooled = PooledStatistics(self.classifier)
        with ExitStack() as hooks:
            for layer in batch_norms(self.classifier).values():
                hooks.enter_context(layer.register_forward_pre_hook(self._mix_layer))
            for chunk in chunks:
                write_statistics(self.classifier, *self.source_statistics)
                self.classifier.features(chunk)
                pooled.add(self.classifier, len(chunk))
        write_statistics(self.classifier, pooled.mean, pooled.var)

    def _mix_layer(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        mean, var = batch_moments(inputs[0].to(layer.running_mean.dtype), layer.running_mean)
        layer.running_mean.lerp_(mean, self.field_weight)
        layer.running_var.lerp_(var, self.field_weight)


def _per_class(shares: tuple[float, ...] | None, classes: int, name: str) -> Tensor:
    """Return shares in float64, which stay on the CPU because some devices lack that type."""
    if shares is not None and len(shares) != classes:
        raise UserError(f"auto.{name} has {len(shares)} values, for a model of {classes} classes.")
    values = torch.tensor(shares or (1,) * classes, dtype=torch.float64, device="cpu")
    return values / values.sum()
