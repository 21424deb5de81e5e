"""Turning a study file into the plan of its tables, and into the jobs that would fill them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.core.errors import UserError
from anyshift.core.settings import flatten, merge
from anyshift.datasets import BENCHMARKS, Benchmark, BenchmarkTask
from anyshift.datasets.folders import Folders
from anyshift.studies import grid
from anyshift.studies.grid import ResolvedRow, Selection, among, check_names
from anyshift.studies.images import ImageRef, describe_tasks
from anyshift.studies.jobs import Job
from anyshift.studies.plan import UNADAPTED, Pass, SectionPlan, StreamPlan, StudyPlan
from anyshift.studies.protocols import KeyIndex, Protocol, scoring_protocol, weights_name
from anyshift.studies.published import read_published
from anyshift.studies.results import SOURCE, VALIDATION, Results, digest
from anyshift.studies.scoring import Test
from anyshift.studies.spec import BenchmarkSpec, StudyFile, StudySpec

log = logging.getLogger(__name__)

POOL = 10  # a skewed stream draws on this many times a target's limit, or it would be very short


def plan_name(file: StudyFile, changes: Mapping[str, Any]) -> str:
    """A study with changed settings has its own tables, beside those of the study as written."""
    variant = digest(_describe(changes))[:8] if changes else None
    return "-".join(filter(None, [file.name, file.scale, variant]))


def make_plan(
    file: StudyFile,
    changes: Mapping[str, Any],
    selection: Selection,
    roots: Sequence[Path],
    folder: Path,
    results: Results,
    stored: StudyPlan | None = None,
) -> tuple[StudyPlan, list[Job]]:
    """Return the whole study's plan, and a job for each selected run, finished or not."""
    name = plan_name(file, changes)
    stored = stored or StudyPlan(name=name, title="", sections=[])
    try:
        spec, added = grid.extend_study(file.spec, selection, stored.added)
        _check_names(spec, selection)
        planner = _Planner(spec, changes, selection, roots, folder, KeyIndex(results.protocols))
        sections = planner.sections({section.label: section for section in stored.sections})
    except UserError as error:
        raise UserError(f"{file.where}: {error}") from None
    sections = [_with_imported_rows(section, stored) for section in sections]
    remarks = ([f"{file.scale} scale"] if file.scale else []) + _describe(changes)
    title = file.name + (f" ({', '.join(remarks)})" if remarks else "")
    erm = (row.points()[0][0] for row in spec.rows if grid.method_name(row.method) == "erm")
    baseline = spec.baseline or next(erm, None)
    plan = StudyPlan(
        name=name, title=title, baseline=baseline, show=[*spec.show], added=added, sections=sections
    )
    # Jobs go seed by seed, so that a study that is cut short has whole tables with fewer seeds.
    return plan, sorted(planner.jobs.values(), key=lambda job: job.settings["seed"])


def _with_imported_rows(section: SectionPlan, stored: StudyPlan) -> SectionPlan:
    """Keep the stored rows of `module:Class` methods that this command does not name."""
    old = next((one for one in stored.sections if one.label == section.label), section)
    planned = {row.label: row for row in section.rows}
    left = [row for row in old.rows if ":" in row.method and row.label not in planned]
    same = all(row == planned[row.label] for row in old.rows if row.label in planned)
    if same and old.model_dump(exclude={"rows"}) == section.model_dump(exclude={"rows"}):
        return section.model_copy(update={"rows": section.rows + left})
    for row in left:
        log.warning(f"The study has changed. To have it in the tables, add --method {row.method}.")
    return section


def _check_names(spec: StudySpec, selection: Selection) -> None:
    titles = [entry.title for entry in spec.benchmarks]
    labels = [label for row in spec.rows for label, _ in row.points()]
    grid.refuse_repeats("benchmarks", titles)
    check_names("benchmark", selection.benchmarks, titles + [e.name for e in spec.benchmarks])
    check_names("benchmark", [name for row in spec.rows for name in row.only or ()], titles)
    check_names("row", selection.rows, labels + [row.label or row.method for row in spec.rows])
    check_names("row", [] if spec.baseline is None else [spec.baseline], labels)
    if selection.streams and not spec.streams:
        raise UserError("It has no `streams` to choose from.")
    check_names("stream", selection.streams, spec.streams)


@dataclass
class _Planner:
    spec: StudySpec
    changes: Mapping[str, Any]
    selection: Selection
    roots: Sequence[Path]
    folder: Path
    keys: KeyIndex
    jobs: dict[str, Job] = field(default_factory=dict)

    def sections(self, stored: Mapping[str, SectionPlan]) -> list[SectionPlan]:
        """Plan each benchmark. One whose data set is absent keeps its `stored` plan."""
        sections, absent = [], []
        for entry in self.spec.benchmarks:
            rows = grid.resolve_rows(self.spec, entry, self.changes, self.selection)
            if len(self.roots) > 1:
                entry = self.with_all_roots(entry)
            benchmark = BENCHMARKS[entry.name](next(iter(self.roots), None), entry.options)
            if isinstance(benchmark, Folders):
                self.check_own_folders(benchmark)
            try:
                tasks = benchmark.tasks()
            except UserError as error:
                absent += [error] if self.selection.takes_benchmark(entry) else []
                sections.append(stored.get(entry.title) or SectionPlan(label=entry.title))
            else:
                sections.append(self.section(entry, rows, benchmark, tasks))
        if not absent:
            check_names("source", self.selection.sources, [t for s in sections for t in s.targets])
        if not self.jobs:
            raise absent[0] if absent else UserError("No run fits all of the options given.")
        for missing in absent:
            log.warning(f"Leaving out a benchmark. {missing}")
        return sections

    def with_all_roots(self, entry: BenchmarkSpec) -> BenchmarkSpec:
        if entry.name != Folders.name or {"folder", "folders"} & entry.options.keys():
            raise UserError(
                f"'{entry.title}' is read from one data root, so give --data only once."
            )
        folders = [str(root) for root in self.roots]
        return entry.model_copy(update={"options": entry.options | {"folders": folders}})

    def check_own_folders(self, benchmark: Folders) -> None:
        if not self.roots and not {"folder", "folders"} & benchmark.settings.model_fields_set:
            raise UserError("Name your folder of <domain>/<class>/ folders with --data.")
        for images in benchmark.folders:
            if self.folder.resolve().is_relative_to(images.resolve()):
                raise UserError(
                    f"{self.folder} would be taken for a domain. Put it outside {images}."
                )

    def section(
        self,
        entry: BenchmarkSpec,
        rows: list[ResolvedRow],
        benchmark: Benchmark,
        tasks: list[BenchmarkTask],
    ) -> SectionPlan:
        spec, targets = self.spec, _targets(entry, tasks)
        about = describe_tasks(benchmark, [task for task in tasks if task.name in targets])
        limit = spec.target_limit or entry.target_limit

        def ref(task: str, part: str, limit: int | None) -> ImageRef:
            place = entry.name, benchmark.root, entry.options, task, part
            return ImageRef(*place, limit, about[task][part])

        settings = merge(entry.settings, spec.settings, self.changes)
        names = dict.fromkeys(name for row in rows for name in row.plan.adapters)
        adapters = {name: scoring_protocol(name, settings.get(name, {})) for name in names}
        images = {task: [ref(task, name, limit) for name in targets[task]] for task in targets}
        for task, refs in images.items():
            refs.insert(0, ref(task, VALIDATION, limit if spec.streams else None))
        streams = self.stream_plan(adapters, images, limit) if spec.streams else None
        tests = {task: list(self.tests(adapters, images[task], streams)) for task in targets}
        for row, task in product(rows, targets):
            source = ref(task, SOURCE, spec.source_limit or entry.source_limit)
            row.plan.runs[task] = self.runs(entry, row, source, tests[task])
        published = read_published(entry.published)
        limits = spec.model_dump(include={"source_limit", "target_limit"}, exclude_none=True)
        changed = _describe(merge(spec.settings, limits, self.changes))
        return SectionPlan(
            label=entry.title,
            targets=targets,
            families=dict(tasks[0].families),
            tests={task: _by_target([] if streams else tests[task], names) for task in targets},
            rows=[row.plan for row in rows],
            differs=[*entry.differs, *published.departures(tasks[0].protocol), *changed],
            notes=published.notes,
            group=entry.group,
            streams=streams,
        )

    def stream_plan(
        self, adapters: dict[str, Protocol], images: dict[str, list[ImageRef]], limit: int | None
    ) -> StreamPlan:
        return StreamPlan(
            names=list(dict.fromkeys(self.spec.streams)),
            seeds=list(dict.fromkeys(self.spec.stream_seeds)),
            batch_size=self.spec.test_batch_size,
            limit=limit,
            adapters={name: self.keys.key(protocol) for name, protocol in adapters.items()},
            surveyors=[name for name in adapters if ADAPTERS[name].survey is not Adapter.survey],
            images={task: {r.part: r.key for r in refs} for task, refs in images.items()},
            pools={task: {r.part: r.key for r in _pools(refs)} for task, refs in images.items()},
        )

    def tests(
        self, adapters: dict[str, Protocol], images: list[ImageRef], streams: StreamPlan | None
    ) -> Iterator[Test]:
        """Yield the tests on one task. Streams that share a pass each yield it."""
        if streams is None:
            order, batch_size = self.spec.order, self.spec.test_batch_size
            for (adapter, protocol), ref in product(adapters.items(), images):
                values = protocol.values | {"order": order, "batch_size": batch_size} | ref.protocol
                key = self.keys.key(protocol._replace(values=values))
                yield Test(key, adapter, values, Pass(order, batch_size, None, (ref.key,)), (ref,))
            return
        refs = {ref.key: ref for ref in images + _pools(images)}
        names = [name for name in streams.names if among(name, self.selection.streams)]
        # Tests go stream by stream, so that a study that is cut short has whole lines.
        for (adapter, protocol), stream in product(adapters.items(), names):
            for key, feed in streams.passes(images[0].task, adapter, stream):
                fed = tuple(refs[name] for name in feed.images)
                yield Test(key, adapter, protocol.values, feed, fed, streams.adapters[adapter])

    def runs(
        self, entry: BenchmarkSpec, row: ResolvedRow, source: ImageRef, tests: list[Test]
    ) -> dict[int, str]:
        """Return the key of each seed's run. Selected runs become jobs, one for each key."""
        if selected := row.adapters and among(source.task, self.selection.sources):
            row.check_backbone()
        adapters = row.adapters + ([UNADAPTED] if self.spec.streams else [])  # gains are over it
        keys = {}
        for seed in self.spec.seeds:
            protocol = row.protocol.for_run(seed, source.about, source.limit)
            keys[seed] = key = self.keys.key(protocol)
            if selected and among(seed, self.selection.seeds):
                label = f"{row.plan.label} on {entry.title} ({source.task}), seed {seed}"
                settings = row.settings.to_dict() | {"seed": seed}
                job = Job(key, label, self.folder, settings, source, protocol.values)
                wanted = {test.key: test for test in tests if test.adapter in adapters}
                self.jobs.setdefault(key, job).tests.update(wanted)
        return keys


def _by_target(tests: list[Test], adapters: Iterable[str]) -> dict[str, dict[str, str]]:
    return {a: {t.images[0].part: t.key for t in tests if t.adapter == a} for a in adapters}


def _pools(images: list[ImageRef]) -> list[ImageRef]:
    """Return the larger samples of the targets that skewed streams are drawn from."""
    return [replace(r, limit=r.limit and POOL * r.limit) for r in images if r.part != VALIDATION]


def _targets(entry: BenchmarkSpec, tasks: list[BenchmarkTask]) -> dict[str, list[str]]:
    check_names("source", entry.sources or (), [task.name for task in tasks])
    tasks = [task for task in tasks if among(task.name, entry.sources or ())]
    check_names("target", entry.targets or (), [name for task in tasks for name in task.targets])
    targets = {t.name: [n for n in t.targets if among(n, entry.targets or ())] for t in tasks}
    return {task: names for task, names in targets.items() if names}


def _describe(settings: Mapping[str, Any]) -> list[str]:
    flat = flatten(settings)
    if "weights" in flat:  # a path belongs to one machine
        flat["weights"] = weights_name(str(flat["weights"]))[:19]
    return [f"{key}={value}" for key, value in sorted(flat.items())]
