"""Teaching a student: any fine-tuning, and then a head for each site, fitted in closed form."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet, concatenate, match_classes
from anyshift.data.names import format_list
from anyshift.data.sampling import content_order
from anyshift.data.splitting import fold_numbers
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.staged import StagedClassifier
from anyshift.encoders.backbones.recalibrate import recalibrate_norms
from anyshift.encoders.embed import Embedder, even_batches
from anyshift.evaluation.metrics import summarise
from anyshift.heads.fitting import FOLDS, balanced_weights
from anyshift.heads.head import Head
from anyshift.heads.imitation import imitate, matching_offsets
from anyshift.methods.base import Task
from anyshift.methods.learner import Learner
from anyshift.model.history import History, Score
from anyshift.model.model import Model, load
from anyshift.model.rows import UNLABELLED, Learnt, Rows
from anyshift.model.site import SOURCE, Site
from anyshift.training.distillation.students import FROZEN, fine_tuned_student, pretrained_student
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import TrainSettings
from anyshift.training.source import TrainingData
from anyshift.training.symmetry import symmetries
from anyshift.training.train import Options, class_counts, fit, run_record

log = logging.getLogger(__name__)

SOURCE_WEIGHT = 50  # beside field images, the source's together count as this many, at most
BALANCE = 0.5  # a field image's weight is its class's count to the power of -BALANCE
COPIES = (
    "camera",
    "randconv",
)  # each makes one more copy of the source, for a head without a field
STATISTICS_IMAGES = 128
REMEMBERED_IMAGES = 500
FINE_TUNING_FOLDER = ".fine-tuning"


@dataclass(frozen=True)
class Lesson:
    """What one site of the student is to answer."""

    classes: tuple[str, ...]
    # The teacher's probabilities for the field images. Without them, the site learns the source.
    probabilities: Tensor | None = None
    labels: Tensor | None = None  # that people gave to those images, or `UNLABELLED`
    at_source: Tensor | None = None  # the teacher's probabilities for the source images

    @property
    def targets(self) -> Tensor:
        """The field's probabilities, with the true label wherever the teacher contradicts it.

        That label gets the teacher's usual confidence. Certainty would outweigh all other images.
        """
        assert self.probabilities is not None and self.labels is not None
        confidence, answers = self.probabilities.max(1)
        usual, others = confidence.mean(), max(len(self.classes) - 1, 1)
        true = F.one_hot(self.labels.clamp_min(0), len(self.classes)).bool()
        wrong = (self.labels != UNLABELLED) & (self.labels != answers)
        corrected = torch.where(true, usual, (1 - usual) / others)
        return torch.where(wrong[:, None], corrected, self.probabilities)


def teach(
    source: ImageSet,
    field: ImageSet,
    lessons: Mapping[str, Lesson],
    site: str,
    settings: TrainSettings,
    folder: Path,
    options: Options,
) -> Model:
    """Return a student with a site for each lesson.

    Parameters
    ----------
    source
        Labelled images at the student's size. There may be none.
    field
        Field images at that size. There may be none.
    lessons
        What each site is to answer, by its name.
    site
        The site that answers, and for which any fine-tuning is done.
    settings
        The student's, from `choose_student`.
    folder
        Where fine-tuning keeps its checkpoint, so that the same call resumes it.
    options
        The device, and how that checkpoint is kept.
    """
    lesson = lessons[site]
    taught = field.replace(classes=lesson.classes, labels=np.zeros(len(field)), columns={})
    if lesson.probabilities is not None:
        taught = taught.replace(labels=lesson.targets.argmax(1).numpy())
    folds = [_folds(source), _folds(taught.replace(columns=field.columns))]
    if settings.method == FROZEN:
        network = pretrained_student(settings)
        unseen = [torch.ones(len(x), dtype=torch.bool) for x in folds]
        _store_statistics(network, field if len(field) else source)
    else:
        unseen = [x == 0 for x in folds]
        parts = [x.subset(~out.numpy()) for x, out in zip((source, taught), unseen, strict=True)]
        network = _fine_tuned([x for x in parts if len(x)], settings, folder, options)

    features = [Embedder(network, options.device)(images) for images in (source, field)]
    if isinstance(network, StagedClassifier):
        network.gains = _gains(torch.cat(features), network.widths)
        features = [z * network.gains for z in features]
    at_source, at_field = map(_Embedded, (source, field), features, folds, unseen)
    first = lessons.get(SOURCE, lesson).classes
    labels = _labels(source, first)
    remembered = Rows.of(source, at_source.features, labels)[at_source.unseen & (labels >= 0)]
    sites = {
        name: _field_site(name, x, at_source, at_field, remembered)
        if x.probabilities is not None
        else _source_site(name, x.classes, at_source, remembered, network, settings, options.device)
        for name, x in lessons.items()
    }
    network.head = sites.get(SOURCE, sites[site]).head.layer()
    data = {"name": (field if len(field) else source).name}
    record: dict[str, Any] = run_record(
        settings, data | {"training_images": len(source) + len(field)}
    )
    record["settings"]["epochs"] = record["epoch"] = settings.epochs or 1
    record |= {"class_counts": class_counts(source)} if len(source) else {}
    learnt = Learnt.of(source) | Learnt.of(field)
    return Model(network, field.decoding, sites, site, record=record, trained_on=learnt)


@dataclass(frozen=True)
class _Embedded:
    images: ImageSet
    features: Tensor
    folds: Tensor
    unseen: Tensor  # whether fine-tuning left the image out, so that its features are unbiased


def _field_site(
    name: str, lesson: Lesson, source: _Embedded, field: _Embedded, remembered: Rows
) -> Site:
    """Fit a head to the teacher's answers, which gives each class as often as the teacher does."""
    assert lesson.probabilities is not None and lesson.at_source is not None
    answers, others = (targets := lesson.targets).argmax(1), lesson.at_source.argmax(1)
    _warn_of_missing_classes(name, lesson.classes, torch.cat([answers, others]))
    count, weights = len(targets), answers.bincount()[answers] ** -BALANCE
    source_weights = torch.ones(len(others)) * SOURCE_WEIGHT / max(len(others), SOURCE_WEIGHT)
    head, held_out = imitate(
        torch.cat([field.features, source.features]),
        torch.cat([targets, lesson.at_source]),
        torch.cat([weights / weights.mean(), source_weights]),
        torch.cat([field.folds, source.folds]),
        F.pad(field.unseen, (0, len(others))),
    )
    held_out = held_out[:count]
    offsets = matching_offsets(held_out[field.unseen], lesson.probabilities[field.unseen].argmax(1))
    rows = Rows.of(field.images, field.features, lesson.labels)
    rows = (
        replace(rows, answers=(held_out + offsets).argmax(1)).labelled
        or rows[content_order(field.images)[:REMEMBERED_IMAGES]]
    )
    return Site(lesson.classes, Head(head.weight, head.bias + offsets), remembered, rows)


def _source_site(
    name: str,
    classes: tuple[str, ...],
    source: _Embedded,
    remembered: Rows,
    network: Classifier,
    settings: TrainSettings,
    device: torch.device,
) -> Site:
    """Fit a head to the source and to changed copies of it, for a place that it has not seen."""
    labels = _labels(source.images, classes)
    if not (known := labels >= 0).any():
        raise UserError(f"There are no images from which the site '{name}' could learn.")
    _warn_of_missing_classes(name, classes, labels[known])
    views, scales = [source.features[known]], torch.ones(source.features.shape[1])
    if isinstance(network, StagedClassifier):
        images = source.images.subset(known.numpy())
        views += [_changed_copy(network, images, part, settings, device) for part in COPIES]
        # The lower stages, and features that vary little at the source, do not transfer.
        scales = 1 / network.gains
        scales[: -network.widths[-1]] = 0
    labels, count, used = labels[known], int(known.sum()), scales > 0
    unseen = source.unseen[known]
    head, held_out = imitate(
        (torch.cat(views) * scales)[:, used],
        F.one_hot(labels, len(classes)).float().repeat(len(views), 1),
        balanced_weights(labels).repeat(len(views)),
        source.folds[known].repeat(len(views)),
        F.pad(unseen, (0, count * (len(views) - 1))),
    )
    weight = torch.zeros(len(classes), len(scales))
    weight[:, used] = head.weight * scales[used]
    logits = held_out[:count][unseen]
    figures = summarise(logits, labels[unseen].numpy())
    basis: Any = "cross-validation" if unseen.all() else "held-out"
    return Site(
        classes,
        Head(weight, head.bias),
        remembered,
        Rows.empty(len(scales)),
        source_logits=logits if len(logits) == len(remembered) else None,
        history=History(validation=Score(basis=basis, images=len(logits), **figures)),
    )


def _fine_tuned(
    parts: Sequence[ImageSet], settings: TrainSettings, folder: Path, options: Options
) -> Classifier:
    if not parts:
        raise UserError(
            "Fine-tuning needs images of more than one clip, patient or lot. Give more, or leave "
            "out --method and the settings that say how to train."
        )
    images = concatenate(parts).replace(name="lessons", columns={})
    if "flip" not in settings.augment.model_fields_set:
        flip = {"flip": symmetries(images, settings.seed)[0]}
        settings = settings.model_copy(update={"augment": settings.augment.model_copy(update=flip)})
    settings = settings.model_copy(update={"limit": None})  # which has chosen the source images
    run = RunFolder(folder / FINE_TUNING_FOLDER)
    fit(TrainingData(images, images.decoding), run, settings, options)
    trained = load(run.path)
    RunFolder(folder).write_metrics(run.read_metrics())
    shutil.rmtree(run.path)
    return fine_tuned_student(trained.network)


def _store_statistics(network: Classifier, images: ImageSet) -> None:
    """Give batch norm these images' statistics, from which an adapter measures a later shift."""
    if network.backbone.norm == "batch":
        rows = content_order(images)[:STATISTICS_IMAGES]
        batches = (network.prepare(images.pixels(rows[x])) for x in even_batches(len(rows), 8))
        recalibrate_norms(network.backbone, batches)


def _gains(features: Tensor, widths: Sequence[int]) -> Tensor:
    """Return factors that give a stage's channels about one spread, and all stages the same."""
    gains = []
    for spread in features.std(0, correction=0).split(list(widths)):
        gain = 1 / (spread + 0.1 * spread.mean() + 1e-6)  # a constant channel is not blown up
        gains.append(gain / (gain * spread).norm().clamp_min(1))
    gains[-1] *= 2**0.5  # the pooled features count as two stages
    return torch.cat(gains)


def _changed_copy(
    network: Classifier, images: ImageSet, part: str, settings: TrainSettings, device: torch.device
) -> Tensor:
    """Return the features of the images after the augmentation of the method `part`."""
    backbone, labels = network.backbone, torch.tensor(images.labels)
    embedder = Embedder(network, device)
    placed = embedder.classifier.backbone
    task = Task(1, labels, lambda: backbone, None, settings.keep_colour, settings.keep_orientation)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(settings.seed, part))
        change = Learner(part, backbone, task, {"randconv": {"p": 1}}).parts[part].augment

        def transform(batch: Tensor) -> Tensor:
            changed = [change(x, placed) for x in placed.normalize(batch).split(1)]
            return placed.denormalize(torch.cat(changed)).clamp(0, 1)

        return embedder(images, transform=transform)


def _folds(images: ImageSet) -> Tensor:
    return torch.from_numpy(fold_numbers(images, FOLDS) if len(images) else np.zeros(0, np.int64))


def _labels(images: ImageSet, classes: Sequence[str]) -> Tensor:
    """Return each image's label among `classes`, or -1."""
    return torch.from_numpy(np.append(match_classes(images.classes, classes), -1)[images.labels])


def _warn_of_missing_classes(site: str, classes: Sequence[str], labels: Tensor) -> None:
    if missing := [name for label, name in enumerate(classes) if label not in labels]:
        log.warning(
            f"The student's site '{site}' sees no image of these classes, and will not find them: "
            f"{format_list(missing)}. If they occur there, add images of them."
        )
