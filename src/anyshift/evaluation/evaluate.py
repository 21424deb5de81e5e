"""Scoring a model on labelled targets."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, load_images
from anyshift.evaluation.inference import BATCH_SIZE, Run, open_adapter, open_model, run_stream
from anyshift.evaluation.metrics import TargetScore, score, true_labels
from anyshift.shifts.corruptions import corrupt_set, parse_corruptions
from anyshift.shifts.streams import stream_order

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    adapter: str
    order: str
    batch_size: int
    seed: int
    targets: list[TargetScore]

    @property
    def accuracy(self) -> float:
        """The unweighted mean over targets."""
        return fmean(target.accuracy for target in self.targets)

    @property
    def balanced_accuracy(self) -> float:
        return fmean(target.balanced_accuracy for target in self.targets)

    def to_dict(self) -> dict[str, Any]:
        means = {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy}
        return means | vars(self) | {"targets": [target.to_dict() for target in self.targets]}


def evaluate(
    run: Run,
    *targets: Any,
    adapt: str | None = None,
    adapter_settings: Mapping[str, Any] | None = None,
    order: str | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    corrupt: Sequence[str] = (),
    frost: str | PathLike[str] | None = None,
    device: str = "auto",
    strict: bool = False,
) -> Evaluation:
    """Score a model on each target, any labelled source, with a fresh adapter for each.

    `corrupt`, such as `["fog:3", "snow"]`, scores corrupted copies of each target in its place.
    """
    if not targets:
        raise UserError("Name at least one labelled set to evaluate on.")
    model = open_model(run)
    adapter = open_adapter(model, adapt, adapter_settings, device)
    corruptions = parse_corruptions([corrupt] if isinstance(corrupt, str) else corrupt)
    order = order or "shuffled"
    sets = [
        load_images(target, model.decoding, role="test", strict=strict, classes=model.classes)
        for target in targets
    ]
    labels = [true_labels(images, model.classes) for images in sets]  # refuse before any work

    def variants(images: ImageSet) -> Iterator[ImageSet]:
        if not corruptions:
            yield images
        for name, severity in corruptions:
            yield corrupt_set(images, name, severity, seed, Path(frost) if frost else None)

    scores = []
    for clean, truth in zip(sets, labels, strict=True):
        for images in variants(clean):
            stream = stream_order(order, truth, seed)
            probabilities = run_stream(adapter, images, stream, batch_size)
            scores.append(score(images, model.classes, probabilities.argmax(1)))
        if unknown := scores[-1].unknown_classes:
            names = ", ".join(f"'{name}' ({count})" for name, count in unknown.items())
            log.warning(f"{clean.name}: left out images of classes that the model lacks: {names}")
    return Evaluation(adapter.name, order, batch_size, seed, scores)
