"""`--method auto`: try frozen features, fine-tune if they are not enough, and keep the better."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshift.auto.budget import DEFAULT_BUDGET, Clock, parse_budget
from anyshift.auto.frozen import Frozen, open_encoder
from anyshift.auto.plan import Plan
from anyshift.auto.request import Request, Wishes, load_source
from anyshift.auto.trial import CLEAN, UNTRAINED, duel, features_of, labels_of
from anyshift.auto.tuned import describe_tuning, tuned_settings
from anyshift.core.errors import UserError
from anyshift.core.files import read_json, write_json
from anyshift.core.logs import each_message_once
from anyshift.core.progress import duration
from anyshift.data import ImageSet, load_images
from anyshift.data.sampling import content_order
from anyshift.evaluation.adapt import adapt
from anyshift.models.bundle import CARD, Model, load
from anyshift.models.devices import pick_device, place
from anyshift.models.hub import Unavailable
from anyshift.training.run_folder import FILES, RunFolder
from anyshift.training.sources import require_classes, split_source
from anyshift.training.train import train

log = logging.getLogger(__name__)

SURVEY_SIZE = 64  # pixels, for the first look at the source
TUNING_SHARE = 0.75  # of the time left; the rest is for the comparison and for more features
FIELD_SHARE, FEWEST_FIELD, MOST_FIELD = 0.2, 64, 2000
ANCHORED_LEAD = 0.1  # by which fine-tuning must beat an anchored head, beyond doubt


def train_auto(
    data: Any, out: Path, values: Mapping[str, Any], *, device: str, strict: bool, **options: Any
) -> Model:
    """`values` are the user's settings; `options` are passed on to each candidate's training."""
    values = {key: value for key, value in values.items() if key != "method"}
    budget, field = values.pop("budget", DEFAULT_BUDGET), values.pop("field", None)
    clock, wishes, where = Clock(parse_budget(budget)), Wishes.of(values), pick_device(device)
    data = list(data) if isinstance(data, Iterator) else data  # it is read at several sizes
    folder = RunFolder(out)
    with each_message_once():
        images = load_source(data, SURVEY_SIZE, wishes, strict)
        require_classes(images)
        seen = None if field is None else _field_images(field, images.decoding, strict)
        asked = wishes.settings.model_dump(mode="json", exclude={"method"})
        asked |= {"probe": values.get("probe"), "given": sorted(values)}
        asked |= {"budget": duration(clock.seconds), "field": seen and seen.content_key}
        record = {"settings": asked, "data": {"fingerprint": images.fingerprint}}
        with folder.locked():
            plan = Plan(folder, record, options.pop("overwrite"))
            if plan.finished:
                log.warning(
                    f"{out} already holds this run, finished. To train again, add --overwrite."
                )
            else:
                log.info(f"Planning for {duration(clock.seconds)} on {where}; --budget changes it.")
                request = Request(data, wishes, where, strict, clock, plan)
                options |= {"device": device, "strict": strict}
                _install(request, *_best_run(request, images, field, options))
    return load(out)


def _best_run(
    request: Request, images: ImageSet, field: Any, options: dict[str, Any]
) -> tuple[Path, Path | None]:
    """The winner's run folder, and that of its copy adapted to the field if there is one."""
    plan, clock = request.plan, request.clock
    for_field = 0 if field is None else FIELD_SHARE * clock.seconds
    clock.started -= for_field
    encoder = open_encoder(request, len(images.classes))
    frozen = None if encoder is None else Frozen(request, encoder)
    winner = "frozen"
    if frozen and (frozen.fit.enough or not len(frozen.trial)):
        frozen.grow()
        reason = "do well enough" if len(frozen.trial) else "suit so few images best"
        plan.say(f"Chose {frozen.name}: frozen features {reason}.")
    elif (tuned := _fine_tune(request, images, frozen, options)) and frozen:
        winner = _compare(request, frozen, tuned)
    elif frozen:
        frozen.grow(share=0.9)
    else:
        winner = "tuned"
    if frozen and winner == "frozen":
        train(request.data, plan.candidate(winner), settings=frozen.settings(), **options)
    clock.started += for_field
    run = plan.candidate(winner)
    if field is None:
        return run, None
    count = for_field * frozen.rate if frozen and winner == "frozen" else MOST_FIELD
    return run, _adapt_to_field(request, run, field, int(np.clip(count, FEWEST_FIELD, MOST_FIELD)))


def _fine_tune(
    request: Request, images: ImageSet, frozen: Frozen | None, options: dict[str, Any]
) -> Model | None:
    """None if only the frozen candidate can be had."""
    plan = request.plan
    seconds = request.clock.left
    if frozen:
        seconds = TUNING_SHARE * (
            seconds - frozen.closing_seconds - len(frozen.trial) / frozen.rate
        )
    settings = plan.decide("tuned", lambda: tuned_settings(request, images, seconds))
    if frozen and settings["epochs"] < 3 and "epochs" not in request.wishes.tuned:
        plan.say(f"Chose {frozen.name}: fine-tuning might do better, but needs a larger --budget.")
        return None
    plan.say(("Frozen features are not enough. " if frozen else "") + describe_tuning(settings))
    try:
        return train(request.data, plan.candidate("tuned"), settings=settings, **options)
    except Unavailable as error:
        if frozen is None:
            raise UserError(
                f"No pretrained weights are on this machine or within reach. {error}"
            ) from error
        plan.say(f"Chose {frozen.name}, for want of a rival. {str(error).splitlines()[0]}")
        return None


def _compare(request: Request, frozen: Frozen, tuned: Model) -> str:
    """Fine-tuning has to win beyond doubt, because it learns the source's quirks more readily."""
    seed, network = request.wishes.settings.seed, place(tuned.classifier, request.device)
    # The same pictures at its own size. It may have trained on one, if sizes split them otherwise.
    images = request.images(tuned.decoding.size)
    trained_on = set(split_source(images, tuned.info["settings"])[0].paths)
    trial = frozen.trial.subset([path not in trained_on for path in frozen.trial.paths])
    rows = {path: row for row, path in enumerate(images.paths)}
    twins = images.subset([rows[path] for path in trial.paths])

    @torch.no_grad()
    def logits(classifier: Any, pictures: ImageSet) -> list[torch.Tensor]:
        copies = [features_of(classifier, pictures, kinds, seed) for kinds in (CLEAN, UNTRAINED)]
        return [classifier.head(features.to(request.device)).cpu() for features in copies]

    def tuning_wins() -> bool:
        result = duel(theirs, logits(frozen.probe, trial), labels_of(trial))
        request.plan.say(
            f"On held-out images and copies with shifts that neither trained on, fine-tuned scores "
            f"{result.first:.0%} and frozen {result.second:.0%} (gap ± {result.error:.0%})."
        )
        lead = 0 if frozen.fit.anchors is None else ANCHORED_LEAD
        return result.first - result.second > result.error + lead

    theirs = logits(network, twins)
    if len(trial) and tuning_wins():
        request.plan.say(f"Chose {tuned.info['settings']['backbone']}, fine-tuned.")
        return "tuned"
    frozen.grow(share=0.9)
    request.plan.say(f"Chose {frozen.name}: fine-tuning was not clearly better.")
    return "frozen"


def _field_images(field: Any, decoding: Any, strict: bool) -> ImageSet:
    images = load_images(field, decoding, strict=strict)
    if not len(images):
        raise UserError(f"{images.name}: none of its images can be read.")
    return images


def _adapt_to_field(request: Request, run: Path, field: Any, count: int) -> Path | None:
    model, out = load(run), request.plan.candidate("adapted")
    images = _field_images(field, model.decoding, request.strict)
    sample = images.subset(content_order(images)[:count])
    adapted = adapt(model, sample, out=out, device=str(request.device), overwrite=True)
    record = adapted.info["adaptations"][-1]
    request.plan.reasons.append(f"On {len(sample)} field images: {record['decision']}")
    return out if record["changed"] else None


def _install(request: Request, run: Path, adapted: Path | None) -> None:
    """Make the winner the folder's run. Its card comes last, since that marks it as finished."""
    plan, out = request.plan, request.plan.folder.path
    card = read_json((adapted or run) / CARD)
    card["adapter"] = "none" if adapted else "auto"
    card["info"]["auto"] = {"reasons": plan.reasons, "seconds": round(request.clock.spent, 1)}
    for name in FILES:
        origin = adapted if adapted and name.endswith(".safetensors") else run
        if name != CARD and (origin / name).exists():
            _link(origin / name, out / name)
    write_json(out / CARD, card)
    plan.discard_candidates()
    log.info(f"Saved the model in {out} after {duration(request.clock.spent)}")


def _link(source: Path, target: Path) -> None:
    """Leaves `source` whole, for a run that is killed now and resumed."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # a file system without links
        shutil.copyfile(source, target)
