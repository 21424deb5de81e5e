"""`--method auto`: choose the images and the frozen encoders, and fit a head on them."""

import dataclasses
import logging
import math
import shutil
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

from anyshift.auto.constants import PLANNER
from anyshift.auto.encoders import describe, input_size, open_encoders, within_budget
from anyshift.auto.fast import fast_model, needs_student
from anyshift.auto.frozen import Fit, HeadSearch, fewest_images
from anyshift.auto.request import Request
from anyshift.auto.scoring import scored_model
from anyshift.core.logs import each_message_once
from anyshift.core.progress import duration
from anyshift.core.settings import merge
from anyshift.data import ImageSet, load_images, require_readable
from anyshift.data.names import format_list
from anyshift.data.preselection import preselect
from anyshift.data.sampling import content_order, stratified_order
from anyshift.data.sources import read_sources
from anyshift.encoders.backbones.base import Backbone
from anyshift.field.adapt import adapt_and_freeze
from anyshift.field.sites import site_to_write
from anyshift.model import migrations
from anyshift.model.model import Model, load
from anyshift.model.predictor import AUTO, open_predictor
from anyshift.model.shares import parse_shares
from anyshift.model.site import SOURCE
from anyshift.model.storage import PLAN, read_record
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
        require_classes(images := source.images(decoding.size))
        field = _field(request, images, strict)
        asked = request.asked() | {"field_images": field.content_key if field else None}
        record = {"settings": asked, "data": {"fingerprint": images.fingerprint}}
        with out.claim(options.overwrite, record, PLAN) as (folder, status):
            if status == "resume":
                _finish_candidate(source, folder, options)
            elif status != "finished":
                request.warn_of_unused_settings()
                encoders = open_encoders(request)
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


def _figures(scores: Mapping[str, Any]) -> dict[str, float]:
    return {key: scores[key] for key in ("loss", "accuracy", "balanced_accuracy")}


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
    if math.isfinite(request.seconds):
        sets = [training, validation, *([field] if field else [])]
        least = fewest_images(len(training.classes))
        fewest = sum(min(len(images), least) for images in sets)
        encoders, share = within_budget(request, encoders, sum(map(len, sets)), fewest)
        training, validation = (_start(request, x, share, least) for x in (training, validation))
        field = field and _start(request, field, share, least)
    log.info(f"Embedding the source with {describe(encoders)}, on {request.device}.")
    found = HeadSearch(request, encoders, training).best()
    training = training.subset(slice(len(found.labels)))
    model = scored_model(found, training, validation, request.device)
    _say_scores(request, source, found, model)
    model = dataclasses.replace(model, record=_record(request, source, found, training, validation))
    if field:
        predictor = open_predictor(
            site_to_write(model, None), AUTO, request.shares, None, str(request.device)
        )
        model = adapt_and_freeze(predictor, load_images(field, model.decoding))
    about = {"reasons": request.reasons, "seconds": round(request.spent, 1)}
    return dataclasses.replace(model, record={**model.record, "auto": about})


def _start(request: Request, images: ImageSet, share: float, least: int) -> ImageSet:
    """Return the share of the images that the budget allows, and say so if that is not all."""
    if (count := max(int(share * len(images)), least)) < len(images):
        request.say(f"To keep the budget, used {count} of {len(images)} images of {images.name}.")
    return images.subset(slice(count))


def _say_scores(request: Request, source: TrainingData, found: Fit, model: Model) -> None:
    history, count = model.active_site.history, len(found.labels)
    if source.sample and count == source.sample.limit < source.available:
        more = "To use more, add --method auto --set limit=N."
        request.say(f"Used {count} of {source.available} source images. {more}")
    assert history.validation is not None, "a new head has been scored"
    score = history.validation
    basis = f"of {score.images} held-out images " if score.basis == "held-out" else ""
    request.say(
        f"A head on {describe(found.encoders)}, fitted to {count} images, gets "
        f"{score.balanced_accuracy:.0%} {basis}right{'' if basis else ' in cross-validation'}."
    )
    if scores := {name: x.balanced_accuracy for name, x in history.left_out.items()}:
        each = format_list((f"{name} {x:.0%}" for name, x in scores.items()), 12)
        request.say(
            f"With each domain left out of the fit, it gets {fmean(scores.values()):.0%} of that "
            f"domain right on average ({each}). That is the forecast for a new site."
        )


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
