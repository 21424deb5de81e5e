"""The one call behind `anyshift study`."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.core.files import write_text
from anyshift.studies.choice import Choice, split_settings
from anyshift.studies.estimate import Estimate, estimate_jobs, estimate_table
from anyshift.studies.executors import Executor, executor_kind
from anyshift.studies.formats import write_tables
from anyshift.studies.jobs import Job, record_errors
from anyshift.studies.planning import make_plan, plan_name
from anyshift.studies.results import PLANS, RUNS, TRAINING, read_plan, read_plans, read_results
from anyshift.studies.spec import read_study
from anyshift.studies.tables import Table

log = logging.getLogger(__name__)

TABLES = "tables"


@dataclass(frozen=True)
class StudyResult:
    tables: list[Table]
    failed: dict[str, str] = field(default_factory=dict)  # this call's runs, with their causes
    estimates: list[Estimate] = field(default_factory=list)  # of a dry run

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def study(
    name: str | PathLike[str],
    out: str | PathLike[str],
    *,
    data: str | PathLike[str] | None = None,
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
    """Run what is left of a built-in study or a TOML file in `out`, and write its tables there.

    `methods` to `streams` choose a part of it; a method, a seed or an adapter that it lacks is
    added. `settings` pick a place in its grid, or else make a variant with its own tables.

    `workers=None` fills the machine. Local workers import your script, so guard its work with
    `if __name__ == "__main__"`. A run that fails is listed in `failed`, and the rest go on.
    """
    if dry_run and tables_only:
        raise UserError("Ask for a dry run or for the tables only, not both.")
    file, folder = read_study(name, scale), Path(out).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{out} is a file. Name a folder for the study.")
    point, changes = split_settings(file.spec, settings or {})
    if tables_only:
        return _stored_tables(folder, plan_name(file, changes))

    runner = executor_kind(executor)(device, threads, workers, executor_options or {})
    parts = {"methods": methods, "rows": rows, "benchmarks": benchmarks, "sources": sources}
    named = {kind: _listed(names) for kind, names in (parts | {"streams": streams}).items()}
    choice = Choice(**named, seeds=_listed(seeds), adapters=_listed(adapters), point=point)
    if any(not isinstance(seed, int) or seed < 0 for seed in choice.seeds):
        raise UserError(f"Seeds are whole numbers from 0, not {choice.seeds}.")
    root = None if data is None else Path(data).expanduser().absolute()
    results = read_results(folder)
    plan, jobs = make_plan(file, changes, choice, root, folder, results)
    if dry_run:
        estimates = estimate_jobs(jobs, results, device, threads)
        return StudyResult([estimate_table(plan.title, estimates)], estimates=estimates)

    plan.write(folder / PLANS / f"{plan.name}.json")
    write_text(folder / RUNS / ".gitignore", "*\n")  # the rest is small enough to commit
    left = [job for job in jobs if not job.finished(results)]
    log.info(f"{plan.title}: {len(jobs) - len(left)} of {len(jobs)} runs are finished")
    try:
        failed = _work_through(left, runner) if left else {}
    finally:  # an interrupted study leaves the tables of what it has
        tables = write_tables(plan, read_results(folder), folder / TABLES)
    log.info(f"The tables are in {Path(out, TABLES, plan.name)}.md, .csv and .tex")
    return StudyResult(tables, failed)


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int) else list(values)


def _stored_tables(folder: Path, name: str) -> StudyResult:
    if (plan := read_plan(folder, name)) is None:
        others = ", ".join(other.title for other in read_plans(folder))
        raise UserError(f"{folder} has no results of {name}. It has: {others}.")
    return StudyResult(write_tables(plan, read_results(folder), folder / TABLES))


def _work_through(jobs: list[Job], executor: Executor) -> dict[str, str]:
    failed = {}
    with closing(executor.run(jobs)) as outcomes:
        for count, (job, cause) in enumerate(outcomes, 1):
            if cause:
                record_errors(job, {TRAINING: cause})
            results = read_results(job.folder, job.key)
            errors = (results.error(job.key, adapter) for adapter in job.adapters_left(results))
            if error := next(filter(None, errors), None):
                failed[job.label] = error
                log.warning(f"[{count}/{len(jobs)}] {job.label} failed: {error}")
            else:
                log.info(f"[{count}/{len(jobs)}] Finished {job.label}")
    return failed
