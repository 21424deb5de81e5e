"""`--method auto`: choose the images and the frozen encoders, and fit a head on them."""

import dataclasses
import logging
import math
import shutil
from collections.abc import Mapping
from functools import partial
from typing import Any

from anyshift.auto.constants import PLANNER, TILES
from anyshift.auto.encoders import describe, input_size, open_encoders, within_budget
from anyshift.auto.fast import NEEDS_TILES, fast_model, needs_student
from anyshift.auto.frozen import Fit, HeadSearch, fewest_images
from anyshift.auto.request import Request
from anyshift.auto.scoring import say_scores, scored_model
from anyshift.auto.tiled import TileSearch, needs_tiles, worth_trying
from anyshift.core.errors import UserError
from anyshift.core.logs import each_message_once
from anyshift.core.progress import duration
from anyshift.core.settings import merge
from anyshift.data import ImageSet, load_images, require_readable
from anyshift.data.marks import marks_of, with_marks
from anyshift.data.names import folded
from anyshift.data.preselection import preselect
from anyshift.data.sampling import content_order, stratified_order
from anyshift.data.sources import read_sources
from anyshift.data.stores import digest
from anyshift.encoders.backbones.base import Backbone
from anyshift.field.adapt import adapt_and_freeze
from anyshift.field.sites import site_to_write
from anyshift.model import migrations
from anyshift.model.model import Model, load
from anyshift.model.predictor import AUTO, open_predictor
from anyshift.model.shares import parse_shares
from anyshift.model.site import SOURCE
from anyshift.model.storage import PLAN, read_record
from anyshift.model.tiled import ANOMALY
from anyshift.training.run_folder import FILES, RunFolder
from anyshift.training.settings import parse_settings
from anyshift.training.source import Sample, TrainingData, require_classes
from anyshift.training.tensorboard import tensorboard_logger
from anyshift.training.train import Options, class_counts, fit, run_record

log = logging.getLogger(__name__)


def train_auto(
    data: Any, out: RunFolder, values: Mapping[str, Any], options: Options, strict: bool
) -> Model:
    """Train the default model, unless `out` already holds it. `values` are the user's settings."""
    request = Request.of(values, options.device)
    on_finish = tensorboard_logger(out.path) if options.tensorboard else None
    stored = read_record(out.path / PLAN) if out.has(PLAN) and not options.overwrite else None
    with each_message_once():
        if stored and (size := migrations.survey_size(out.path, stored)):
            decoding = request.settings.decoding(size)
            source = TrainingData(data, decoding, strict, stored["data"].get("split_size"))
        else:
            decoding = request.settings.decoding(input_size(request))
            most = request.settings.limit or PLANNER.most_images[options.device.type != "cpu"]
            source = TrainingData(
                data, decoding, strict, sample=Sample(most, request.settings.seed)
            )
        images = source.images(decoding.size)
        images = images if request.marks is None else with_marks(images, request.marks)
        _check_classes(request, images)
        field = _field(request, images, strict)
        asked = request.asked() | {"field_images": field.content_key if field else None}
        asked["marks"] = _marks_key(images)
        record = {"settings": asked, "data": {"fingerprint": images.fingerprint}}
        with out.claim(options.overwrite, record, PLAN) as (folder, status):
            if status == "resume":
                _finish_candidate(source, folder, options)
            elif status != "finished":
                request.warn_of_unused_settings()
                encoders = open_encoders(request, last_only=needs_tiles(request, images))
                default = partial(_new_model, request, source, field, encoders)
                if needs_student(request, encoders):
                    model = fast_model(request, source, field, default, folder.path, options)
                else:
                    model = default()
                scores = model.at_site(SOURCE).info["validation"]
                line = {"epoch": 1, "step": 1, "validation": _figures(scores)}
                folder.write_metrics([line])
                if on_finish:
                    on_finish(line)
                model.save(folder.path)
                log.info(f"Saved the model in {out.path} after {duration(request.spent)}")
    return load(out.path)


def _figures(scores: Mapping[str, Any] | None) -> dict[str, float]:
    return {key: scores[key] for key in ("loss", "accuracy", "balanced_accuracy")} if scores else {}


def _marks_key(images: ImageSet) -> str | None:
    """Return a hash of the marks, by which a run with other marks is told from this one."""
    marks = [x.tolist() for x in marks_of(images)]
    return digest(str(marks).encode()).hex() if any(marks) else None


def _check_classes(request: Request, images: ImageSet) -> None:
    if request.min_speed and needs_tiles(request, images):
        raise UserError(NEEDS_TILES)
    if len(images.classes) > 1 or request.tile == 0:
        require_classes(images)
        if request.stated_false_alarms:
            raise UserError(
                "In `train`, --max-false-alarms is for good parts alone. With several classes, "
                "give it to `anyshift update`, which sees the field."
            )
    elif request.field_images is not None or _marks_key(images):
        raise UserError(
            f"{images.name}: has only the class '{images.classes[0]}', which is taken for good "
            "parts, so it takes neither marks nor --field. Add other classes, or leave those out."
        )
    elif len(images) < TILES.fewest_good_images:
        raise UserError(
            f"{images.name}: has only {len(images)} images, all of class '{images.classes[0]}'. "
            f"Give at least two classes, or {TILES.fewest_good_images} images of good parts alone."
        )


def _field(request: Request, source: ImageSet, strict: bool) -> ImageSet | None:
    """Return a sample of the field's images, in an order that is independent of their labels."""
    if request.field_images is None or request.shares is None:
        return None
    parse_shares(request.shares, source.classes, class_counts(source))  # refused before any work
    parts = list(read_sources(request.field_images, None))
    parts, _ = preselect(parts, source.decoding, PLANNER.field_images, 0, by_class=False)
    require_readable(images := load_images(parts, source.decoding, strict=strict))
    return images.subset(content_order(images))


def _new_model(
    request: Request, source: TrainingData, field: ImageSet | None, encoders: list[Backbone]
) -> Model:
    size, settings = encoders[0].spec.size, request.settings
    training, validation = (  # any start of these is even over the classes
        x.subset(stratified_order(content_order(x, settings.seed), x.labels, balanced=True))
        for x in source.split(size, settings.to_dict())
    )
    if request.marks is not None:
        training = with_marks(training, request.marks)
    if math.isfinite(request.seconds):
        sets = [training, validation, *([field] if field else [])]
        least = fewest_images(len(training.classes))
        fewest = sum(min(len(images), least) for images in sets)
        encoders, share = within_budget(request, encoders, sum(map(len, sets)), fewest)
        training, validation = (_start(request, x, share, least) for x in (training, validation))
        field = field and _start(request, field, share, least)
    tiled, one_class = needs_tiles(request, training), len(training.classes) == 1
    if one_class:
        other = ANOMALY if folded(training.classes[0]) != ANOMALY else "other"
        training = training.replace(classes=(*training.classes, other))
    found = _best_fit(request, encoders, training, tiled)
    training = training.subset(slice(len(found.labels)))
    model = scored_model(found, training, validation, request.device)
    say_scores(request, source, found, model)
    model = dataclasses.replace(model, record=_record(request, source, found, training, validation))
    if one_class:
        stated = {"other": other, "max_false_alarms": request.stated_false_alarms}
        model = dataclasses.replace(model, record={**model.record, "one_class": stated})
    if field:
        predictor = open_predictor(
            site_to_write(model, None), AUTO, request.shares, None, str(request.device)
        )
        model = adapt_and_freeze(predictor, load_images(field, model.decoding))
    about = {"reasons": request.reasons, "seconds": round(request.spent, 1)}
    return dataclasses.replace(model, record={**model.record, "auto": about})


def _best_fit(request: Request, encoders: list[Backbone], images: ImageSet, tiled: bool) -> Fit:
    """Fit a head to the whole images, and to their tiles if those are needed or may help."""
    whole = None
    if not tiled:
        log.info(f"Embedding the source with {describe(encoders)}, on {request.device}.")
        whole = HeadSearch(request, encoders, images).best()
        if not worth_trying(request, images, encoders[-1], whole):
            return whole
        log.info(f"Read whole, the images get {whole.accuracy:.0%} right, so tiles are tried.")
    found = TileSearch(request, encoders[-1], images).best(whole) or whole
    assert found is not None, "without a rival, the best tiles are kept"
    return found


def _start(request: Request, images: ImageSet, share: float, least: int) -> ImageSet:
    """Return the share of the images that the budget allows, and say so if that is not all."""
    if (count := max(int(share * len(images)), least)) < len(images):
        request.say(f"To keep the budget, used {count} of {len(images)} images of {images.name}.")
    return images.subset(slice(count))


def _record(
    request: Request, source: TrainingData, found: Fit, training: ImageSet, validation: ImageSet
) -> dict[str, Any]:
    """Return how the model was trained, from which `training_split` finds its images again."""
    size = training.decoding.size
    chosen = {"backbone": found.encoders[0].spec.name, "size": size, "epochs": 1}
    chosen |= {"limit": len(training), "validation_limit": len(validation) or None}
    chosen["probe"] = {"anchor": found.anchored, "penalty": found.penalty}
    settings = parse_settings(merge(request.values, chosen))
    return run_record(settings, source.record(size, source.split(size, settings.to_dict()))) | {
        "encoders": [encoder.spec.name for encoder in found.encoders],
        "class_counts": class_counts(training),
        "epoch": 1,
        "seconds": round(request.spent, 1),
    }


def _finish_candidate(source: TrainingData, folder: RunFolder, options: Options) -> None:
    """Finish as an ordinary run the fine-tuning that a stored plan had begun."""
    path, settings = migrations.fine_tuned_candidate(folder.path, read_record(folder.path / PLAN))
    fit(source, RunFolder(path), parse_settings(settings), options)
    folder.install({name: path / name for name in FILES if name != PLAN})
    shutil.rmtree(path.parent)
