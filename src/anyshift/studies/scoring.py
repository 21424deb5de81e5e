"""Running a trained model's tests, and saving each result as it ends."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.settings import merge
from anyshift.data import ImageSet, concatenate
from anyshift.encoders.devices import pick_device
from anyshift.encoders.embed import Embedder
from anyshift.evaluation.activations import branch_activations
from anyshift.evaluation.metrics import score, true_labels
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor
from anyshift.model.site import NotFinite
from anyshift.studies.images import ImageRef
from anyshift.studies.plan import UNADAPTED, Pass
from anyshift.studies.results import UNSCORED, OutcomesFile, Score, ScoresFile, pack
from anyshift.transforms.streams import joint_order, stream_order

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Test:
    """A test is one pass of a fresh adapter over a target, or over several joined ones."""

    key: str
    adapter: str
    protocol: dict[str, Any]
    feed: Pass
    images: tuple[ImageRef, ...]
    adapter_key: str = ""  # only a study of streams has it, and keeps each image's outcome under it


class SharedFeatures(Embedder):
    """Keeps each batch's features, for the next adapter that changes only the head."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__(model.classifier, pick_device(device), float32=model.active_site.float32)
        self.kept: dict[tuple[str, bytes], Tensor] = {}

    def of_rows(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        if (key := (images.fingerprint, rows.tobytes())) not in self.kept:
            self.kept[key] = super().of_rows(images, rows)
        return self.kept[key]


@dataclass
class Scorer:
    model: Model
    seed: int
    device: str
    load: Callable[[ImageRef], ImageSet]
    # These do not depend on the pass, so they are kept by the key of the images.
    unadapted: dict[str, np.ndarray] = field(default_factory=dict)
    branches: dict[str, list[float] | None] = field(default_factory=dict)

    @cached_property
    def features(self) -> SharedFeatures:
        return SharedFeatures(self.model, self.device)

    def run(self, tests: Sequence[Test], folder: Path, run: str, origin: dict[str, Any]) -> None:
        """Run tests that share an adapter into one file, which is named after what it holds."""
        first, previous = tests[0], None
        settings = merge(first.protocol["settings"])
        predictor = Predictor(self.model, first.adapter, settings, self.device)
        file: ScoresFile | OutcomesFile = ScoresFile(scores={}, provenance=origin)
        if first.adapter_key:
            file = OutcomesFile(key=first.adapter_key, protocol=first.protocol, provenance=origin)
        elif predictor.adapter.head_only:  # streams have too many orders to keep
            predictor.embedder = self.features
        for test in tests:
            sets = [self.load(images) for images in test.images]
            if isinstance(file, ScoresFile):
                file.scores[test.key] = self.score(predictor, test, sets[0])
            else:
                self.add_outcomes(file, predictor, test, sets)
            file.write(path := file.path(folder, run, first.adapter))
            if previous:
                previous.unlink()
            previous = path

    def predict(self, predictor: Predictor, feed: Pass, sets: list[ImageSet]) -> np.ndarray:
        """Return the class given to each image of the joined sets, or −1 if it was not fed."""
        labels = [true_labels(images, self.model.classes) for images in sets]
        seed = self.seed if feed.seed is None else feed.seed
        if len(sets) > 1:
            order = joint_order(feed.order, labels, seed)
        else:
            order = stream_order(feed.order, labels[0], seed)[: feed.length]
        whole = concatenate(sets)
        answers = np.full(len(whole), -1)
        # Skewed streams share images, whose answers stay the same.
        if predictor.adapter.name == UNADAPTED:
            answers = self.unadapted.setdefault(feed.images[0], answers)
        if len(new := order[answers[order] < 0]):
            used, stream = np.unique(new, return_inverse=True)
            outputs = predictor.predict(
                whole.subset(used), stream, feed.batch_size, survey=feed.survey
            )
            answers[used] = outputs.labels.numpy()
        return np.where(np.isin(np.arange(len(whole)), order), answers, -1)

    def score(self, predictor: Predictor, test: Test, images: ImageSet) -> Score:
        try:
            answers = self.predict(predictor, test.feed, [images])
        except UserError as error:
            raise UserError(f"{test.adapter} on {images.name}: {error}") from None
        found = score(images.subset(answers >= 0), self.model.classes, answers[answers >= 0])
        if found.unknown_classes:
            names = ", ".join(f"'{name}' ({n})" for name, n in found.unknown_classes.items())
            log.warning(f"{images.name}: classes that the model lacks count as errors: {names}")
        if (key := test.images[0].key) not in self.branches:
            self.branches[key] = branch_activations(self.model, images, self.device)
        return Score(protocol=test.protocol, branches=self.branches[key], **found.to_dict())

    def add_outcomes(
        self, file: OutcomesFile, predictor: Predictor, test: Test, sets: list[ImageSet]
    ) -> None:
        name, targets = test.feed.name, ", ".join(images.name for images in sets)
        description = f"{test.adapter} on {targets} ({name.partition(' ')[2]})"
        file.images.update({images.key: images.protocol for images in test.images})
        try:
            answers = self.predict(predictor, test.feed, sets)
            truth = np.concatenate([true_labels(images, self.model.classes) for images in sets])
            right = np.where((answers >= 0) & (truth >= 0), answers == truth, UNSCORED)
            outcomes = np.split(right, np.cumsum([len(images) for images in sets])[:-1])
            if any((one == UNSCORED).all() for one in outcomes):
                raise UserError("no image of the stream is of one of the model's classes.")
        except (UserError, NotFinite) as error:
            if isinstance(error.__cause__, MemoryError | RuntimeError):
                raise  # memory ran out, which may not happen next time
            file.refusals[name] = str(error)  # it would be refused again, so that is its result
            log.warning(f"{description}: {error}")
        else:
            file.outcomes[name] = pack(outcomes)
            accuracy = fmean(one[one != UNSCORED].mean() for one in outcomes)
            log.info(f"{description}: {accuracy:.1%}. {predictor.adapter.decision()}".strip())
