"""With batch norm, `auto` blends the field's statistics into the early layers, and then the rest.

Those statistics subtract whatever the images have in common. That repairs a shift of style, but it
also subtracts a class that most of the images belong to, and the deep layers do that most. A repair
leaves the images more like the source's classes, and a subtracted class leaves them less so. So the
early layers adapt as far as the images have moved and then look more like those classes, and the
deep ones only as far as the classes also look even.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from anyshift.adapters.auto import tilt
from anyshift.adapters.auto.advice import Findings
from anyshift.adapters.auto.tilt import MIN_IMAGES, Source
from anyshift.adapters.base import Batches
from anyshift.adapters.common.memory import RecentRows, reservoir_sample
from anyshift.adapters.common.norms import batch_moments
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms

STREAM_WINDOW, SURVEY_SIZE = 128, 512  # how many images decide for a stream, and for a folder
SURVEY_BATCH = 64
PRIOR_IMAGES = 8  # the source's statistics weigh as much as this many field images
EARLY_SIDE, EARLY_RATIO = 8, 3  # an early layer's least side: in pixels, and over the smallest map


class Depth(IntEnum):
    """The batch norms that use the field's statistics. A fraction blends two neighbours."""

    NONE = 0
    EARLY = 1
    ALL = 2


def choose_depth(
    head: Tensor, z: Tensor, source: Source | None, cautious: bool, constants: tilt.Constants
) -> tuple[float, Findings]:
    """Return the depth that `(image, depth, width)` features call for, and the reasons."""
    before, early = (tilt.scores_of(head, _blend(z, x)).argmax(1) for x in (0, 1))
    # Without a reference, the share of the answers that the early layers change stands in.
    shift = (
        source.shift(head, z[:, Depth.NONE]) if source else float((before != early).float().mean())
    )
    moved, repaired = tilt.trust(shift, constants.least_shift), 1.0
    if source:
        plain, adapted = (source.likeness(z[:, depth]) for depth in (Depth.NONE, Depth.EARLY))
        repaired = tilt.trust((adapted / plain) ** constants.likeness_power, 1)
    skew = tilt.measure_tilt(head, z[:, Depth.EARLY], source, True, constants).skew
    # Rounded, so that slight evidence changes nothing at all.
    depth = round(moved * repaired * (1 + tilt.trust(constants.uneven_skew, skew)), 1)
    after = tilt.scores_of(head, _blend(z, depth)).argmax(1)
    return depth, Findings.of(before, after, depth > 0, moved)


def _blend(z: Tensor, depth: float) -> Tensor:
    """Return features between those of the passes at hand, which saves another pass."""
    return z[:, math.floor(depth)].lerp(z[:, math.ceil(depth)], depth % 1)


class Renormalising(nn.Module):
    """A strategy that runs chunks of images at every depth, and predicts at the depth it chooses.

    That takes three passes, so once the window is full only every other chunk is examined.
    """

    rest: Tensor  # the number of images to predict before the next chunk starts
    surveyed: Tensor
    findings: Tensor

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.statistics = FieldStatistics(classifier)
        self.waiting = RecentRows(MIN_IMAGES, classifier.head.weight)
        self.features = RecentRows(STREAM_WINDOW, classifier.head.weight)
        self.register_buffer("rest", torch.tensor(0))
        self.register_buffer("surveyed", torch.tensor(False))
        self.register_buffer("findings", torch.tensor(Findings()))
        self.source = Source.of(classifier.reference, classifier.head_matrix())

    def forward(self, classifier: Classifier, x: Tensor) -> Tensor:
        if self.surveyed:
            return classifier(x)
        if self.rest > 0:
            self.rest -= len(x)
            return classifier(x)
        if len(self.waiting.rows) + len(x) < MIN_IMAGES:
            self.waiting.add(x)
            return classifier(x)
        chunk = torch.cat([self.waiting.rows, x])
        self.waiting.replace(x[:0])
        z = self.statistics.update(classifier, chunk, STREAM_WINDOW - MIN_IMAGES)
        self.features.add(z)
        if len(self.features.rows) == STREAM_WINDOW:
            self.rest.fill_(len(chunk))
        return classifier.head(_blend(z[-len(x) :], self._apply_best_depth(classifier)))

    def survey(self, classifier: Classifier, batches: Batches) -> None:
        images = reservoir_sample(batches(), SURVEY_SIZE)
        self.surveyed.fill_(True)
        if len(images) >= MIN_IMAGES:
            chunks = images.tensor_split(math.ceil(len(images) / SURVEY_BATCH))
            z = [self.statistics.update(classifier, x, SURVEY_SIZE) for x in chunks]
            self.features.replace(torch.cat(z))
            self._apply_best_depth(classifier)

    def decision(self, classifier: Classifier) -> str:
        return Findings(*self.findings.tolist()).advice("Adjusted the model to the images' style")

    def _apply_best_depth(self, classifier: Classifier) -> float:
        head, z = classifier.head_matrix().float().cpu(), self.features.rows.float().cpu()
        depth = 0.0
        if z.isfinite().all():
            depth, findings = choose_depth(head, z, self.source, not self.surveyed, tilt.CONSTANTS)
            self.findings.copy_(torch.tensor(findings))
        self.statistics.set_depth(classifier, depth)
        return depth


class FieldStatistics(nn.Module):
    """The field's statistics at each batch norm of a network, kept beside the source's."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(map(_LayerStatistics, batch_norms(network).values()))

    def set_depth(self, network: nn.Module, depth: float) -> None:
        """Write the field's statistics into `network` down to `depth`, and the source's below."""
        for norm, layer, layer_depth in self._layer_depths(network):
            layer.write(norm, min(max(depth + 1 - layer_depth, 0), 1))

    def update(self, network: Classifier, x: Tensor, horizon: float) -> Tensor:
        """Learn from `x`, and return its features at each depth as `(image, depth, width)`.

        All earlier images together count as at most `horizon` images.
        """
        x = x.contiguous(memory_format=torch.channels_last)  # joining and saving images undo this
        features = []
        for depth in Depth:
            self.set_depth(network, depth)
            with ExitStack() as hooks:
                for norm, layer, layer_depth in self._layer_depths(network):
                    layer.horizon = horizon
                    if depth in (Depth.NONE, layer_depth):
                        hook = layer.update if depth else layer.record_side
                        hooks.enter_context(norm.register_forward_pre_hook(hook))
                features.append(network.features(x))
        return torch.stack(features, dim=1)

    def _layer_depths(self, network: nn.Module) -> Iterator[tuple[Any, "_LayerStatistics", Depth]]:
        """Yield each batch norm, its statistics, and the least depth that includes it.

        A large map averages over many small patches, so its statistics tell more of style than of
        class. Maps of one pixel also occur early, in attention blocks, and set no scale.
        """
        norms, sides = batch_norms(network).values(), [float(layer.side) for layer in self.layers]
        smallest = min((side for side in sides if side > 1), default=1)
        early_side = min(max(EARLY_SIDE, EARLY_RATIO * smallest), max(sides))
        for norm, layer, side in zip(norms, self.layers, sides, strict=True):
            yield norm, layer, Depth.EARLY if side >= early_side else Depth.ALL


class _LayerStatistics(nn.Module):
    """One batch norm's means and variances, as `(2, channel)`."""

    source: Tensor
    field: Tensor
    images: Tensor  # how many images `field` rests on
    side: Tensor  # of the layer's maps, in pixels
    horizon = 0.0

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.register_buffer("source", torch.stack([norm.running_mean, norm.running_var]))
        self.register_buffer("field", self.source.clone())
        self.register_buffer("images", torch.zeros(()))
        self.register_buffer("side", torch.zeros(()))

    def record_side(self, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        self.side.fill_(inputs[0][0, 0].numel() ** 0.5)

    def update(self, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].to(self.field.dtype)
        batch = torch.stack(batch_moments(x, self.field[0]))
        share = len(x) / float(self.images.clamp_(max=self.horizon).add_(len(x)))
        between = share * (1 - share) * (batch[0] - self.field[0]).square()
        self.field.lerp_(batch, share)[1].add_(between)
        self.write(norm, 1)

    def write(self, norm: Any, field_share: float) -> None:
        weight = field_share * float(self.images / (self.images + PRIOR_IMAGES))
        mean, var = self.source.lerp(self.field, weight) if weight else self.source
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(var)
