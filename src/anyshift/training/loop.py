"""The training loop."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshift.core.errors import TrainingError
from anyshift.core.progress import Advance, progress
from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms, evaluating
from anyshift.encoders.tensors import snapshot
from anyshift.methods.base import Progress
from anyshift.methods.learner import Learner
from anyshift.training.acceleration import accelerated
from anyshift.training.diagnosis import diverged
from anyshift.training.diversity import filter_diversity
from anyshift.training.feed import Feed
from anyshift.training.interrupts import Interrupted, deferred_signals
from anyshift.training.optimizers import Optimizers
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import TrainSettings
from anyshift.training.team import Team
from anyshift.training.validation import selection_score, validate_classifier

log = logging.getLogger(__name__)

READ_EVERY = 10  # steps between reading the losses on a GPU, where that stalls the device
GPU_CHECKPOINT_SECONDS = 60  # a GPU's epoch can take less time than writing its checkpoint


@dataclasses.dataclass
class State:
    """Where a run stands. With the tensors of a checkpoint, all that resuming needs."""

    step: int = 0
    epoch: int = 0
    position: int = 0  # steps taken in this epoch
    seconds: float = 0.0
    step_seconds: float = 0.0  # spent in this epoch's steps
    best_score: float = -1.0
    best_epoch: int = 0
    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # [total, count]
    lines: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Loop:
    learner: Learner
    feed: Feed
    validation: ImageSet
    settings: TrainSettings
    folder: RunFolder
    team: Team
    checkpoint_seconds: float
    on_epoch: Callable[[dict[str, Any]], None] | None = None

    def __post_init__(self) -> None:
        assert self.settings.epochs is not None, "the settings are resolved"
        self.epochs = self.settings.epochs
        self.optimizers = Optimizers(self.learner.method.groups(), self.settings, self.team)
        self.state = State()
        self.best: dict[str, Tensor] = {}
        self.unread: list[tuple[str, Tensor]] = []

    def run(self) -> Classifier:
        """Train to the end, and return the selected classifier."""
        state = self.state
        self.saved_at = time.monotonic()
        self.started_at = self.saved_at - state.seconds
        self.learner.train()
        with (
            deferred_signals() as signals,
            progress("Training", self.epochs, state.epoch) as advance,
        ):
            while state.epoch < self.epochs:
                self.train_epoch(signals, advance)
                state.epoch, state.position = state.epoch + 1, 0
                self.team.lead(self.close_epoch)
                state.sums, state.step_seconds = {}, 0.0
                waited = time.monotonic() - self.saved_at >= GPU_CHECKPOINT_SECONDS
                due = waited or self.learner.backbone.mean.is_cpu
                if self.team.all_reduce_max(int(due))[0]:
                    self.checkpoint()
        network = self.learner.method.network
        if self.team.leads:
            network.load_state_dict(self.best)
        return network.eval()

    def train_epoch(self, signals: list[int], advance: Advance) -> None:
        state, method = self.state, self.learner.method
        if state.position == 0:
            torch.manual_seed(derive_seed(self.settings.seed, "epoch", state.epoch))
            with evaluating(method, gradients=True):
                if added := method.add_images(self.feed.source, self.progress()):
                    self.feed.add(*added)
        plan = self.feed.plan(state.epoch)
        while state.position < len(plan):
            began = time.monotonic()
            self.step(plan)
            state.step, state.position = state.step + 1, state.position + 1
            reading = state.step % READ_EVERY == 0 or state.position == len(plan)
            if reading or self.learner.backbone.mean.is_cpu:
                self.read_terms()
            state.step_seconds += time.monotonic() - began
            advance(1 / len(plan), f"(epoch {state.epoch + 1} of {self.epochs})")
            overdue = time.monotonic() - self.saved_at >= self.checkpoint_seconds
            signal, due = self.team.all_reduce_max(max(signals, default=0), int(overdue))
            if signal or due:
                self.checkpoint()
            if signal:
                raise Interrupted(signal, state.step)

    def step(self, plan: np.ndarray) -> None:
        key = (self.settings.seed, self.state.step, self.team.rank)
        shards = plan[self.state.position :, :, self.team.rank :: self.team.size]
        second, step = self.learner.method.reads_second_batch, self.state.step
        batch = self.feed.batch(shards[0], derive_seed(*key, "augment"), second=second(step))
        if len(shards) > 1 and not batch.x.is_cpu:
            self.feed.prefetch(shards[1], second=second(step + 1))
        now = self.progress(len(plan))
        self.optimizers.set_rates(now.fraction, now.fraction + 1 / len(plan) / self.epochs)
        torch.manual_seed(derive_seed(*key, "method"))
        with self.warm_statistics(), accelerated(self.settings, self.learner):
            for update in self.learner.step(batch, now):
                terms = dict(update.terms) or {"loss": update.losses[0][0]}
                terms |= {f"{k}_gradient": v for k, v in self.optimizers.apply(update).items()}
                self.unread += [(name, value.detach()) for name, value in terms.items()]

    def close_epoch(self) -> None:
        """Validate, keep the model if it is the best so far, and write the epoch's metrics."""
        state = self.state
        self.check_weights()
        classifier = self.learner.classifier(self.feed.source)
        scores = {}
        if len(self.validation):
            scores = validate_classifier(classifier, self.validation, self.settings)
            if not math.isfinite(scores["loss"]):
                raise TrainingError(diverged("the validation loss", state.step, self.settings))
        score = selection_score(scores, self.settings)
        last_resort = state.epoch == self.epochs and not self.best
        if score >= state.best_score and (
            self.learner.method.selectable(self.progress()) or last_resort
        ):
            self.best = snapshot(classifier.state_dict())
            state.best_score, state.best_epoch = score, state.epoch
        line = {
            "epoch": state.epoch,
            "step": state.step,
            "seconds": round(time.monotonic() - self.started_at, 2),
            "step_seconds": round(state.step_seconds, 4),
            "train": {name: total / count for name, (total, count) in state.sums.items()},
            "validation": scores,
            "mad": filter_diversity(classifier),
        }
        state.lines.append(line)
        self.folder.write_metrics(state.lines)
        log.info(describe_epoch(line, self.epochs))
        if self.on_epoch:
            self.on_epoch(line)

    def progress(self, steps: int = 1) -> Progress:
        state = self.state
        return Progress(state.step, state.epoch + state.position / steps, self.epochs)

    @contextmanager
    def warm_statistics(self) -> Iterator[None]:
        """Make batch norm's first updates a plain mean of the batches seen.

        Its slow average would otherwise leave a short run with the pretraining set's statistics.
        """
        share = 1 / (self.state.step + 1) if self.settings.warm_statistics else 0
        usual = {layer: layer.momentum for layer in batch_norms(self.learner).values()}
        for layer, momentum in usual.items():
            layer.momentum = momentum and max(momentum, share)
        yield
        for layer, momentum in usual.items():
            layer.momentum = momentum

    def read_terms(self) -> None:
        terms = [(name, value.item()) for name, value in self.unread]
        self.unread = []
        broken = [f"'{name}'" for name, value in terms if not math.isfinite(value)]
        if self.team.all_reduce_max(len(broken))[0]:
            what = broken[0] if broken else "another process's loss"
            raise TrainingError(diverged(what, self.state.step, self.settings))
        for name, value in terms:
            total, count = self.state.sums.get(name, (0.0, 0))
            self.state.sums[name] = [total + value, count + 1]

    def check_weights(self) -> None:
        tensors = self.learner.method.network.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()])
        for name, sound in zip(tensors, finite.tolist(), strict=True):
            if not sound:
                raise TrainingError(diverged(f"'{name}'", self.state.step, self.settings))

    def checkpoint(self) -> None:
        self.read_terms()
        self.team.lead(self.write_checkpoint)
        self.saved_at = time.monotonic()

    def write_checkpoint(self) -> None:
        if self.state.position:  # a sound checkpoint is never replaced by a broken one
            self.check_weights()
        self.state.seconds = time.monotonic() - self.started_at
        sections = {
            "learner": self.learner.state_dict(),
            "optimizers": self.optimizers.state_dict(),
            "feed": {"added": self.feed.added, "origin": self.feed.origin},
            "best": self.best,
        }
        self.folder.write_checkpoint(sections, dataclasses.asdict(self.state))

    def restore(self) -> None:
        sections, state = self.folder.read_checkpoint()
        self.learner.load_state_dict(sections["learner"])
        self.optimizers.load_state_dict(sections.get("optimizers", {}))
        self.feed.added, self.feed.origin = sections["feed"]["added"], sections["feed"]["origin"]
        self.best, self.state = sections.get("best", {}), State(**state)
        if self.team.leads:
            log.info(f"Resuming from step {self.state.step}")


def describe_epoch(line: dict[str, Any], epochs: int) -> str:
    terms = [f"{k} {v:.3g}" for k, v in line["train"].items() if not k.endswith("_gradient")]
    if line["validation"]:
        terms.append(f"source validation {line['validation']['accuracy']:.1%}")
    return f"Epoch {line['epoch']}/{epochs}: {', '.join(terms)}"
