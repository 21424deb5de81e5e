"""`--min-speed`: a student in place of the default model, where that would be too slow."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from anyshift.auto import budget
from anyshift.auto.request import Request
from anyshift.data import ImageSet, load_images
from anyshift.data.sampling import balanced_sample
from anyshift.data.splitting import fold_numbers
from anyshift.encoders.backbones.base import Backbone
from anyshift.field.distill import SMALL_DEFECTS, student_of
from anyshift.heads.fitting import FOLDS
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor
from anyshift.model.rows import MOST_SOURCE_ROWS
from anyshift.model.site import SOURCE
from anyshift.training.diagnosis import too_coarse
from anyshift.training.distillation import students
from anyshift.training.distillation.students import (
    HEADROOM,
    choose_student,
    pretrained_student,
    source_fine_tuning,
    student_settings,
)
from anyshift.training.distillation.teaching import Lesson, teach
from anyshift.training.settings import TrainSettings
from anyshift.training.source import TrainingData
from anyshift.training.train import Options

log = logging.getLogger(__name__)

NEEDS_TILES = f"These images need a patch head, so leave out --min-speed. {SMALL_DEFECTS}"
PASSES = 8  # fine-tuning on an image takes about as long as classifying so many


def needs_student(request: Request, encoders: Sequence[Backbone]) -> bool:
    """Return whether a student was asked for by its method, or the encoders are too slow."""
    if request.min_speed is None or "method" in request.student:
        return request.min_speed is not None
    rate = 1 / sum(budget.seconds_each(x, request.device) for x in encoders) / HEADROOM
    request.say(f"The default encoders classify about {rate:.1f} images a second here.")
    return rate < request.min_speed


def fast_model(
    request: Request,
    source: TrainingData,
    field: ImageSet | None,
    teacher: Callable[[], Model],
    folder: Path,
    options: Options,
) -> Model:
    """Return the student. Its teacher is only trained if there are field images for it to label."""
    settings = choose_student(
        request.student, source.decoding.size, request.min_speed, request.device
    )
    assert settings.size is not None, "the student has been chosen"
    limit = request.settings.limit or MOST_SOURCE_ROWS
    images = balanced_sample(source.images(settings.size), limit, settings.seed)
    request.say(f"For that speed, trained {Path(settings.backbone).name} at {settings.size} px.")
    if field:
        predictor = Predictor(teacher(), device=request.device)
        small = load_images(field, images.decoding)
        model = student_of(predictor, [field], small, source, settings, folder, options)
    else:
        request.say(
            "That speed costs accuracy at a new site. With images from there, train without "
            "--min-speed, and then run `anyshift distill`."
        )
        if too_coarse(images.typical_size, images.decoding):
            log.warning(f"If the defects are small, leave out --min-speed. {SMALL_DEFECTS}")
        settings = _for_the_source(request, settings, images)
        lessons = {SOURCE: Lesson(images.classes)}
        model = teach(images, images.subset([]), lessons, SOURCE, settings, folder, options)
    data = model.record["data"] | {"sources": source.paths, "sample": source.sample}
    about = {"reasons": request.reasons, "seconds": (seconds := round(request.spent, 1))}
    return replace(model, record={**model.record, "data": data, "seconds": seconds, "auto": about})


def _for_the_source(request: Request, settings: TrainSettings, images: ImageSet) -> TrainSettings:
    """Add the fine-tuning that helps a small student without a field, where that can be done."""
    if "method" in request.student or settings.backbone == students.LARGE:
        return settings
    if not fold_numbers(images, FOLDS).any():  # the one group is needed to calibrate the head
        return settings
    chosen = {"backbone": settings.backbone, "size": settings.size}
    tuned = student_settings(request.student | chosen | source_fine_tuning(len(images)))
    if math.isfinite(request.seconds):
        rate = students.images_a_second(pretrained_student(settings), request.device)
        if PASSES * (tuned.epochs or 0) * len(images) / rate > request.seconds - request.spent:
            request.say("To keep the budget, the student is not fine-tuned.")
            return settings
    return tuned
