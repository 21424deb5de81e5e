"""One run of a study: train it unless that is done, then run the tests that it lacks."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from anyshift.core.errors import AnyshiftError, UserError
from anyshift.core.settings import validate
from anyshift.data import Decoding, ImageSet
from anyshift.datasets.folders import Folders
from anyshift.evaluation.activations import branch_activations
from anyshift.model.model import Model, load
from anyshift.model.storage import CARD
from anyshift.studies.images import ImageLoader, ImageRef
from anyshift.studies.provenance import commit, provenance
from anyshift.studies.results import (
    PLANS,
    RESULTS,
    RUNS,
    TRAINING,
    VALIDATION,
    FailureFile,
    Results,
    TrainingFile,
    read_results,
)
from anyshift.studies.scoring import Scorer, Test
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import DECODING
from anyshift.training.source import SETTLED, TrainingData
from anyshift.training.train import train

log = logging.getLogger(__name__)

_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?[/\\](?:[^\s/\\'"]+[/\\])+""")


@dataclass(frozen=True)
class Job:
    key: str
    label: str
    folder: Path  # of the study
    settings: dict[str, Any]
    source: ImageRef
    protocol: dict[str, Any]
    tests: dict[str, Test] = field(default_factory=dict)
    directory: Path = field(default_factory=Path.cwd)  # where relative paths start
    commit: str | None = field(default_factory=commit)

    @property
    def run(self) -> Path:
        return self.folder / RUNS / self.key

    @property
    def decoding(self) -> Decoding:
        size = self.protocol["settings"]["size"]
        return validate(
            Decoding, {"size": size} | {key: self.settings.get(key) for key in DECODING}
        )

    @property
    def trained(self) -> bool:
        return (self.run / CARD).is_file()

    def tests_left(self, results: Results) -> list[Test]:
        tests = [test for test in self.tests.values() if not results.has(self.key, test.key)]
        if self.key in results.trainings and results.trainings[self.key].held_out == 0:
            return [test for test in tests if test.images[0].part != VALIDATION]
        return tests

    def finished(self, results: Results) -> bool:
        return self.key in results.trainings and not self.tests_left(results)


def run_job(job: Job, device: str, threads: int) -> None:
    """Do what is left of a job, and record its errors. It may be repeated, stopped or run twice."""
    if not (job.folder / PLANS).is_dir():
        raise UserError(f"{job.folder}: this machine cannot see it. Use a shared file system.")
    job.run.mkdir(parents=True, exist_ok=True)
    directory = job.directory if job.directory.is_dir() else job.folder
    with FileLock(job.run / ".study.lock"), chdir(directory), using_threads(threads):
        results = read_results(job.folder, job.key)
        if not job.finished(results):
            for leftover in (job.folder / RESULTS).rglob(f".{job.key}.*.tmp"):
                leftover.unlink()
            record_errors(job, _train_and_test(job, device, results))


def record_errors(job: Job, errors: Mapping[str, str]) -> None:
    """Replace what is known of this job's failures, and keep those of other adapters."""
    tried = {TRAINING, *(test.adapter for test in job.tests.values())}
    before = read_results(job.folder, job.key).errors.get(job.key, {})
    kept = {stage: error for stage, error in before.items() if stage not in tried}
    path = job.folder / RESULTS / f"{job.key}.failed.json"
    if kept := kept | {stage: _without_paths(error, job) for stage, error in errors.items()}:
        FailureFile(errors=kept).write(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """The number of threads decides the order of sums, and so the last bits of a result."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _train_and_test(job: Job, device: str, results: Results) -> dict[str, str]:
    """Return the error of `TRAINING`, or that of each adapter that failed."""
    loader, origin = ImageLoader(job.decoding), provenance(device, job.commit)
    try:
        source = loader.load(job.source)
        model, loader.held_out = _train(job, source, device, results, origin)
    except Exception as error:  # a fault in one method must not stop the other runs
        return {TRAINING: _describe(error, job)}
    scorer, errors = Scorer(model, job.settings["seed"], device, loader.load), {}
    by_adapter = defaultdict(list)
    for test in job.tests_left(results):
        by_adapter[test.adapter, repr(test.protocol["settings"])].append(test)
    for (adapter, _), tests in by_adapter.items():
        try:
            scorer.run(tests, job.folder, job.key, origin)
        except Exception as error:
            errors[adapter] = _describe(error, job)
    return errors


def _train(
    job: Job, source: ImageSet, device: str, results: Results, origin: dict[str, Any]
) -> tuple[Model, ImageSet]:
    """Return the job's model and its held-out images, after recording the run in `results`."""
    source, training, held_out = _with_split(source, job)
    if job.key in results.trainings and not job.trained:
        log.warning(f"{job.label}: new scores need its weights, so it is trained again.")
    if job.trained:
        model = load(job.run)
    else:
        model = train(source, job.run, settings=job.settings, device=device)
    if model.info["data"]["validation_fingerprint"] != held_out.fingerprint:
        raise UserError(f"{job.run} held out other images. Delete it to train it again.")
    if job.key not in results.trainings:
        results.trainings[job.key] = TrainingFile(
            protocol=job.protocol,
            epoch=model.info["epoch"],
            seconds=model.info["seconds"],
            held_out=len(held_out),
            parameters=sum(weight.numel() for weight in model.classifier.parameters()),
            metrics=RunFolder(job.run).read_metrics(),
            branches=branch_activations(model, training, device),
            provenance=origin,
        )
        results.trainings[job.key].write(job.folder / RESULTS / f"{job.key}.json")
    return model, held_out.replace(name="source validation")


def _with_split(source: ImageSet, job: Job) -> tuple[ImageSet, ...]:
    """Return the source with its split marked, so that training draws none, and both parts."""
    numbered = source.replace(columns={**source.columns, "(row)": np.arange(len(source))})
    data = TrainingData(numbered, source.decoding)
    if stored := RunFolder(job.run).stored_run():
        data.split_like(stored["data"])
    data.mend_leaks &= job.source.benchmark == Folders.name  # a published split stays as it is
    parts = data.split(source.decoding.size, job.settings)
    training, held_out = (part.columns["(row)"].astype(int) for part in parts)
    splits = np.full(len(source), "test", dtype=object)  # which training leaves out
    splits[training], splits[held_out] = "train", "val"
    marked = source.replace(columns={**source.columns, "split": splits})
    settled = marked.replace(columns={**marked.columns, SETTLED: np.full(len(marked), "")})
    return settled, marked.subset(training), marked.subset(held_out)


def _describe(error: Exception, job: Job) -> str:
    if isinstance(error, AnyshiftError):
        return str(error)
    log.warning(f"{job.label}: {error}", exc_info=error)
    return f"{type(error).__name__}: {error}"


def _without_paths(text: str, job: Job) -> str:
    """Remove this machine's folders from a message, because results get committed."""
    for name, folder in ("OUT", job.folder), ("DATA", job.source.root):
        text = text.replace(str(folder), name) if folder.is_absolute() else text
    return _FOLDERS.sub("…/", " ".join(text.split()))[:600]
