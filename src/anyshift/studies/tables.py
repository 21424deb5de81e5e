"""Laying a study's cells out as tables of text, from `results/` alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from statistics import fmean
from typing import Any

from anyshift.core.tables import Tabular
from anyshift.studies import aggregate
from anyshift.studies.aggregate import Cell, Line, RunResult, StreamMatrix
from anyshift.studies.plan import SectionPlan, StudyPlan, read_plans
from anyshift.studies.results import VALIDATION, Results, read_results
from anyshift.studies.statistics import Gain

STREAM_LABELS = {"single": "one at a time", "no-shift": "no shift", "folder": "whole folder"}
MARK = "†"
MAD_COLUMNS = 6

Columns = Sequence[tuple[str, list[str]]]  # each column's heading and cells


@dataclass(frozen=True)
class ResultTable(Tabular):
    """A table is plain text, never markup. Its first `labels` columns hold names, not figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    labels: int = 2

    def _rows(self) -> Iterator[dict[str, Any]]:
        # A heading such as `published` may follow several others.
        names = [
            f"{self.header[at - 1]}, {name}" if self.header.count(name) > 1 else name
            for at, name in enumerate(self.header)
        ]
        return (dict(zip(names, row, strict=True)) for row in self.rows)


def study_tables(folder: str | PathLike[str]) -> list[ResultTable]:
    """Build the tables of every study in a folder."""
    results = read_results(folder)
    return [table for plan in read_plans(folder) for table in plan_tables(plan, results)]


def plan_tables(plan: StudyPlan, results: Results) -> list[ResultTable]:
    matrices = aggregate.stream_matrices(plan, results)
    name_rows = len({matrix.row for matrix in matrices}) > 1
    tables = [_stream_table(plan, matrix, name_rows) for matrix in matrices]
    for section in (section for section in plan.sections if not section.streams):
        title = f"{plan.title}: {section.label}"
        if not section.targets:
            columns = [("benchmark", [section.label]), ("test", ["not run"])]
            tables.append(_table(title, columns, ["Its data set was not found."]))
            continue
        lines = aggregate.section_lines(plan, section, results)
        runs = list(aggregate.section_runs(plan, section, results))
        tables.append(_summary(title, plan, lines, runs))
        tables += _grids(title, lines)
        tables += _by_source(title, plan, lines)
        if runs and "mad" in plan.show:
            tables.append(_filter_diversity(title, section, runs))
        if "weight-shift" in plan.show and any(run.weight_shift for run in runs):
            tables.append(_weight_shift(title, runs))
    return tables


def _summary(title: str, plan: StudyPlan, lines: list[Line], runs: list[RunResult]) -> ResultTable:
    section, columns = lines[0].section, _names(lines)
    if "parameters" in plan.show:
        counts = {run.row: f"{run.parameters / 1e6:.1f}M" for run in runs}
        columns.append(("parameters", [counts.get(line.row.label, "") for line in lines]))
    for name, column in ("validation", VALIDATION), ("test", ""):
        columns.append((name, [format_cell(line.cell("", column)) for line in lines]))
        columns.append(("published", [_published(line, "", column) for line in lines]))
    columns += _comparison(plan, lines, "")
    notes = ["Accuracy in percent: mean over sources and targets ± mean deviation over seeds."]
    if any(line.baseline for line in lines):
        notes.append(f"The gain over {plan.baseline} is paired by seed, with its 95% interval.")
    notes += _unlike_adapters(plan, lines) + section.notes + _published_notes(section, columns)
    notes += [f"{x.row.label} failed: {cause}" for x in lines if (cause := x.cell().cause)]
    return _table(title, columns, notes)


def _by_source(title: str, plan: StudyPlan, lines: list[Line]) -> Iterator[ResultTable]:
    """Yield a table of each source's targets, and before it one of their families."""
    section = lines[0].section
    for task, targets in section.targets.items():
        shown = [line for line in lines if any(line.accuracies(task))]
        if not shown or len(section.targets) == len(targets) == 1:
            continue
        for by_family in (True, False) if section.families else (False,):
            part, columns, notes = "by family" if by_family else "by target", _names(shown), []
            for name in section.columns(task, by_family):
                columns.append((name, [_beside(line, task, name) for line in shown]))
            if len(section.targets) > 1:
                if len(targets) > 1:
                    columns.append(("mean", [format_cell(line.cell(task)) for line in shown]))
                columns += _comparison(plan, shown, task)
                part, notes = f"trained on {task}", _unlike_adapters(plan, shown)
            yield _table(f"{title}, {part}", columns, notes + _published_notes(section, columns))


def _grids(title: str, lines: list[Line]) -> Iterator[ResultTable]:
    """Yield a matrix for each grid over two settings, under each adapter."""
    grids: dict[tuple[str, ...], dict[tuple[str, ...], Line]] = {}
    for line in lines:
        if len(point := line.row.point) == 2:
            cells = grids.setdefault((line.row.method, line.adapter, *point), {})
            cells[tuple(map(str, point.values()))] = line
    for (method, adapter, down, across), cells in grids.items():
        ys, xs = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
        columns = [(f"{down} (rows), {across}", ys)]
        for x in xs:
            columns.append((x, [_beside(cells[y, x]) if (y, x) in cells else "" for y in ys]))
        notes = _published_notes(lines[0].section, columns)
        yield _table(f"{title}, {method} with adapter {adapter}", columns, notes, labels=1)


def _filter_diversity(title: str, section: SectionPlan, runs: list[RunResult]) -> ResultTable:
    last = max(len(run.metrics) for run in runs)
    steps = range(MAD_COLUMNS)
    epochs = sorted({1 + round(step * (last - 1) / (MAD_COLUMNS - 1)) for step in steps})
    tasks = [task for task in section.targets if any(run.task == task for run in runs)]

    def cell(label: str, epoch: int) -> str:
        lines = [(r.task, x) for r in runs if r.row == label for x in r.metrics[epoch - 1 : epoch]]
        found = [(task, x["mad"]) for task, x in lines if isinstance(x.get("mad"), int | float)]
        values = [[mad for name, mad in found if name == task] for task in tasks]
        return f"{sum(map(fmean, values)):.3f}" if all(values) else "not run"

    rows = [[row.label, *(cell(row.label, epoch) for epoch in epochs)] for row in section.rows]
    note = f"Mean over seeds, summed over layers and over the sources {', '.join(tasks)}."
    header = ["method", *(f"epoch {epoch}" for epoch in epochs)]
    return ResultTable(f"{title}, filter diversity (MAD)", header, rows, [note], labels=1)


def _weight_shift(title: str, runs: list[RunResult]) -> ResultTable:
    rows = [
        [run.row, run.task, str(run.seed), images, *(f"{value:.4f}" for value in values)]
        for run in runs
        for images, values in run.weight_shift.items()
    ]
    width = max(map(len, rows))
    header = ["method", "source", "seed", "images", *(f"branch {m}" for m in range(1, width - 3))]
    note = "Each branch's mean activation. Seeds stay apart, as their branches do not correspond."
    rows = [row + [""] * (width - len(row)) for row in rows]
    return ResultTable(f"{title}, weight shift", header, rows, [note], labels=4)


def _stream_table(plan: StudyPlan, matrix: StreamMatrix, name_row: bool) -> ResultTable:
    """Build a table with a line for each stream and a column for each adapter."""
    title = f"{plan.title}: {matrix.benchmark}" + (f" ({matrix.group})" if matrix.group else "")
    title += f", {matrix.row}" if name_row else ""
    adapters = list(next(iter(matrix.cells.values())))
    rows = [
        [
            STREAM_LABELS.get(stream, stream),
            *(format_cell(cell, gain=True) for cell in line.values()),
        ]
        for stream, line in matrix.cells.items()
    ]
    for stream in (name for name in ("shuffled", "folder") if name in matrix.cells):
        shares = [matrix.share_of_ttbn_gain(stream, adapter) for adapter in adapters]
        if any(cells := ["" if share is None else f"{share:.0%}" for share in shares]):
            rows.append([f"share of ttbn's gain: {STREAM_LABELS.get(stream, stream)}", *cells])
    return ResultTable(title, ["stream", *adapters], rows, _stream_notes(matrix), labels=1)


def _stream_notes(matrix: StreamMatrix) -> list[str]:
    if matrix.parts:
        return [f"The unweighted mean of: {'; '.join(matrix.parts)}."]
    plan = matrix.plan
    limit = f", at most {plan.limit:,} images a target" if plan.limit else ""
    notes = [
        f"{matrix.row}'s accuracy in percent: mean over targets and stream seeds "
        f"({', '.join(map(str, plan.seeds))}); batches of {plan.batch_size}{limit}.",
        "In brackets, the gain over none and its 95% interval, paired and clustered by image. "
        "It holds for these models and orders.",
    ]
    if "folder" in matrix.cells:
        notes.append("To an adapter that does not survey, a whole folder is a shuffled stream.")
    for stream, line in matrix.cells.items():
        for adapter, cell in line.items():
            who = f"{adapter} failed" if cell.absence == "failed" else f"Refused, {stream}"
            notes += [f"{who}: {cell.cause}"] if cell.cause else []
    return list(dict.fromkeys(notes))


def format_cell(cell: Cell, *, gain: bool = False) -> str:
    """Write a cell in percent, as `52.0 ± 1.9` or with its gain, or else say why it is empty."""
    if cell.accuracy is None:
        return cell.absence
    text = f"{100 * cell.accuracy:.1f}"
    text += "" if cell.spread is None else f" ± {100 * cell.spread:.1f}"
    return f"{text} ({format_gain(cell.gain)})" if gain and cell.gain else text


def format_gain(gain: Gain | None) -> str:
    """Write a gain in percentage points, as `+1.2 [-0.3, +2.7]`."""
    if gain is None:
        return ""
    bounds = ", ".join(f"{100 * bound:+z.1f}" for bound in gain.interval or ())
    return f"{100 * gain.value:+z.1f}" + (f" [{bounds}]" if bounds else "")


def _table(title: str, columns: Columns, notes: list[str], labels: int = 2) -> ResultTable:
    kept = [(name, cells) for name, cells in columns if any(cells)]
    rows = [list(row) for row in zip(*(cells for _, cells in kept), strict=True)]
    return ResultTable(title, [name for name, _ in kept], rows, list(dict.fromkeys(notes)), labels)


def _names(lines: list[Line]) -> list[tuple[str, list[str]]]:
    return [("method", [x.row.label for x in lines]), ("adapter", [x.adapter for x in lines])]


def _comparison(plan: StudyPlan, lines: list[Line], task: str) -> Columns:
    cells = [line.cell(task) for line in lines]
    runs = [f"{c.done}/{c.planned}" + (f", {c.failed} failed" if c.failed else "") for c in cells]
    return [(f"gain over {plan.baseline}", [format_gain(c.gain) for c in cells]), ("runs", runs)]


def _unlike_adapters(plan: StudyPlan, lines: list[Line]) -> list[str]:
    """Name the lines whose gain is not the method's alone, as their baseline's adapter differs."""
    unlike = [x for x in lines if x.baseline and x.baseline.adapter != x.adapter]
    if not unlike or not (baseline := unlike[0].baseline):
        return []
    names = ", ".join(f"{line.row.label} with {line.adapter}" for line in unlike)
    over = f"{plan.baseline} with {baseline.adapter}"
    return [f"These gains include the adapter's, as they are over {over}: {names}."]


def _published(line: Line, task: str, column: str) -> str:
    figure = line.published(task, column)
    return figure + MARK if figure and line.section.differs else figure


def _beside(line: Line, task: str = "", column: str = "") -> str:
    ours, published = format_cell(line.cell(task, column)), _published(line, task, column)
    return f"{ours} ({published})" if published else ours


def _published_notes(section: SectionPlan, columns: Columns) -> list[str]:
    figures = [cell for name, cells in columns if name != "method" for cell in cells]
    notes = ["Published figures are in brackets."] if any(c.endswith(")") for c in figures) else []
    if any(MARK in cell for cell in figures):
        notes += [f"{MARK} Published under another protocol. Here: {'; '.join(section.differs)}."]
    return notes
