"""`--method auto`: fit a head on frozen encoders, and try fine-tuning only if that does poorly."""

import dataclasses
import logging
import math
import shutil
from collections.abc import Mapping
from typing import Any

from anyshift.auto.budget import Clock, Pace, parse_budget
from anyshift.auto.constants import PLANNER
from anyshift.auto.encoders import describe, fast_enough, open_encoders
from anyshift.auto.frozen import Frozen
from anyshift.auto.request import Overrides, Plan, Request
from anyshift.auto.tuned import describe_tuning, tuned_settings
from anyshift.core.errors import UserError
from anyshift.core.files import write_json
from anyshift.core.logs import each_message_once
from anyshift.core.progress import duration
from anyshift.data import ImageSet, load_images, require_readable
from anyshift.data.sampling import content_order
from anyshift.data.sources import read_sources
from anyshift.encoders.backbones import zoo
from anyshift.encoders.backbones.hub import Unavailable, announce
from anyshift.encoders.embed import embed
from anyshift.field.adapt import as_it_predicts
from anyshift.model.model import Model, load
from anyshift.model.storage import FORMAT, PLAN, RUN_RECORD
from anyshift.training.run_folder import CANDIDATES, EXAMPLES, FILES, METRICS, RunFolder
from anyshift.training.source import Source, require_classes
from anyshift.training.train import Options

log = logging.getLogger(__name__)

SURVEY_SIZE = 64  # pixels, at which the source is first seen, and split for every candidate
FEWEST_FIELD_IMAGES = 48


def train_auto(
    data: Any, out: RunFolder, values: Mapping[str, Any], options: Options, strict: bool
) -> Model:
    """Plan and train. `values` are the user's settings."""
    values = {key: value for key, value in values.items() if key != "method"}
    budget, field, speed = (values.pop(key, None) for key in ("budget", "field", "min_speed"))
    if speed is not None and not (isinstance(speed, int | float) and 0 < speed < math.inf):
        raise UserError(f"--min-speed is a number of images a second, such as 50, not {speed}.")
    clock = Clock(math.inf if budget is None else parse_budget(budget))
    overrides = Overrides.of(values)
    with each_message_once():
        source = Source(data, overrides.settings.decoding(SURVEY_SIZE), strict)
        images = source.images(SURVEY_SIZE)
        require_classes(images)
        field = None if field is None else list(read_sources(field, None))
        seen = field and _field_images(field, images.decoding, strict)
        asked = overrides.settings.model_dump(mode="json", exclude={"method"})
        asked |= {"probe": values.get("probe"), "given": sorted(values), "min_speed": speed}
        asked |= {"field": seen.content_key if seen else None, "--budget given": clock.limited}
        asked |= {"budget": duration(clock.seconds)} if clock.limited else {}
        about = {"fingerprint": images.fingerprint, "split_size": SURVEY_SIZE}
        with out.claim(options.overwrite, {"settings": asked, "data": about}, PLAN) as claim:
            if claim.status != "finished":
                plan = Plan(claim.folder)
                # A plan without one was begun by a release that split each size on its own.
                source.split_size = plan.record["data"].get("split_size")
                options = options._replace(overwrite=False)
                request = Request(source, overrides, options, clock, plan, speed)
                _install(request, _final_model(request, images, field))
                log.info(f"Saved the model in {out.path} after {duration(clock.spent)}")
    return load(out.path)


def _final_model(request: Request, images: ImageSet, field: Any) -> Model:
    for_the_field = (0.0, 0) if field is None else (PLANNER.field_share, FEWEST_FIELD_IMAGES)
    with request.clock.reserving(PLANNER.closing_share):
        with request.clock.reserving(*for_the_field):
            model = dataclasses.replace(_best_model(request, images), adapter="auto")
        return model if field is None else _adapt_to_field(request, model, field)


def _best_model(request: Request, images: ImageSet) -> Model:
    plan = request.plan
    # The first release chose otherwise, so a run that it was fine-tuning ends as it would have.
    inherited = "min_speed" not in plan.record["settings"] and "tuned" in plan.decisions
    frozen = None if inherited else _frozen_model(request)
    if frozen is None:
        if request.min_speed:
            raise UserError("--min-speed chooses among pretrained encoders, and none can be had.")
        try:
            return _fine_tune(request, images)
        except Unavailable as error:
            raise UserError(
                f"No pretrained weights are on this machine or within reach. {error}"
            ) from error
    chance, score = 1 / len(images.classes), _score(frozen)
    enough = chance + (1 - chance) * PLANNER.frozen_enough[request.overrides.expect_tuning]
    too_few = len(images) < PLANNER.fewest_images
    if (
        score >= enough
        or too_few
        or request.min_speed
        or frozen.info["settings"]["probe"]["anchor"]
    ):
        return frozen
    settings = plan.decide("tuned", lambda: tuned_settings(request, images))
    if settings["epochs"] < 3 and "epochs" not in request.overrides.tuned:
        plan.say("To keep the budget, gave up fine-tuning, which might do better.")
        return frozen
    plan.say("Frozen features tell these classes apart poorly, so fine-tuning is tried too.")
    try:
        tuned = _fine_tune(request, images)
    except Unavailable as error:
        plan.say(f"Kept the frozen features, for want of a rival. {str(error).splitlines()[0]}")
        return frozen
    noise = math.sqrt(score * (1 - score) / max(tuned.info["data"]["validation_images"], 1))
    wins = _score(tuned) > score + noise + PLANNER.tuning_margin
    verdict = (
        "so it is kept" if wins else "which is not clearly better, so the frozen features stay"
    )
    plan.say(f"Fine-tuned, it gets {_score(tuned):.0%} of held-out images right, {verdict}.")
    return tuned if wins else frozen


def _score(model: Model) -> float:
    return (model.info["validation"] or {}).get("balanced_accuracy", 0.0)


def _frozen_model(request: Request) -> Model | None:
    if not (encoders := open_encoders(request)):
        return None
    chosen = fast_enough(request, encoders, request.min_speed) if request.min_speed else encoders
    log.info(f"Embedding the source with {describe(chosen)}, on {request.device}.")
    frozen = Frozen(request, chosen)
    fit = frozen.best()
    request.plan.say(
        f"A head on {describe(fit.encoders)}, fitted to {len(fit.features)} images, gets "
        f"{fit.accuracy:.0%} right in cross-validation."
    )
    if chosen != encoders and request.clock.left > request.clock.spent:
        fast, full = frozen.trial(), Frozen(request, encoders).trial()
        request.plan.say(
            f"What the speed cost: on a small sample it gets {fast:.0%} right, and "
            f"{describe(encoders)} would get {full:.0%}. Under a shift the gap is usually wider, "
            "and with field images `anyshift distill` can make a better model of this speed."
        )
    return frozen.model(fit)


def _fine_tune(request: Request, images: ImageSet) -> Model:
    settings = request.plan.decide("tuned", lambda: tuned_settings(request, images))
    request.plan.say(describe_tuning(settings))
    backbone = zoo.describe(settings["backbone"])
    if backbone.library == "timm" and settings.get("weights", zoo.PRETRAINED) == zoo.PRETRAINED:
        announce(f"timm/{backbone.name}")
    return load(request.train("tuned", settings))


def _field_images(field: Any, decoding: Any, strict: bool) -> ImageSet:
    images = load_images(field, decoding, strict=strict)
    require_readable(images)
    return images


def _adapt_to_field(request: Request, model: Model, field: Any) -> Model:
    images = _field_images(field, model.decoding, request.source.strict)
    images = images.subset(content_order(images)[: PLANNER.field_images])
    count = len(images)
    if model.classifier.frozen_features:  # they are cached, so the adapter then takes no time
        for step in Pace(request.clock).steps(0, min(FEWEST_FIELD_IMAGES, count), count):
            embed(model.classifier, images.subset(step), quiet=True)
            count = step.stop
    if count < len(images):
        request.plan.say(f"To keep the budget, adapted to {count} of {len(images)} field images.")
    adapted = as_it_predicts(model, images.subset(slice(count)), 0, str(request.device))
    record = adapted.info["adaptations"][-1]
    request.plan.say(f"On {count} field images: {record['decision']}")
    return adapted if record["changed"] else model


def _install(request: Request, model: Model) -> None:
    """Make the model the folder's run, and discard the candidates."""
    plan = request.plan
    about = {"reasons": plan.reasons, "seconds": round(request.clock.spent, 1)}
    folder = RunFolder(plan.candidate("chosen"))
    dataclasses.replace(model, info=model.info | {"auto": about}).save(folder.path)
    origins = {name: folder.path / name for name in FILES if name != PLAN}
    if model.classifier.frozen_features:
        record = {key: model.info[key] for key in ("settings", "data", "revisions", "versions")}
        write_json(folder.path / RUN_RECORD, {"format": FORMAT, **record})
        folder.write_metrics([{"epoch": 1, "validation": model.info["validation"] or {}}])
    else:
        origins |= {
            name: plan.candidate("tuned") / name for name in (RUN_RECORD, METRICS, EXAMPLES)
        }
    plan.folder.install(origins)
    shutil.rmtree(plan.folder.path / CANDIDATES)
