"""Scoring a model on labelled targets."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from anyshift.adapters import Adapter
from anyshift.core.errors import UserError
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet, concatenate, load_images, related_units
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.evaluation.metrics import TargetScore, score, true_labels
from anyshift.model.model import Model, Run, open_model, warn_of_other_shapes
from anyshift.model.predictor import NO_ADAPTER, Predictor, open_predictor
from anyshift.model.shares import Shares
from anyshift.model.site import SOURCE, Answers
from anyshift.model.tiled import with_model_classes
from anyshift.transforms.corruptions import corrupt_set, parse_corruptions
from anyshift.transforms.streams import JOINT_ORDERS, check_order, joint_order, stream_order

log = logging.getLogger(__name__)

_ACCURACIES = ("accuracy", "known_class_accuracy", "balanced_accuracy")

Fed = tuple[ImageSet, np.ndarray]  # a target and its stream
Answered = tuple[ImageSet, Answers]  # the images that were fed, and their answers
Answer = Callable[[ImageSet, np.ndarray], Answers]


@dataclass(frozen=True)
class Evaluation(Tabular):
    """A model's scores on its `targets`, and how they were fed. The table has a row a target."""

    adapter: str
    order: str
    batch_size: int
    seed: int
    targets: list[TargetScore]
    surveyed: bool = False  # the adapter saw each whole target before it answered
    site: str = SOURCE
    # Unless an adapter was named: the same under that of the method's paper, such as L2GP's TTBN.
    with_published_adapter: "Evaluation | None" = None

    @property
    def accuracy(self) -> float:
        """The unweighted mean over targets. Images of a class that the model lacks are errors."""
        return fmean(target.accuracy for target in self.targets)

    @property
    def known_class_accuracy(self) -> float:
        """The unweighted mean over targets, on the images whose class the model has."""
        return fmean(target.known_class_accuracy for target in self.targets)

    @property
    def balanced_accuracy(self) -> float:
        return fmean(target.balanced_accuracy for target in self.targets)

    def to_dict(self) -> dict[str, Any]:
        means = {name: getattr(self, name) for name in _ACCURACIES}
        published = self.with_published_adapter
        nested = {"targets": [target.to_dict() for target in self.targets]}
        return (
            means
            | vars(self)
            | nested
            | {"with_published_adapter": published and published.to_dict()}
        )

    def _rows(self) -> Iterator[dict[str, Any]]:
        figures = ("images", *_ACCURACIES, "worst_group_accuracy", "abstained")
        for target in self.targets:
            row = {"target": target.name} | {name: getattr(target, name) for name in figures}
            yield row | {f"recall_{name}": recall for name, recall in target.recall.items()}


def evaluate(
    run: Run,
    *targets: Any,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    adapter_settings: Mapping[str, Any] | None = None,
    order: str | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    map: ClassMap = None,
    corrupt: Sequence[str] = (),
    frost: str | PathLike[str] | None = None,
    device: str = "auto",
    strict: bool = False,
) -> Evaluation:
    """Score the answers of `predict` on labelled images.

    Those that the model learnt from are left out, unless a target is its training data.

    Parameters
    ----------
    run
        A model, or its folder.
    site
        The site that answers. By default, it is the one that was written last.
    adapt
        A test-time adapter, as for `anyshift.predict`.
    shares
        Each class's share of the images, as for `anyshift.predict`.
    adapter_settings
        The adapter's settings.
    batch_size
        How many images the adapter sees at once.
    seed
        The seed of the images' order and of the corruptions.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    *targets
        Labelled sources. Each is scored on its own, with a fresh adapter.
    order
        Without one, the adapter may survey a whole target first. With one, it sees only the past
        of a stream: `shuffled`, `sorted`, `dirichlet`, or `skewed`, which scores a subsample.
        `mixed` and `continual` make one stream of all targets.
    map
        The model's class for each label that is named otherwise: a mapping such as
        `{"kitten": "cat"}`, texts such as `"kitten=cat"`, or a file of such pairs.
    corrupt
        Corruptions such as `["fog:3", "snow"]`, whose copies are scored in each target's place.
    frost
        A folder of photographs for the corruption `frost`.

    Returns
    -------
    Evaluation
        The scores of each target, and their means.

    Examples
    --------
    >>> result = anyshift.evaluate("l2gp-model", "paintings", "sketches", adapt="ttbn")
    >>> result.accuracy, result.targets[0].recall["scratch"]
    (0.56, 0.41)
    """
    if not targets:
        raise UserError("Name at least one labelled set to evaluate on.")
    survey, order = not order, order or "shuffled"
    check_order(order)
    model = open_model(run, site)
    predictor = open_predictor(model, adapt, shares, adapter_settings, device)
    corruptions = parse_corruptions([corrupt] if isinstance(corrupt, str) else corrupt)
    if corruptions and model.decoding.tile:
        raise UserError(
            "Corruptions are made for small square images, and this model reads the originals as "
            "tiles. Leave out --corrupt."
        )
    names = read_class_map(map)
    given = [_unseen(read_target(model, target, names, strict), model) for target in targets]
    sets = [images for images, _ in given]
    counts = [counts for _, counts in given for _ in range(len(corruptions) or 1)]
    # Every refusal comes before any image is corrupted or fed.
    streams = [_stream(images, model.classes, order, seed) for images in sets]

    def variants() -> Iterator[Fed]:
        for images, stream in zip(sets, streams, strict=True):
            if not corruptions:
                yield images, stream
            for name, level in corruptions:
                yield corrupt_set(images, name, level, seed, Path(frost) if frost else None), stream

    def evaluation(predictor: Predictor) -> Evaluation:
        def answer(images: ImageSet, stream: np.ndarray) -> Answers:
            return predictor.predict(images, stream, batch_size, survey=survey)

        if order in JOINT_ORDERS:
            answered = _together(answer, [images for images, _ in variants()], order, seed)
        else:
            answered = _one_by_one(answer, variants())
        adapter, scores = predictor.adapter, []
        # Each stream is fed only when its answers are asked for.
        for (images, answers), learnt in zip(answered, counts, strict=True):
            labels, withheld = answers.labels.numpy(), answers.withheld.numpy()
            found = score(images, model.classes, labels, withheld, related_units(images))
            scores.append(replace(found, decision=adapter.decision(), **learnt))
        surveyed = survey and type(adapter).survey is not Adapter.survey
        return Evaluation(adapter.name, order, batch_size, seed, scores, surveyed, model.site)

    result = evaluation(predictor)
    for clean, first in zip(sets, result.targets[:: len(corruptions) or 1], strict=True):
        if unknown := first.unknown_classes:
            listed = ", ".join(f"'{name}' ({count})" for name, count in unknown.items())
            log.warning(
                f"{clean.name}: images of classes that the model lacks count as errors in the "
                f"accuracy, and are left out of the balanced accuracy: {listed}"
            )
    if adapt is None and model.adapter != NO_ADAPTER and model.site == SOURCE and not model.rule:
        published = evaluation(Predictor(model, model.adapter, None, device))
        return replace(result, with_published_adapter=published)
    return result


def read_target(
    model: Model, target: Any, names: Mapping[str, str], strict: bool = False
) -> ImageSet:
    """Read labelled images to score `model` on, with their classes renamed by `names`."""
    hint = [*model.classes, *names]
    images = load_images(target, model.decoding, role="test", strict=strict, classes=hint)
    warn_of_other_shapes(model, images)
    return with_model_classes(images, model, names)


def _unseen(images: ImageSet, model: Model) -> tuple[ImageSet, dict[str, Any]]:
    """Return the images that can test the model, and a `TargetScore`'s count of the learnt ones.

    The model's own training data stays whole, since it is given to see how well it was fitted.
    """
    if not (learnt := model.learnt.relates_to(images)).any():
        return images, {}
    count, testable = int(learnt.sum()), ~learnt & (true_labels(images, model.classes) >= 0)
    about = f"{count} of these {len(images)} images, or from others of their clip, patient or lot"
    if testable.any() and images.fingerprint != model.record.get("data", {}).get("fingerprint"):
        log.warning(f"{images.name}: the model learnt from {about}. Only the rest are scored.")
        return images.subset(~learnt).replace(skipped=images.skipped), {"left_out": count}
    log.warning(
        f"{images.name}: the model learnt from {about}, so this is its score on training data. "
        "To test it, give other images."
    )
    return images, {"learnt": count}


def _stream(images: ImageSet, classes: Sequence[str], order: str, seed: int) -> np.ndarray:
    labels = true_labels(images, classes)
    try:
        return stream_order(order, labels, seed)
    except UserError as error:
        raise UserError(f"{images.name}: {error}") from None


def _one_by_one(answer: Answer, targets: Iterable[Fed]) -> Iterator[Answered]:
    for images, stream in targets:
        if len(stream) < len(images):
            fed, stream = np.unique(stream, return_inverse=True)
            images = images.subset(fed).replace(skipped=images.skipped)
        yield images, answer(images, stream)


def _together(answer: Answer, targets: list[ImageSet], order: str, seed: int) -> Iterator[Answered]:
    stream = joint_order(order, [images.labels for images in targets], seed)
    whole = concatenate(targets).replace(name=order)
    answers, ends = answer(whole, stream), np.cumsum([0, *map(len, targets)])
    return zip(targets, (answers.rows(slice(*span)) for span in pairwise(ends)), strict=True)
