"""Teaching a small, fast student from a robust model."""

import logging
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from anyshift.auto.symmetry import symmetries
from anyshift.core.errors import UserError
from anyshift.core.logs import each_message_once
from anyshift.core.settings import merge
from anyshift.data import Decoding, ImageSet, concatenate, require_readable
from anyshift.data.loading import load_parts
from anyshift.data.names import format_list
from anyshift.data.sampling import balanced_sample, content_order
from anyshift.data.sources import read_sources
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, describe
from anyshift.encoders.devices import pick_device
from anyshift.model.model import Model, Run, load, open_model
from anyshift.model.predictor import Predictor, open_predictor
from anyshift.model.shares import Shares
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import DECODING, parse_settings
from anyshift.training.source import TrainingData, source_of
from anyshift.training.train import Options, fit

log = logging.getLogger(__name__)

STUDENT = {
    "method": "erm",
    "epochs": 10,
    "batch_size": 32,
    "schedule": "cosine",
    "select": "last",
    "validation": 0.05,
}
STUDENT_SIZE = 112
SOURCE_SHARE, SOURCE_A_CLASS = 0.25, 30  # source images: of the field's number, or at least these


def distill(
    run: Run,
    *images: Any,
    out: str | PathLike[str],
    backbone: str = DEFAULT_BACKBONE,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
    **keywords: Any,
) -> Model:
    """Train a small student on images as a model labels them, and on that model's source.

    Parameters
    ----------
    run
        The teacher: a model, or its folder.
    *images
        Sources of field images. Their labels are unused.
    site, adapt, shares
        As for `predict`, for the teacher. An adapter meets each source on its own.
    out, backbone, settings, device, strict, overwrite, **keywords
        As for `train`, for the student.

    Returns
    -------
    Model
        The student.

    Examples
    --------
    >>> student = anyshift.distill("model", "field", out="student", epochs=20)
    """
    if not images:
        raise UserError("Name at least one source of images.")
    RunFolder(out).refuse_input(run)
    teacher = open_model(run, site)
    predictor = open_predictor(teacher, adapt, shares, None, device)
    known = teacher.info.get("settings", {})
    kept = {k: known[k] for k in ("keep_colour", "keep_orientation", *DECODING) if k in known}
    size = min(STUDENT_SIZE, teacher.decoding.size)
    values = merge(STUDENT, kept, {"backbone": backbone, "size": size}, settings or {}, keywords)
    asked = parse_settings(values)
    decoding = asked.decoding(describe(backbone, asked.size).size)

    with each_message_once():
        field = _taught(predictor, list(images), decoding, strict)
        source = _source(teacher, decoding, len(field), asked.seed)
    lessons = field
    if source is not None:  # an image of the source that is given again keeps its true label
        again = np.isin(field.records["digest"], source.records["digest"])
        lessons = concatenate([source, field.subset(~again)])
    lessons = lessons.replace(name="lessons", columns={})
    if unseen := sorted(set(teacher.classes) - {lessons.classes[i] for i in set(lessons.labels)}):
        log.warning(f"The student will see no image of these classes: {format_list(unseen)}.")
    values = merge({"augment.flip": symmetries(lessons, asked.seed)[0]}, values)

    if teacher.rule:
        log.warning("The student has no guarantee. Run `anyshift calibrate` on it.")
    record = {
        "teacher": teacher.classifier.backbone.spec.name,
        "model_labelled_images": len(lessons) - len(source or ()),
        "source_images": len(source or ()),
    }
    options, info = Options(pick_device(device), overwrite), {"distilled": record}
    fit(TrainingData(lessons, decoding), RunFolder(out), parse_settings(values), options, info=info)
    log.info("The student's validation score is mostly agreement with its teacher, not accuracy.")
    return load(out)


def _taught(predictor: Predictor, sources: list[Any], decoding: Decoding, strict: bool) -> ImageSet:
    """Return the images at the student's size, with the teacher's labels."""
    teacher = predictor.model
    listed = list(read_sources(sources[0] if len(sources) == 1 else sources, teacher.classes))
    large, small = (
        load_parts(listed, d, "all", teacher.classes, strict) for d in (teacher.decoding, decoding)
    )
    parts = []
    for seen, taught in zip(large, small, strict=True):
        labels = predictor.predict(seen).labels.numpy()
        if decision := predictor.adapter.decision():
            log.info(f"{seen.name}: {decision}")
        parts.append(taught.replace(classes=teacher.classes, labels=labels, columns={}))
    field = concatenate(parts)
    if field.skipped:
        log.warning(
            f"Left out unreadable images: {format_list(skip.path for skip in field.skipped)}."
        )
    require_readable(field)
    return field.subset(content_order(field))


def _source(teacher: Model, decoding: Decoding, field: int, seed: int) -> ImageSet | None:
    """Return enough of the teacher's source to hold the classes, but not to swamp the field."""
    source = source_of(teacher, decoding.size)
    images = source.images(decoding.size) if source else None
    if images is None or images.classes != teacher.classes:
        log.warning("The teacher's source has moved or changed. To use it, give it as images too.")
        return None
    count = max(int(SOURCE_SHARE * field), SOURCE_A_CLASS * len(images.classes))
    return balanced_sample(images, count, seed).replace(columns={})
