"""A plan joined with its results: the lines of its tables, and its finished runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from anyshift.studies.results import (
    RUNS,
    SOURCE,
    VALIDATION,
    Plan,
    Results,
    Row,
    Score,
    Section,
    read_plans,
    read_results,
)
from anyshift.studies.statistics import Difference, Mean, aggregate, paired_difference

Pairs = Sequence[tuple[str, str]]  # of a task and a target


@dataclass(frozen=True)
class Column:
    """The pairs that one figure averages. `name` also finds the published figure."""

    name: str
    pairs: Pairs
    task: str = ""
    target: str = ""


def overall_columns(section: Section) -> tuple[Column, Column]:
    """Source validation and test accuracy, over all tasks."""
    held_out = [(task, VALIDATION) for task in section.targets]
    tested = [(task, target) for task, targets in section.targets.items() for target in targets]
    return Column("validation", held_out, target=VALIDATION), Column("test", tested)


def target_columns(section: Section, task: str, *, by_family: bool = False) -> list[Column]:
    groups: dict[str, list[tuple[str, str]]] = {}
    for target in section.targets[task]:
        name = section.families.get(target, target) if by_family else target
        groups.setdefault(name, []).append((task, target))
    return [Column(f"{task} > {name}", pairs, task, name) for name, pairs in groups.items()]


@dataclass(frozen=True)
class Line:
    """A row under one of its adapters."""

    section: Section
    row: Row
    adapter: str
    results: Results
    baseline: "Line | None" = None

    def score(self, task: str, target: str, seed: int) -> Score | None:
        test = self.section.tests[task][self.adapter].get(target, "")
        return self.results.score(self.row.runs[task][seed], test)

    def accuracies(self, pairs: Pairs) -> list[dict[int, float]]:
        return [
            {s: score.accuracy for s in self.row.runs[task] if (score := self.score(task, name, s))}
            for task, name in pairs
        ]

    def mean(self, pairs: Pairs) -> Mean | None:
        return aggregate(self.accuracies(pairs))

    def difference(self, pairs: Pairs) -> Difference | None:
        if self.baseline is None:
            return None
        return paired_difference(self.accuracies(pairs), self.baseline.accuracies(pairs))

    def published(self, column: Column) -> str:
        return self.row.published.get(self.adapter, {}).get(column.name, "")

    def progress(self, pairs: Pairs) -> tuple[int, int, list[str]]:
        """How many of the runs behind `pairs` are scored, out of how many; and their errors."""
        done, total, errors = 0, 0, []
        for task in dict.fromkeys(task for task, _ in pairs):
            for seed, key in self.row.runs[task].items():
                total += 1
                if all(self.score(task, target, seed) for name, target in pairs if name == task):
                    done += 1
                elif error := self.results.error(key, self.adapter):
                    errors.append(error)
        return done, total, errors


def section_lines(plan: Plan, section: Section, results: Results) -> list[Line]:
    """Each is compared with the baseline under the same adapter, or else under its first."""
    base = next((row for row in section.rows if row.label == plan.baseline), None)
    lines = []
    for row in section.rows:
        for adapter in row.adapters:
            baseline = None
            if base is not None and row is not base:
                shared = adapter if adapter in base.adapters else base.adapters[0]
                baseline = Line(section, base, shared, results)
            lines.append(Line(section, row, adapter, results, baseline))
    return lines


@dataclass(frozen=True)
class RunResult:
    """A finished run in its place in a study. Studies that share a run each list it."""

    study: str  # its title
    benchmark: str
    row: str
    method: str
    task: str
    seed: int
    folder: Path  # of the weights; it is absent where only the results were copied
    parameters: int
    metrics: list[dict[str, Any]]  # a line for each epoch, with "mad"
    accuracy: dict[str, dict[str, float]]  # adapter → `VALIDATION` or a target → fraction
    weight_shift: dict[str, list[float]]
    """`SOURCE`, `VALIDATION`, then each target → each branch's mean activation; or empty."""


def read_runs(folder: str | PathLike[str]) -> list[RunResult]:
    """The finished runs of every study in a folder, from `results/` alone."""
    results = read_results(folder)
    return [
        run
        for plan in read_plans(folder)
        for section in plan.sections
        for run in section_runs(plan, section, results, Path(folder))
    ]


def section_runs(
    plan: Plan, section: Section, results: Results, folder: Path = Path()
) -> Iterator[RunResult]:
    for row in section.rows:
        for task, keys in row.runs.items():
            for seed, key in keys.items():
                if (training := results.trainings.get(key)) is None:
                    continue
                accuracy: dict[str, dict[str, float]] = {}
                shift = {SOURCE: training.branches} if training.branches else {}
                for adapter in row.adapters:
                    for target, test in section.tests[task][adapter].items():
                        if score := results.score(key, test):
                            accuracy.setdefault(adapter, {})[target] = score.accuracy
                            shift |= {target: score.branches} if score.branches else {}
                place = (plan.title, section.label, row.label, row.method, task, seed)
                facts = (training.parameters, training.metrics, accuracy, shift)
                yield RunResult(*place, folder / RUNS / key, *facts)
