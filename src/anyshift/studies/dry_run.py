"""A dry run estimates the time and disk of a study's jobs, from a short trial of each method."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from anyshift.core.errors import TrainingError
from anyshift.core.progress import duration
from anyshift.encoders.backbones.zoo import SCRATCH
from anyshift.evaluation.evaluate import evaluate
from anyshift.studies.images import ImageLoader, ImageRef
from anyshift.studies.jobs import Job, using_threads
from anyshift.studies.protocols import bare_backbone
from anyshift.studies.results import VALIDATION, Results
from anyshift.studies.tables import ResultTable
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import parse_settings, resolve
from anyshift.training.train import train

log = logging.getLogger(__name__)

TRIAL_BATCHES = 2


@dataclass(frozen=True)
class RunCost:
    """A cost says what is left of one run. Its figures are None if its trial failed."""

    run: str
    key: str
    left: str  # "nothing", "scoring" or "training"
    seconds: float | None
    bytes: int | None

    def cells(self) -> list[str]:
        if self.seconds is None or (size := self.bytes) is None:
            return [self.run, self.key, self.left, "unknown", "unknown"]
        disk = f"{size / 1e9:.1f} GB" if size > 1e9 else f"{size / 1e6:.0f} MB"
        return [self.run, self.key, self.left, duration(self.seconds), disk]


@dataclass(frozen=True)
class _Trial:
    between_epochs: float  # seconds, mostly for the checkpoint
    training: float  # seconds an image
    scoring: dict[str, float]  # the same, for each adapter
    bytes: int


def estimate_jobs(
    jobs: Sequence[Job], results: Results, device: str, threads: int
) -> Iterator[RunCost]:
    loaders = cache(ImageLoader)  # one for each decoding
    trials: dict[str, _Trial | None] = {}
    for job in jobs:
        if job.finished(results):
            yield RunCost(job.label, job.key, "nothing", 0.0, 0)
            continue
        if (kind := _kind(job)) not in trials:
            log.info(f"Timing a few steps of {job.label}")
            alike = (other for other in jobs if _kind(other) == kind)
            adapters = {test.adapter for other in alike for test in other.tests_left(results)}
            with using_threads(threads), ExitStack() as stack:
                logger = logging.getLogger("anyshift")
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)  # warnings about a trial's accuracy mean nothing
                trials[kind] = _trial(job, sorted(adapters), loaders(job.decoding), device)
        yield _estimate(job, trials[kind], results, loaders(job.decoding))


def estimate_table(title: str, costs: Sequence[RunCost]) -> ResultTable:
    seconds, size = sum(c.seconds or 0 for c in costs), sum(c.bytes or 0 for c in costs)
    rows = [cost.cells() for cost in [*costs, RunCost(f"all {len(costs)}", "", "", seconds, size)]]
    notes = [
        "Times are for one worker on this machine, scaled up from a few steps of each method.",
        "They leave out decoding, and fall short for methods that add images as they go.",
        "Streams of single images take longer than this.",
    ]
    return ResultTable(f"{title}: dry run", ["run", "key", "left", "time", "disk"], rows, notes, 3)


def _kind(job: Job) -> str:
    """Jobs that differ only in real numbers, such as a loss's weight, cost about the same."""
    settings = job.protocol["settings"] | {"seed": 0, "epochs": 0}
    return repr([item for item in settings.items() if not isinstance(item[1], float)])


def _trial(job: Job, adapters: list[str], loader: ImageLoader, device: str) -> _Trial | None:
    few = min(TRIAL_BATCHES * job.settings["batch_size"], _count(job.source, loader))
    images = loader.load(replace(job.source, limit=few))
    # Nothing is downloaded, and a tiny rate keeps random weights from diverging.
    changes = {"weights": SCRATCH, "lr": 1e-8, "epochs": 2, "validation": 0.0}
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = train(images, folder, settings=job.settings | changes, device=device)
        except TrainingError:
            return None
        first, second = RunFolder(Path(folder)).read_metrics()  # the first epoch warms up
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    scoring = {}
    for adapter in adapters:
        started = time.perf_counter()
        evaluate(model, images.replace(columns={}), adapt=adapter, order="shuffled", device=device)
        scoring[adapter] = (time.perf_counter() - started) / len(images)
    stepping = second["step_seconds"]
    between = max(second["seconds"] - first["seconds"] - stepping, 0)
    return _Trial(between, stepping / model.info["data"]["training_images"], scoring, size)


def _estimate(job: Job, trial: _Trial | None, results: Results, loader: ImageLoader) -> RunCost:
    left = "scoring" if job.trained else "training"
    if trial is None:
        return RunCost(job.label, job.key, left, None, None)
    settings, source = parse_settings(job.settings), _count(job.source, loader)

    def size(images: ImageRef) -> float:
        if images.part == VALIDATION:
            return min(source * settings.validation, images.limit or source)
        return _count(images, loader)

    seconds = 0.0
    for test in job.tests_left(results):
        fed = min(sum(map(size, test.images)), test.feed.length or math.inf)
        seconds += fed * (1 + test.feed.survey) * trial.scoring[test.adapter]
    if job.trained:
        return RunCost(job.label, job.key, left, seconds, 0)
    count = max(1, round(source * (1 - settings.validation)))
    epochs = resolve(settings, bare_backbone(settings.backbone, settings.size), count).epochs or 0
    seconds += epochs * (count * trial.training + trial.between_epochs)
    return RunCost(job.label, job.key, left, seconds, trial.bytes)


def _count(images: ImageRef, loader: ImageLoader) -> int:
    count = images.about.get("test", images.about).get("images")
    if not isinstance(count, int):  # its protocol does not say
        count = len(loader.load(images))
    return min(count, images.limit or count)
