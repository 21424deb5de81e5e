"""The default's head: a linear one on frozen encoders, fitted to the source's features."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.auto.constants import PLANNER, TILES
from anyshift.auto.request import Request
from anyshift.data import ImageSet
from anyshift.data.names import format_list
from anyshift.data.splitting import fold_numbers
from anyshift.encoders.architectures.concatenated import join_units, split_features
from anyshift.encoders.architectures.tiled import Tiled
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.embed import even_batches, with_progress
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.text import reads_text, text_head
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.heads.fitting import (
    ANCHORED_PENALTIES,
    FOLDS,
    PENALTIES,
    choose_penalty,
    fit_head,
    out_of_fold,
    ridge_head,
    trusted_anchors,
)
from anyshift.heads.head import Head
from anyshift.heads.patches import PatchHead
from anyshift.heads.temperature import fit_temperature
from anyshift.model.tiled import RememberedPatches

Solver = Callable[[Tensor, Tensor], Head]  # from features and labels


@dataclass(frozen=True)
class TileFit:
    """What a fit to tiles has beside its linear head."""

    classifier: Tiled
    span: int  # the side of a tile, in the original's pixels
    patches: PatchHead
    remembered: RememberedPatches


@dataclass(frozen=True)
class Fit:
    """A way to fit a head on some encoders' features, each times its gain, and how well it does."""

    encoders: list[Backbone]
    gains: list[float]
    features: Tensor
    labels: Tensor
    solve: Solver
    held_out: Tensor  # each image's logits, from a head that had not seen it or a related image
    penalty: float | None  # of a logistic regression; a ridge regression has none to choose
    anchored: bool
    tiles: TileFit | None = None

    @property
    def accuracy(self) -> float:
        """The balanced accuracy in cross-validation."""
        return balanced_accuracy(self.held_out.argmax(1), self.labels)


class HeadSearch:
    """Fits heads to the first of `images`, which must be in an order that keeps classes even."""

    def __init__(self, request: Request, encoders: Sequence[Backbone], images: ImageSet) -> None:
        self.request, self.encoders, self.images = request, list(encoders), images
        self.labels, self.classes = torch.tensor(images.labels), len(images.classes)
        self.own = request.values.get("probe", {})
        self._features = dict[Backbone, Tensor]()
        self._folds: dict[int, Tensor] = {}

    def best(self) -> Fit:
        """Return a simple head on the first encoder if that suffices, or else one on all."""
        say, enough = self.request.say, self.request.values.get("limit") or PLANNER.simple_images
        if self._simple(PLANNER.trial_images) and (simple := self._simple(enough)):
            say(
                "The class names describe the images, so the head is anchored to them."
                if simple.anchored
                else "One encoder tells the classes apart with ease, so the head is kept simple."
            )
            return simple
        if self._reads_names():
            if named := self._anchored(len(self.images)):
                say("The class names describe the images in part, so they anchor part of the head.")
                return _blend(named, self._plain(self.encoders))
            say("The class names do not describe the images, so they are not used.")
        *others, last = self.encoders
        if not others or are_large(self.images, last):  # squashing loses a large image's texture
            return self._plain(self.encoders)
        # Such classes are no everyday objects, and their texture helps `update` to tell them apart.
        return self._plain([*others, last.widened()])

    def _simple(self, wanted: int) -> Fit | None:
        """Fit the first encoder under the strongest penalty, unless the source needs more.

        Strong regularisation is preferred, because it transfers better.
        """
        count = min(max(wanted, fewest_images(self.classes)), len(self.images))
        if self._reads_names() and (named := self._anchored(count)):
            return named if named.penalty == max(ANCHORED_PENALTIES) else None
        if len(self.encoders) == 1 or "penalty" in self.own or count < PLANNER.trial_images:
            return None
        fit = self._fit(self.encoders[:1], [1.0], count, max(PENALTIES), None)
        return fit if fit.accuracy >= PLANNER.simple_enough else None

    def _plain(self, encoders: list[Backbone]) -> Fit:
        """Fit a head on features of the same spread. A wide encoder's statistics count as one."""
        count, spreads = len(self.images), list[float]()
        for encoder in encoders:
            parts = encoder.split(self._embedded(encoder, count))
            pooled, *statistics = (deviation(F.normalize(part)) for part in parts)
            spreads += [pooled, *(spread * math.sqrt(len(statistics)) for spread in statistics)]
        gains = [float(f"{min(spreads) / spread:.4g}") for spread in spreads]
        return self._fit(encoders, gains, count, self.own.get("penalty"), None)

    def _anchored(self, count: int) -> Fit | None:
        """Fit a head that is pulled towards the class names, unless they do not hold."""
        encoder, names, labels = self.encoders[0], self.images.classes, self.labels[:count]
        features = F.normalize(self._embedded(encoder, count))
        if (found := trusted_anchors(features, labels, text_head(encoder.spec, names))) is None:
            return None
        anchors, matches = found
        if moved := [(own, other) for own, other in enumerate(matches.tolist()) if own != other]:
            pairs = format_list(f"'{names[a]}' looks like '{names[b]}'" for a, b in moved)
            self.request.say(f"Some names may be swapped, and your labels win: {pairs}.")
        penalty = self.own.get("penalty") or choose_penalty(
            features, labels, self.classes, anchors, self._folds_of(count)
        )
        return self._fit([encoder], [1.0], count, penalty, anchors)

    def _fit(
        self,
        encoders: list[Backbone],
        gains: list[float],
        count: int,
        penalty: float | None,
        anchors: Tensor | None,
    ) -> Fit:
        embedded = [self._embedded(encoder, count) for encoder in encoders]
        features = join_units(split_features(encoders, embedded), gains)
        labels, solve = self.labels[:count], partial(ridge_head, classes=self.classes)
        if penalty is not None:
            solve = partial(fit_head, classes=self.classes, penalty=penalty, anchors=anchors)
        if statistics := encoders[-1].split(embedded[-1])[1:]:
            solve = partial(_ignoring_last, sum(part.shape[1] for part in statistics), solve)
        held_out = out_of_fold(features, labels, self.classes, solve, self._folds_of(count))
        return Fit(encoders, gains, features, labels, solve, held_out, penalty, anchors is not None)

    def _reads_names(self) -> bool:
        return self.own.get("anchor", True) and reads_text(self.encoders[0].spec)

    def _folds_of(self, count: int) -> Tensor:
        if count not in self._folds:
            folds = fold_numbers(self.images.subset(slice(count)), FOLDS)
            self._folds[count] = torch.from_numpy(folds)
        return self._folds[count]

    def _embedded(self, backbone: Backbone, count: int) -> Tensor:
        """Return one encoder's features of the first `count` images."""
        if (done := len(known := self._features.get(backbone, torch.empty(0)))) < count:
            encoder = FrozenEncoder(backbone, self.request.device)
            batches = with_progress(self.images, [done + x for x in even_batches(count - done)])
            new = [encoder.cached(self.images, rows) for rows in batches]
            self._features[backbone] = torch.cat([known, *new])
        return self._features[backbone][:count]


def fewest_images(classes: int) -> int:
    return max(PLANNER.fewest_images, PLANNER.fewest_a_class * classes)


def are_large(images: ImageSet, encoder: Backbone) -> bool:
    return max(images.typical_size) >= TILES.large * encoder.spec.size


def deviation(features: Tensor) -> float:
    """Return the root mean square distance of the rows from their centre."""
    return float(features.var(0, correction=0).sum().sqrt().clamp_min(1e-3))


def _ignoring_last(columns: int, solve: Solver, features: Tensor, labels: Tensor) -> Head:
    """Fit a head without the patch statistics. Texture shifts, so only field labels may use it."""
    head = solve(features[:, :-columns], labels)
    return Head(F.pad(head.weight, (0, columns)), head.bias)


def _blend(named: Fit, plain: Fit) -> Fit:
    """Add up the two heads' calibrated logits. The source cannot show which transfers better."""
    a = PLANNER.names_share / fit_temperature(named.held_out, plain.labels)
    b = (1 - PLANNER.names_share) / fit_temperature(plain.held_out, plain.labels)
    width, gain = named.features.shape[1], plain.gains[0]

    def solve(features: Tensor, labels: Tensor) -> Head:
        first = named.solve(features[:, :width] / gain, labels).scaled(a)
        second = plain.solve(features, labels).scaled(b)
        weight = F.pad(first.weight / gain, (0, features.shape[1] - width))
        return Head(weight + second.weight, first.bias + second.bias)

    held_out = a * named.held_out + b * plain.held_out
    return replace(plain, solve=solve, held_out=held_out, penalty=named.penalty, anchored=True)
