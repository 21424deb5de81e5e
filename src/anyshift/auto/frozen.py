"""The default model: a linear head on frozen encoders, fitted to the source's embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from anyshift.auto.budget import Pace
from anyshift.auto.constants import PLANNER
from anyshift.auto.request import Request
from anyshift.core.settings import merge
from anyshift.data.names import format_list
from anyshift.data.sampling import content_order, random_order, stratified_order, subsample
from anyshift.data.splitting import fold_numbers
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.concatenated import Concatenated
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.devices import place
from anyshift.encoders.embed import embed
from anyshift.encoders.text import reads_text, text_head
from anyshift.evaluation.metrics import balanced_accuracy, summarise
from anyshift.heads.fitting import (
    ANCHORED_PENALTIES,
    PENALTIES,
    choose_penalty,
    fit_head,
    out_of_fold,
    ridge_head,
    trusted_anchors,
)
from anyshift.heads.head import Head
from anyshift.model.memory import Memory, image_ids
from anyshift.model.model import Model
from anyshift.model.reference import MAX_IMAGES, Reference
from anyshift.training.calibrating import fit_temperature
from anyshift.training.settings import parse_settings
from anyshift.training.train import class_counts, run_record


@dataclass(frozen=True)
class Fit:
    """A candidate head on some encoders' features, each times its gain."""

    encoders: list[Backbone]
    gains: list[float]
    features: Tensor
    head: Head
    held_out: Tensor  # each image's logits, from a head that had not seen it or any copy of it
    labels: Tensor
    penalty: float | None  # of a logistic regression; a ridge regression has none to choose
    anchored: bool

    @property
    def accuracy(self) -> float:
        """The balanced accuracy in cross-validation."""
        return balanced_accuracy(self.held_out.argmax(1), self.labels)


class Frozen:
    """Embeds the source in an order that keeps its classes even, and fits heads to its start."""

    def __init__(self, request: Request, encoders: Sequence[Backbone]) -> None:
        self.request, self.encoders, self.pace = request, list(encoders), Pace(request.clock)
        self.size, source = encoders[0].spec.size, request.source
        self.settings = merge({"method": "probe", "validation": 0}, request.overrides.frozen)
        s = parse_settings(self.settings | {"limit": None})
        # The sample is drawn where the split was, so that `limit` finds the same images again.
        small = source.split(source.split_size or self.size, s.to_dict()).training
        order = stratified_order(content_order(small, s.seed), small.labels, balanced=True)
        self.images = source.split(self.size, s.to_dict()).training.subset(order)
        self.small = small.subset(order)
        self.labels, self.classes = torch.tensor(self.images.labels), len(self.images.classes)
        self.own = self.settings.get("probe", {})
        self._rows: dict[Backbone, list[Tensor]] = {encoder: [] for encoder in encoders}

    def best(self) -> Fit:
        """Return a simple head on the first encoder if that suffices, or else one on all."""
        plan, clock = self.request.plan, self.request.clock
        with clock.reserving(0.7):  # for the other encoders, in case the first falls short
            simple = self._simple(PLANNER.trial_images)
        if simple and (simple := self._simple(wanted := self._limit(PLANNER.simple_images))):
            self._say_if_cut_short(len(simple.features), wanted)
            plan.say(
                "The class names describe the images, so the head is anchored to them."
                if simple.anchored
                else "One encoder tells the classes apart with ease, so the head is kept simple."
            )
            return simple
        wanted = self._limit(
            PLANNER.most_images[self.request.device.type != "cpu" or clock.limited]
        )
        count = self._embed(self.encoders, wanted)
        self._say_if_cut_short(count, wanted)
        if wanted <= count < len(self.images):
            more = "To use more, add --method auto --set limit=N."
            plan.say(f"Used {count} of {len(self.images)} source images. {more}")
        plain = self._plain(count)
        if not self._reads_names():
            return plain
        if (named := self._anchored(count)) is None:
            plan.say("The class names do not describe the images, so they are not used.")
            return plain
        plan.say("The class names describe the images in part, so they anchor part of the head.")
        return self._blend(named, plain)

    def trial(self) -> float:
        """Return the cross-validated accuracy on a sample that is the same for any encoders."""
        return self._plain(self._embed(self.encoders, PLANNER.trial_images)).accuracy

    def _simple(self, wanted: int) -> Fit | None:
        """Fit the first encoder under the strongest penalty, unless the source asks for more.

        What the source does not ask for is left unlearnt, since it may not travel.
        """
        count, first = self._embed(self.encoders[:1], wanted), self.encoders[0]
        if self._reads_names() and (named := self._anchored(count)):
            return named if named.penalty == max(ANCHORED_PENALTIES) else None
        if len(self.encoders) == 1 or "penalty" in self.own or count < PLANNER.trial_images:
            return None
        fit = self._fit([first], [1.0], torch.cat(self._rows[first])[:count], max(PENALTIES), None)
        return fit if fit.accuracy >= PLANNER.simple_enough else None

    def _plain(self, count: int) -> Fit:
        """Fit a head on all encoders, each scaled to the same spread."""
        parts = [torch.cat(self._rows[encoder])[:count] for encoder in self.encoders]
        spreads = [float(z.var(0, correction=0).sum().sqrt().clamp_min(1e-6)) for z in parts]
        gains = [float(f"{min(spreads) / spread:.4g}") for spread in spreads]
        features = torch.cat([gain * z for gain, z in zip(gains, parts, strict=True)], 1)
        return self._fit(self.encoders, gains, features, self.own.get("penalty"), None)

    def model(self, fit: Fit) -> Model:
        """Make the model of a fit, calibrated on its out-of-fold logits."""
        count, request = len(fit.features), self.request
        labels, images = fit.labels, self.images.subset(slice(count))
        with torch.random.fork_rng(devices=[]):
            first, *others = fit.encoders
            classifier: Classifier = (
                Concatenated(first, self.classes, others, fit.gains)
                if others
                else Probe(first, self.classes)
            )
        scale = fit_temperature(fit.held_out, labels)
        head = {"weight": fit.head.weight / scale, "bias": fit.head.bias / scale}
        classifier.head.load_state_dict(head)
        rows = subsample(random_order(count, "reference"), MAX_IMAGES)
        classifier.reference = Reference(
            fit.features[rows], labels[rows], fit.held_out[rows] / scale
        )
        classifier.memory = Memory(trained_on=torch.from_numpy(image_ids(images)))
        chosen = {"backbone": first.spec.name, "size": self.size, "epochs": 1, "limit": count}
        chosen["probe"] = {"anchor": fit.anchored, "penalty": fit.penalty}
        settings = parse_settings(merge(self.settings, chosen))
        split = request.source.split(self.size, settings.to_dict())
        info = run_record(settings, request.source.record(self.size, split))
        info["encoders"] = [encoder.spec.name for encoder in fit.encoders]
        info["validation"] = summarise(fit.held_out / scale, labels.numpy())
        info["class_counts"] = class_counts(images)
        info |= {"epoch": 1, "seconds": round(request.clock.spent, 1)}
        return Model(classifier.eval(), images.classes, images.decoding, "auto", info)

    def _say_if_cut_short(self, count: int, wanted: int) -> None:
        if count < min(wanted, total := len(self.images)):
            self.request.plan.say(f"To keep the budget, used {count} of {total} source images.")

    def _reads_names(self) -> bool:
        return self.own.get("anchor", True) and reads_text(self.encoders[0].spec)

    def _limit(self, usual: int) -> int:
        return self.settings.get("limit") or usual

    def _embed(self, encoders: list[Backbone], wanted: int) -> int:
        """Embed about `wanted` images, or as many as the budget allows, and return their number.

        If that would leave too few, the costliest encoder is taken out of `encoders`.
        """
        fair = max(PLANNER.fewest_images, PLANNER.fewest_a_class * self.classes)
        most = max(self._limit(len(self.images)), self.classes)
        wanted = min(max(wanted, fair), most, len(self.images))
        probes = {x: place(Probe(x, 2), self.request.device).eval() for x in encoders}

        def done(encoder: Backbone) -> int:
            return sum(map(len, self._rows[encoder]))

        for step in self.pace.steps(
            min(map(done, encoders)), min(wanted, 2 * self.classes), wanted
        ):
            reach = max(done(encoders[0]), step.start + self.pace.affordable)
            if len(encoders) > 1 and reach < min(fair, wanted):
                self.request.plan.say(f"To keep the budget, gave up {encoders.pop(0).spec.name}.")
            for encoder in encoders:
                if (start := done(encoder)) < step.stop:
                    part = self.images.subset(np.arange(start, step.stop))
                    self._rows[encoder].append(embed(probes[encoder], part, quiet=True))
        return min(wanted, *map(done, encoders))

    def _blend(self, named: Fit, plain: Fit) -> Fit:
        """Add up the two heads' calibrated logits. The source cannot show which will travel."""
        labels, share = plain.labels, PLANNER.names_share
        a = share / fit_temperature(named.held_out, labels)
        b = (1 - share) / fit_temperature(plain.held_out, labels)
        weight = b * plain.head.weight
        weight[:, : named.features.shape[1]] += a * named.head.weight / plain.gains[0]
        head = Head(weight, a * named.head.bias + b * plain.head.bias)
        held_out = a * named.held_out + b * plain.held_out
        return replace(
            named,
            encoders=plain.encoders,
            gains=plain.gains,
            features=plain.features,
            head=head,
            held_out=held_out,
        )

    def _anchored(self, count: int) -> Fit | None:
        """Fit a head that is pulled towards the class names, unless they do not hold."""
        encoder, names = self.encoders[0], self.images.classes
        features, labels = torch.cat(self._rows[encoder])[:count], self.labels[:count]
        if (found := trusted_anchors(features, labels, text_head(encoder.spec, names))) is None:
            return None
        moved = [(own, other) for own, other in enumerate(found[1].tolist()) if own != other]
        pairs = format_list(f"'{names[own]}' looks like '{names[other]}'" for own, other in moved)
        note = f"Some names may be swapped, and your labels win: {pairs}."
        if moved and note not in self.request.plan.reasons:
            self.request.plan.say(note)
        penalty = self.own.get("penalty") or choose_penalty(
            features, labels, self.classes, found[0]
        )
        return self._fit([encoder], [1.0], features, penalty, found[0])

    def _fit(
        self,
        encoders: list[Backbone],
        gains: list[float],
        features: Tensor,
        penalty: float | None,
        anchors: Tensor | None,
    ) -> Fit:
        labels = self.labels[: len(features)]
        solve = partial(ridge_head, classes=self.classes)
        if penalty is not None:
            solve = partial(fit_head, classes=self.classes, penalty=penalty, anchors=anchors)
        folds = fold_numbers(self.small.subset(slice(len(labels))), PLANNER.folds)
        held_out = out_of_fold(features, labels, self.classes, solve, torch.from_numpy(folds))
        head = solve(features, labels)
        return Fit(
            list(encoders), gains, features, head, held_out, labels, penalty, anchors is not None
        )
