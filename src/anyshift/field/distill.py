"""Making a small, fast student of a model, with the same sites."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.logs import each_message_once
from anyshift.core.progress import duration
from anyshift.core.settings import merge
from anyshift.data import Decoding, ImageSet, concatenate, require_readable
from anyshift.data.loading import load_parts
from anyshift.data.manifest import from_record
from anyshift.data.names import format_list
from anyshift.data.sampling import balanced_rows, content_order, random_order
from anyshift.data.sources import read_sources
from anyshift.data.stores import digest
from anyshift.encoders.devices import pick_device
from anyshift.evaluation.metrics import class_report
from anyshift.field.calibrate import calibrated_model
from anyshift.field.samples import groups_of, read_sheet, sampling_marks
from anyshift.field.sheet import CHOSEN
from anyshift.model.model import Model, Run, load, open_model, with_site
from anyshift.model.predictor import Predictor, open_predictor
from anyshift.model.rows import UNLABELLED, Learnt, image_ids
from anyshift.model.shares import Shares
from anyshift.model.site import SOURCE, Site
from anyshift.training.diagnosis import too_coarse
from anyshift.training.distillation.students import (
    ABOUT_THE_IMAGES,
    check_speed,
    choose_student,
    student_settings,
)
from anyshift.training.distillation.teaching import Lesson, teach
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import TrainSettings
from anyshift.training.source import TrainingData, source_of
from anyshift.training.train import Options

log = logging.getLogger(__name__)

LabelSource = str | PathLike[str]

SOURCE_IMAGES = 400  # unless `limit` is set
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 500  # of the field, which the student does not learn
SMALL_DEFECTS = (
    "A fast model sees each image whole and shrunk, so it would miss the small defects that a "
    "patch head finds in tiles. To gain speed, train with --region on the part that matters, or "
    "run the model on a GPU."
)


def distill(
    run: Run,
    *images: Any,
    out: str | PathLike[str],
    min_speed: float | None = None,
    sample: LabelSource | Sequence[LabelSource] = (),
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
    **keywords: Any,
) -> Model:
    """Teach a small, fast student to answer field images as a model does.

    The student also learns from that model's source, and from the labels that `update` was given.
    It has the same sites and classes, and gives each class about as often. A guarantee is proven
    again on the same sample, which the student does not learn.

    Parameters
    ----------
    run
        The teacher: a model, or its folder.
    *images
        Sources of field images. Their labels are unused, and a fifth of them is held out.
    out
        The folder for the student.
    min_speed
        The least images a second on this device, by which the student and its size are chosen.
    sample
        A random sample that the student must not learn, or a list as for `calibrate`'s `labels`.
        By default, it is the one on which the teacher was calibrated.
    site
        The site that the images are from, and that answers in the student.
    adapt
        An adapter for the teacher, which meets each source on its own.
    shares
        As for `predict`, with `adapt`.
    settings
        As for `train`, for the student. With a `method`, or a setting such as `epochs`, its
        backbone is fine-tuned first.
    device
        As for `predict`.
    strict
        As for `predict`.
    overwrite
        Whether another run in `out` may be replaced.
    **keywords
        Further settings, such as `backbone` and `size`.

    Returns
    -------
    Model
        The student. `info["distilled"]` has its agreement with the teacher on the held-out images.

    Examples
    --------
    >>> student = anyshift.distill("model", "field", out="student")
    """
    if not images:
        raise UserError("Name at least one source of images.")
    check_speed(min_speed)
    RunFolder(out).refuse_input(run)
    teacher, options = open_model(run, site), Options(pick_device(device), overwrite)
    predictor = open_predictor(teacher, adapt, shares, None, device)
    known = teacher.record.get("settings", {}) | teacher.decoding.model_dump()
    values = merge({k: known[k] for k in ABOUT_THE_IMAGES if k in known}, settings or {}, keywords)
    samples = _samples(teacher, [sample] if isinstance(sample, str | PathLike) else list(sample))
    asked = student_settings(values).to_dict() | {"min_speed": min_speed, "adapt": adapt}
    asked |= {"teacher": teacher.fingerprint, "shares": shares and str(shares)}
    asked["sample"] = digest(ascii(samples.get(teacher.site)).encode()).hex()  # it names folders

    listed = list(read_sources(images[0] if len(images) == 1 else list(images), teacher.classes))
    parts = load_parts(listed, teacher.decoding, "all", teacher.classes, strict)
    require_readable(field := concatenate(parts))
    if field.skipped:
        log.warning(f"Left out unreadable images: {format_list(x.path for x in field.skipped)}.")
    record = {"settings": asked, "data": {"fingerprint": field.content_key}}
    with RunFolder(out).claim(overwrite, record) as (folder, status), each_message_once():
        if status != "finished":
            started = time.monotonic()
            chosen = choose_student(values, teacher.decoding.size, min_speed, options.device)
            small = concatenate(
                load_parts(listed, _decoding(teacher, chosen), "all", teacher.classes, strict)
            )
            if (source := source_of(teacher, teacher.decoding.size)) is None:
                log.warning("The teacher's source cannot be found. To use it, give it as images.")
            student = student_of(
                predictor, parts, small, source, chosen, folder.path, options, samples
            )
            seconds = {"seconds": round(time.monotonic() - started, 1)}
            replace(student, record={**student.record, **seconds}).save(folder.path)
            log.info(f"Saved the student in {out} after {duration(seconds['seconds'])}")
    return load(out)


def student_of(
    predictor: Predictor,
    parts: Sequence[ImageSet],
    field: ImageSet,
    source: TrainingData | None,
    settings: TrainSettings,
    folder: Path,
    options: Options,
    samples: Mapping[str, Sequence[LabelSource]] | None = None,
) -> Model:
    """Return a student of the predictor's model.

    Parameters
    ----------
    predictor
        The teacher, with any adapter.
    parts
        The field's sources, at the teacher's size.
    field
        The same images as one set, at the student's size.
    source
        The teacher's source, if it can be had.
    settings
        The student's, from `choose_student`.
    folder
        Where fine-tuning keeps its checkpoint.
    options
        The device, and how that checkpoint is kept.
    samples
        For some sites, the label files whose images the student must not learn.
    """
    teacher, large, samples = predictor.model, concatenate(parts), samples or {}
    tiled = teacher.active_site.patches is not None
    if tiled and too_coarse(large.typical_size, field.decoding):
        (width, height), side = large.typical_size, field.decoding.size
        raise UserError(
            f"This model has a patch head for images of {width} x {height} px, which its student "
            f"would read at {side} px. {SMALL_DEFECTS}"
        )
    large_source, small_source = large.subset([]), field.subset([])
    if source is not None:
        large_source, small_source = (source.images(x.decoding.size) for x in (large, field))
        rows = balanced_rows(large_source, settings.limit or SOURCE_IMAGES, settings.seed)
        large_source, small_source = large_source.subset(rows), small_source.subset(rows)
    reader = replace(teacher, decoding=field.decoding)
    sheets = [read_sheet(x, reader, {}, field) for files in samples.values() for x in files]
    held_out = _held_out(
        field, sheets, (teacher.learnt | Learnt.of(large_source)).relates_to(large)
    )
    rows = content_order(field)
    rows = rows[~held_out[rows]]
    if not len(rows):
        log.warning("All of these images are set aside, so the student learns the source alone.")
    answers, lessons = {}, {}
    for name, site in teacher.sites.items():
        plain = Predictor(teacher.at_site(name), device=predictor.device)
        lessons[name] = Lesson(site.classes)
        # The site `source` learns the source's own labels, if those can teach all that it knows.
        if name != SOURCE or name == teacher.site or source is None or tiled:
            answers[name] = _probabilities(predictor if name == teacher.site else plain, parts)
        if name in answers and len(rows):
            labels = _true_labels(name, site, large, name == teacher.site)
            at_source = plain.predict(large_source).probabilities
            lessons[name] = Lesson(site.classes, answers[name][rows], labels[rows], at_source)
            _require_taught_classes(name, site, lessons[name])
    student = teach(
        small_source, field.subset(rows), lessons, teacher.site, settings, folder, options
    )

    sites = {}
    for name, site in student.sites.items():
        learnt = teacher.sites[name].learnt
        again = Learnt.of(field.subset(learnt.includes(large)))  # by their ids at the new size
        sites[name] = replace(site, learnt=learnt | again)
    student = replace(student, sites=sites, trained_on=student.trained_on | teacher.trained_on)
    for name, site in teacher.sites.items():
        if site.rule:
            student = _proven_again(student, name, site, field, samples.get(name), options.device)
    distilled = {
        "teacher": teacher.classifier.backbone.spec.name,
        "model_labelled_images": len(rows),
        "source_images": len(small_source),
        "held_out_images": int(held_out.sum()),
        **_agreement(student, field.subset(held_out), answers[teacher.site][held_out], options),
    }
    found_again = ("sources", "sample", "split_size", "infer_groups")
    data = {k: v for k, v in teacher.record.get("data", {}).items() if k in found_again}
    record = {**student.record, "data": student.record["data"] | data, "distilled": distilled}
    record |= {key: teacher.record[key] for key in teacher.record.keys() & {"one_class"}}
    return replace(student, record=record)


def _decoding(teacher: Model, settings: TrainSettings) -> Decoding:
    assert settings.size is not None, "the student has been chosen"
    interpolation = {"interpolation": teacher.decoding.interpolation}
    return settings.decoding(settings.size).model_copy(update=interpolation)


def _samples(teacher: Model, given: list[LabelSource]) -> dict[str, Sequence[LabelSource]]:
    """Return each site's sample: the one given, or the files with which it was calibrated."""
    samples: dict[str, Sequence[LabelSource]] = {}
    for name, site in teacher.sites.items():
        files = [from_record(x) for x in (site.history.calibration or {}).get("files", ())]
        if files and all(Path(file).exists() for file in files):
            samples[name] = files
    return samples | ({teacher.site: given} if given else {})


def _held_out(field: ImageSet, sheets: Sequence[ImageSet], learnt: np.ndarray) -> np.ndarray:
    """Return which images the student must not learn. Related images go together.

    They are those of the samples, and then the first of a new random sample, up to a fifth.
    None of them is related to one that is `learnt` in any case.
    """
    both = concatenate([field, *(x.subset(sampling_marks(x) != CHOSEN) for x in sheets)])
    groups = groups_of(both)
    spent = np.unique(groups[: len(field)][learnt])
    out, groups = set(np.setdiff1d(groups[len(field) :], spent)), groups[: len(field)]
    names, sizes = np.unique(groups, return_counts=True)
    size_of, count = dict(zip(names, sizes, strict=True)), np.isin(groups, list(out)).sum()
    order = groups[random_order(len(field), 0, "sample")]  # as `estimate --sample` draws
    for group in order[~np.isin(order, spent)]:
        if count >= min(HELD_OUT_SHARE * len(field), MOST_HELD_OUT):
            break
        if group not in out and count + size_of[group] <= len(field) / 2:
            out.add(group)
            count += size_of[group]
    return np.isin(groups, list(out))


def _probabilities(predictor: Predictor, parts: Sequence[ImageSet]) -> Tensor:
    found = []
    for images in parts:
        found.append(predictor.predict(images).probabilities)
        if decision := predictor.adapter.decision():
            log.info(f"{images.name}: {decision}")
    return torch.cat(found)


def _true_labels(name: str, site: Site, field: ImageSet, answers: bool) -> Tensor:
    """Return the label that the site remembers for each image, and warn of what is missing."""
    known, ids = site.field.labelled, image_ids(field)
    missing = int((~np.isin(known.ids.numpy(), ids)).sum())
    if not answers and name != SOURCE and not np.isin(site.field.ids.numpy(), ids).any():
        log.warning(
            f"These images may not be from the site '{name}', where the student can then be much "
            "worse than its teacher. Give that site's images too."
        )
    elif missing:
        log.warning(
            f"{missing} of the {len(known)} labelled images of the site '{name}' are not among "
            "these. Give them too, so that the student learns their labels."
        )
    labels = dict(zip(known.ids.tolist(), known.labels.tolist(), strict=True))
    return torch.tensor([labels.get(key, UNLABELLED) for key in ids.tolist()])


def _require_taught_classes(name: str, site: Site, lesson: Lesson) -> None:
    """Refuse a student that could never find a class that people have labelled at the site."""
    assert lesson.at_source is not None
    seen = torch.cat([lesson.targets, lesson.at_source]).argmax(1)
    if missing := [site.classes[x] for x in site.field.labelled.labels.unique() if x not in seen]:
        raise UserError(
            f"The student's site '{name}' would see no image of these classes, and never find "
            f"them: {format_list(missing)}. Add such images to IMAGES, as the ones you labelled."
        )


def _proven_again(
    student: Model,
    name: str,
    taught: Site,
    field: ImageSet,
    sample: Sequence[LabelSource] | None,
    device: torch.device,
) -> Model:
    """Return the student with the teacher's guarantee at one site, or say what that needs."""
    lost, asked = f"The student's site '{name}' has no guarantee", taught.history.calibration
    if not (sample and asked):
        log.warning(
            f"{lost}, because the teacher's sample was not found. Distill again with --sample "
            "FILE.csv, or run `anyshift calibrate` on the student with a new random sample."
        )
        return student
    limits = asked["max_error"], asked["min_recall"], asked.get("map", {})
    try:
        proven = calibrated_model(student.at_site(name), field, sample, *limits, device=device)
    except UserError as error:
        log.warning(f"{lost}. {error} Then run `anyshift calibrate` on the student.")
        return student
    share = proven.info["calibration"]["abstained_share"]
    log.info(
        f"The guarantee of the site '{name}' is proven again. The student leaves {share:.0%} of "
        f"these images to a person, and its teacher left {asked['abstained_share']:.0%}."
    )
    return with_site(student, proven.active_site, name).at_site(student.site)


def _agreement(
    student: Model, images: ImageSet, probabilities: Tensor, options: Options
) -> dict[str, Any]:
    """Compare the likeliest classes of student and teacher, on images that it did not learn."""
    if not len(images):
        log.warning("No image could be held out, so the agreement with the teacher is not known.")
        return {"agreement": None, "by_class": None}
    ours = Predictor(student, device=options.device).predict(images).logits.argmax(1).numpy()
    theirs = probabilities.argmax(1).numpy()
    report = class_report(student.classes, theirs, ours, groups=groups_of(images))
    return {"agreement": float(np.mean(ours == theirs)), "by_class": report.to_dict()["recall"]}
