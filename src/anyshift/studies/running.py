"""The `study` function, which plans a study, runs its jobs and writes its tables."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock

from anyshift.core.errors import UserError
from anyshift.core.files import write_text
from anyshift.studies.dry_run import RunCost, estimate_jobs, estimate_table
from anyshift.studies.executors import EXECUTORS, Executor
from anyshift.studies.formats import write_tables
from anyshift.studies.grid import Selection, split_settings
from anyshift.studies.jobs import Job, record_errors
from anyshift.studies.plan import StudyPlan, read_plan, read_plans
from anyshift.studies.planner import make_plan, plan_name
from anyshift.studies.results import PLANS, RUNS, TRAINING, read_results
from anyshift.studies.spec import MAX_RUNS, read_study
from anyshift.studies.tables import ResultTable

log = logging.getLogger(__name__)

TABLES = "tables"


@dataclass(frozen=True)
class StudyResult:
    """`study` returns this, and describes its fields."""

    tables: list[ResultTable]
    failed: dict[str, str] = field(default_factory=dict)
    estimates: list[RunCost] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def study(
    name: str | PathLike[str],
    out: str | PathLike[str],
    *,
    data: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    scale: str = "cpu",
    methods: Iterable[str] = (),
    rows: Iterable[str] = (),
    benchmarks: Iterable[str] = (),
    sources: Iterable[str] = (),
    seeds: Iterable[int] = (),
    adapters: Iterable[str] = (),
    streams: Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
    executor: str = "local",
    executor_options: Mapping[str, Any] | None = None,
    workers: int | None = 1,
    threads: int = 1,
    device: str = "auto",
    dry_run: bool = False,
    tables_only: bool = False,
) -> StudyResult:
    """Train and score a grid of methods, sources and seeds, and write its tables.

    The same call again resumes the study. A run that fails does not stop the others.

    Parameters
    ----------
    name
        The name of a built-in study, or a TOML file.
    out
        The folder for runs, results and tables. Studies in one folder share their common runs.
    data
        The data root. For `compare`, it is your folder of `<domain>/<class>/` folders, or a list
        of your domains' folders.
    scale
        `cpu` is small, and `paper` follows the published protocol.
    methods
        Run only these methods. One that the study lacks is added, and may be a `module:Class`.
    rows
        Run only the rows with these labels.
    benchmarks
        Run only these benchmarks.
    sources
        Train only on these sources.
    seeds
        Run only these seeds. One that the study lacks is added.
    adapters
        Use only these adapters. One that the study lacks is added.
    streams
        Feed only these streams.
    settings
        A setting on an axis of a grid picks from it. Any other makes a variant with its own tables.
    executor
        Where the runs take place.
    executor_options
        Options for Ray or Slurm, such as `address` or `slurm_partition`.
    workers
        The number of runs at a time; None fills the machine. Local workers import your script, so
        put its work under `if __name__ == "__main__"`.
    threads
        The number of CPU threads for each run.
    device
        The device to run on, such as `auto`, `cpu` or `cuda`.
    dry_run
        Only estimate each run's time and disk, and write nothing.
    tables_only
        Only rebuild the tables from the stored results, which needs no data or weights.

    Returns
    -------
    StudyResult
        Its `tables` each have a `title`, a `header`, `rows` and `notes`. `failed` maps each run
        that failed in this call to the cause, and `estimates` holds the figures of a dry run.

    Examples
    --------
    >>> result = anyshift.study("compare", "comparison", data="sites", seeds=[0])
    >>> print(result.tables[0].rows, result.failed)
    """
    if dry_run and tables_only:
        raise UserError("Ask for a dry run or for the tables only, not both.")
    file, folder = read_study(name, scale), Path(out).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{out} is a file. Name a folder for the study.")
    point, changes = split_settings(file.spec, settings or {})
    stored = read_plan(folder, key := plan_name(file, changes))
    if tables_only:
        if stored is None:
            others = ", ".join(other.title for other in read_plans(folder))
            raise UserError(f"{folder} has no results of {key}. It has: {others}.")
        return StudyResult(_refresh_tables(folder, stored))

    runner = EXECUTORS[executor](device, threads, workers, executor_options or {})
    parts = {"methods": methods, "rows": rows, "benchmarks": benchmarks, "sources": sources}
    named = {kind: _listed(names) for kind, names in (parts | {"streams": streams}).items()}
    selection = Selection(**named, seeds=_listed(seeds), adapters=_listed(adapters), point=point)
    if any(not isinstance(seed, int) or seed < 0 for seed in selection.seeds):
        raise UserError(f"Seeds are whole numbers from 0, not {selection.seeds}.")
    roots = [Path(root).expanduser().absolute() for root in _listed(() if data is None else data)]
    results = read_results(folder)
    plan, jobs = make_plan(file, changes, selection, roots, folder, results, stored)
    if dry_run:
        estimates = list(estimate_jobs(jobs, results, device, threads))
        return StudyResult([estimate_table(plan.title, estimates)], estimates=estimates)

    with _folder_lock(folder):
        if (latest := read_plan(folder, key)) != stored:  # another command has added to it since
            plan, jobs = make_plan(file, changes, selection, roots, folder, results, latest)
        plan.write(folder / PLANS / f"{plan.name}.json")
    left = [job for job in jobs if not job.finished(results)]
    log.info(f"{plan.title}: {len(jobs) - len(left)} of {len(jobs)} runs are finished")
    try:
        failed = _work_through(left, runner) if left else {}
    finally:  # an interrupted study leaves the tables of what it has
        tables = _refresh_tables(folder, plan)
    log.info(f"The tables are in {Path(out, TABLES, plan.name)}.md, .csv and .tex")
    return StudyResult(tables, failed)


def _folder_lock(folder: Path) -> FileLock:
    """Return the lock that commands hold while they write a folder's plans or tables."""
    write_text(folder / RUNS / ".gitignore", "*\n")  # the rest is small enough to commit
    return FileLock(folder / RUNS / ".plans.lock")


def _refresh_tables(folder: Path, plan: StudyPlan) -> list[ResultTable]:
    """Write the tables of the plan as it now is, with whatever other commands have added."""
    with _folder_lock(folder):
        plan = read_plan(folder, plan.name) or plan
        return write_tables(plan, read_results(folder), folder / TABLES)


def _listed(values: Any) -> list[Any]:
    """List the values, but only as many as it takes to refuse an endless range of seeds."""
    single = isinstance(values, str | int | PathLike)
    return [values] if single else list(islice(values, MAX_RUNS + 1))


def _work_through(jobs: list[Job], executor: Executor) -> dict[str, str]:
    failed = {}
    with closing(executor.run(jobs)) as ended:
        for count, (job, cause) in enumerate(ended, 1):
            if cause:
                record_errors(job, {TRAINING: cause})
            results = read_results(job.folder, job.key)
            errors = (results.error(job.key, test.adapter) for test in job.tests_left(results))
            if error := next(filter(None, errors), None):
                failed[job.label] = error
                log.warning(f"[{count}/{len(jobs)}] {job.label} failed: {error}")
            else:
                log.info(f"[{count}/{len(jobs)}] Finished {job.label}")
    return failed
