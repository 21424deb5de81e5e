"""Reading a report's targets, and answering each of them once."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anyshift.data import ImageSet, load_images, match_classes, require_readable
from anyshift.data.class_map import MAP_ADVICE
from anyshift.data.names import format_list
from anyshift.field.samples import drawn_at_random
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt
from anyshift.model.shares import Shares
from anyshift.model.site import Answers
from anyshift.model.tiled import with_model_classes
from anyshift.report.weight_shift import HELD_OUT

log = logging.getLogger(__name__)


class Scoring(NamedTuple):
    """How targets are fed to the model; as for `evaluate`."""

    adapt: str | None
    adapter_settings: Mapping[str, Any] | None
    batch_size: int
    seed: int
    device: str
    names: Mapping[str, str] = {}  # the model's class for each label that is named otherwise
    shares: Shares = None


class Target(NamedTuple):
    given: Any  # as the user named it
    images: ImageSet
    notice: str = ""  # why its labels are not used


@dataclass(frozen=True)
class Answered:
    """Some images with the model's answers."""

    images: ImageSet
    classes: Sequence[str]  # the model's
    outputs: Answers
    learnt: np.ndarray  # whether the model learnt from each image, or from one of its group
    drawn: np.ndarray  # whether it stands for the field, and was not chosen or collected

    def subset(self, rows: np.ndarray, name: str) -> "Answered":
        images = self.images.subset(rows).replace(name=name)
        outputs, learnt, drawn = self.outputs.rows(rows), self.learnt[rows], self.drawn[rows]
        return replace(self, images=images, outputs=outputs, learnt=learnt, drawn=drawn)

    @property
    def fair(self) -> np.ndarray:
        """Which images may judge the model."""
        return self.drawn & ~self.learnt

    @property
    def labelled(self) -> np.ndarray:
        return self.images.labels >= 0

    @cached_property
    def truth(self) -> np.ndarray:
        """Each label as an index into `classes`, or −1 if it is none of them."""
        return np.append(match_classes(self.images.classes, self.classes), -1)[self.images.labels]

    @cached_property
    def answers(self) -> np.ndarray:
        return self.outputs.labels.numpy()

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.outputs.probabilities.numpy()[np.arange(len(self.answers)), self.answers]

    @property
    def mistakes(self) -> np.ndarray:
        """The rows that were answered wrongly, the most confident first."""
        return self.surest_first(self.labelled & (self.answers != self.truth))

    def surest_first(self, among: np.ndarray) -> np.ndarray:
        order = np.argsort(-self.confidence, kind="stable")
        return order[among[order]]

    def label_of(self, row: int) -> str:
        """Return an image's label in the model's spelling, or nothing if it has none."""
        if self.truth[row] >= 0:
            return self.classes[self.truth[row]]
        return self.images.classes[label] if (label := self.images.labels[row]) >= 0 else ""


def read_targets(model: Model, sources: Iterable[Any], names: Mapping[str, str]) -> list[Target]:
    """Read each source with its unlabelled images too, under a name that no other set has."""
    targets, seen, hint = [], Counter([HELD_OUT]), [*model.classes, *names]
    for source in sources:
        require_readable(images := load_images(source, model.decoding, role="field", classes=hint))
        images, notice = with_model_classes(images, model, names), ""
        if images.classes and (match_classes(images.classes, model.classes) < 0).all():
            notice = (
                f"None of its classes ({format_list(images.classes, 8)}) is one of the model's, "
                f"so it is read as unlabelled. {MAP_ADVICE}"
            )
            log.warning(f"{images.name}: {notice}")
            images = images.replace(labels=np.full(len(images), -1), classes=())
        seen[images.name] += 1
        if (count := seen[images.name]) > 1:
            images = images.replace(name=f"{images.name} ({count})")
        targets.append(Target(source, images, notice))
    return targets


def answer(predictor: Predictor, images: ImageSet, scoring: Scoring, learnt: Learnt) -> Answered:
    """Answer a set as one shuffled stream. `learnt` holds the images that taught the model."""
    outputs = predictor.predict(images, None, scoring.batch_size, seed=scoring.seed, features=True)
    classes = predictor.model.classes
    return Answered(images, classes, outputs, learnt.relates_to(images), drawn_at_random(images))
