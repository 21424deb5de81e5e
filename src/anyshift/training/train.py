"""From labelled images to a saved model."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from anyshift.adapters import ADAPTERS
from anyshift.core.errors import UserError
from anyshift.core.progress import duration
from anyshift.core.seeds import derive_seed
from anyshift.core.settings import merge, read_toml
from anyshift.data import ImageSet
from anyshift.data.sampling import random_order
from anyshift.data.splitting import fold_numbers
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.recalibrate import recalibrate_norms
from anyshift.encoders.backbones.rescale import rescale_kernels
from anyshift.encoders.backbones.zoo import (
    DEFAULT_BACKBONE,
    PRETRAINED,
    SCRATCH,
    create_backbone,
    describe,
)
from anyshift.encoders.devices import memory_errors, pick_device, place
from anyshift.encoders.embed import even_batches
from anyshift.heads.fitting import FOLDS
from anyshift.methods.base import Task, replaying
from anyshift.methods.learner import Learner, components
from anyshift.methods.probe import LinearProbe
from anyshift.model import migrations
from anyshift.model.history import Score
from anyshift.model.model import Model, load, new_model, with_site
from anyshift.model.rows import Learnt
from anyshift.training.acceleration import check_acceleration
from anyshift.training.calibrating import calibrated
from anyshift.training.diagnosis import at_chance
from anyshift.training.examples import write_examples
from anyshift.training.feed import Feed, known_groups
from anyshift.training.loop import Loop
from anyshift.training.run_folder import CHECKPOINT, RunFolder
from anyshift.training.settings import TrainSettings, parse_settings, resolve
from anyshift.training.source import TrainingData, require_classes
from anyshift.training.team import Team, join
from anyshift.training.tensorboard import tensorboard_logger

log = logging.getLogger(__name__)

RECALIBRATION_IMAGES = 256
LIBRARIES = ("anyshift", "torch", "torchvision", "timm", "pillow", "numpy")


def train(
    data: Any,
    out: str | PathLike[str],
    *,
    config: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    strict: bool = False,
    checkpoint_seconds: float = 300,
    tensorboard: bool = False,
    **keywords: Any,
) -> Model:
    """Train with one method, by default ERM. The arguments are those of `anyshift.train`."""
    values = merge(settings or {}, keywords)
    module = values.pop("backbone") if isinstance(values.get("backbone"), nn.Module) else None
    asked = _read_settings(config, values)
    size = describe(asked.backbone if module is None else module, asked.size).size
    source = TrainingData(data, asked.decoding(size), strict)
    options = Options(pick_device(device), overwrite, checkpoint_seconds, tensorboard)
    fit(source, RunFolder(out), asked, options, module)
    return load(out, backbone=module)


class Options(NamedTuple):
    """How a run is carried out, which does not change its result."""

    device: torch.device
    overwrite: bool = False
    checkpoint_seconds: float = 300
    tensorboard: bool = False


def fit(
    source: TrainingData,
    out: RunFolder,
    asked: TrainSettings,
    options: Options,
    module: nn.Module | None = None,
    *,
    info: Mapping[str, Any] | None = None,
) -> None:
    """Start or resume a run, and save its model with `info` added.

    `module` is the user's own network.
    """
    where, memory = options.device, memory_errors("--batch-size or --size")
    on_epoch = tensorboard_logger(out.path) if options.tensorboard else None
    with join(where) as team, replaying(where), memory, ExitStack() as claimed:
        backbone = _new_backbone(asked, module, draw=0)
        _check_fit(asked, backbone, team)
        if stored := None if options.overwrite else out.stored_run():
            source.split_like(stored["data"])
            tables = migrations.resumed_components(asked.components, stored)
            asked = asked.model_copy(update={"components": tables})
        require_classes(source.images(backbone.spec.size))
        training, validation = split = source.split(backbone.spec.size, asked.to_dict())
        if min(asked.batch_size, len(training)) < 2 * team.size:
            raise UserError(
                f"{team.size} processes need batches of at least {2 * team.size} images."
            )
        resolved = resolve(asked, backbone, len(training))
        learner = place(_new_learner(resolved, backbone, module, training), where)
        check_acceleration(resolved, learner)
        record = run_record(resolved, source.record(backbone.spec.size, split))
        claim = out.claim(options.overwrite, record)
        folder, status = team.lead(lambda: claimed.enter_context(claim))
        if status != "finished":
            feed, seconds = Feed(training, resolved, learner.backbone), options.checkpoint_seconds
            loop = Loop(learner, feed, validation, resolved, folder, team, seconds, on_epoch)
            if team.leads:
                _announce(resolved, training, validation, where)
            if status == "resume":
                loop.restore()
            loop.run()
            team.lead(lambda: _finish(loop, record | dict(info or {}), out.path))
        team.lead(claimed.close)  # no process may look for the model before it is in place


def _read_settings(config: str | PathLike[str] | None, given: dict[str, Any]) -> TrainSettings:
    values = merge({} if config is None else read_toml(Path(config)), given)
    if isinstance(values.get("weights"), PathLike):
        values["weights"] = str(values["weights"])
    try:
        return parse_settings(values)
    except UserError as error:
        if config is None:
            raise
        raise UserError(f"In {config} or the settings given with it: {error}") from None


def _new_backbone(settings: TrainSettings, module: nn.Module | None, draw: int) -> Backbone:
    torch.manual_seed(derive_seed(settings.seed, "backbone", draw))
    if module is not None and settings.weights not in (PRETRAINED, SCRATCH):
        raise UserError("Your own module is used with the weights it has; load the file into it.")
    source = settings.backbone if module is None else module
    options = {"standardise": settings.standardise, "int8": settings.precision == "int8"}
    backbone = create_backbone(source, settings.size, settings.weights, **options)
    if settings.freeze and not backbone.spec.staged:
        raise UserError(f"{backbone.spec.name} cannot be cut into stages, so none can be frozen.")
    if settings.rescale and settings.weights != SCRATCH and backbone.norm == "batch":
        backbone = rescale_kernels(backbone)
    backbone.freeze(settings.freeze)
    return backbone


def _check_fit(settings: TrainSettings, backbone: Backbone, team: Team) -> None:
    for kind in components(settings.method):
        kind.needs.check(kind.name, backbone, instead=f"--backbone {DEFAULT_BACKBONE}")
        if kind.single_process and team.size > 1:
            raise UserError(
                f"{kind.name} keeps state that processes cannot share. Train it without torchrun."
            )


def _new_learner(
    settings: TrainSettings, backbone: Backbone, module: nn.Module | None, images: ImageSet
) -> Learner:
    made = [_recalibrated(backbone, settings, images)]

    def new_backbone() -> Backbone:
        with torch.random.fork_rng(devices=[]):
            made.append(_new_backbone(settings, module, draw=len(made)))
        return _recalibrated(made[-1], settings, images)

    task = Task(
        classes=len(images.classes),
        labels=torch.tensor(images.labels),
        new_backbone=new_backbone,
        groups=known_groups(images),
        keep_colour=settings.keep_colour,
        keep_orientation=settings.keep_orientation,
        names=images.classes,
        folds=lambda: torch.from_numpy(fold_numbers(images, FOLDS)),
    )
    torch.manual_seed(derive_seed(settings.seed, "learner"))
    return Learner(settings.method, backbone, task, settings.components)


def _recalibrated(backbone: Backbone, settings: TrainSettings, images: ImageSet) -> Backbone:
    if settings.recalibrate and settings.weights != SCRATCH and backbone.norm == "batch":
        sample = random_order(len(images), settings.seed, "recalibrate")[:RECALIBRATION_IMAGES]
        parts = (sample[rows] for rows in even_batches(len(sample), settings.batch_size))
        batches = (to_images(images.pixels(part), backbone.mean.device) for part in parts)
        recalibrate_norms(backbone, map(backbone.normalize, batches))
    return backbone


def run_record(settings: TrainSettings, data: dict[str, Any]) -> dict[str, Any]:
    """Return what a run was started with, as `run.json` and a model's `info` hold it."""
    record = {
        "settings": settings.to_dict(),
        "data": data,
        "revisions": {kind.name: kind.revision for kind in components(settings.method)},
        "versions": {library: version(library) for library in LIBRARIES},
    }
    if settings.weights not in (PRETRAINED, SCRATCH):
        with Path(settings.weights).open("rb") as file:
            record["settings"]["weights_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return record


def class_counts(images: ImageSet) -> dict[str, int]:
    counts = np.bincount(images.labels, minlength=len(images.classes))
    return dict(zip(images.classes, counts.tolist(), strict=True))


def _announce(
    settings: TrainSettings, training: ImageSet, validation: ImageSet, device: torch.device
) -> None:
    s = settings
    weights = {PRETRAINED: "pretrained", SCRATCH: "from scratch"}.get(s.weights, s.weights)
    solved = components(s.method)[0] is LinearProbe
    fitting = "solving for the head" if solved else f"{s.epochs} epochs, {s.optimizer} at {s.lr:g}"
    log.info(
        f"Training {s.method} on {len(training)} images of {len(training.classes)} classes, with "
        f"{len(validation)} held out: {s.backbone} ({weights}), {s.size} px, {fitting}, on {device}"
    )
    if not len(validation) and s.validation:
        log.warning("Too few images to hold any out, so the last epoch's model is kept.")


def _finish(loop: Loop, record: dict[str, Any], out: Path) -> None:
    state, method, images = loop.state, loop.learner.method, loop.feed.images
    scores = state.lines[state.best_epoch - 1]["validation"]
    unfit = ADAPTERS[method.adapter].needs.unmet(loop.learner.backbone)
    result = {"epoch": state.best_epoch, "seconds": round(state.seconds, 1)}
    model = new_model(
        method.network,
        images.classes,
        images.decoding,
        adapter="none" if unfit else method.adapter,
        record=record | result | {"class_counts": class_counts(images)},
        trained_on=Learnt.of(images),
    )
    model = calibrated(model, loop.validation)
    if scores:
        score = Score(basis="held-out", images=len(loop.validation), **scores)
        model = with_site(model, model.active_site.with_history(validation=score))
    write_examples(method, images, model)
    model.save(loop.folder.path)
    (loop.folder.path / CHECKPOINT).unlink(missing_ok=True)
    accuracy = f" ({scores['accuracy']:.1%} on source validation)" if scores else ""
    log.info(f"Saved epoch {state.best_epoch}{accuracy} in {out} after {duration(state.seconds)}")
    if scores and (warning := at_chance(scores, loop.validation, state.step, loop.settings)):
        log.warning(warning)
    if len(domains := set(images.columns.get("domain", ())) - {""}) > 1:
        log.info(
            f"That score mixes the source's {len(domains)} domains, and so flatters a new site. To "
            "score this method on a domain that it did not train on, run `anyshift study compare`."
        )
