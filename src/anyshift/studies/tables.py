"""A study's tables, as text cells, from `results/` alone."""

from collections.abc import Iterator, Sequence
from os import PathLike
from statistics import fmean

from anyshift.studies.lines import (
    Column,
    Line,
    Pairs,
    RunResult,
    overall_columns,
    read_runs,
    section_lines,
    section_runs,
    target_columns,
)
from anyshift.studies.results import Plan, Results, Section, read_plans, read_results
from anyshift.studies.stream_tables import stream_tables
from anyshift.studies.table import Table, points

__all__ = ["RunResult", "Table", "plan_tables", "read_runs", "study_tables"]

MARK = "†"
MAD_COLUMNS = 6


def study_tables(folder: str | PathLike[str]) -> list[Table]:
    """The tables of every study in a folder."""
    results = read_results(folder)
    return [table for plan in read_plans(folder) for table in plan_tables(plan, results)]


def plan_tables(plan: Plan, results: Results) -> list[Table]:
    tables = stream_tables(plan, results)
    for section in (section for section in plan.sections if not section.streams):
        title = f"{plan.title}: {section.label}"
        if not section.targets:
            note = "Its data set was not found."
            tables.append(Table(title, ["benchmark", "test"], [[section.label, "not run"]], [note]))
            continue
        lines = section_lines(plan, section, results)
        runs = list(section_runs(plan, section, results))
        tables.append(_summary(title, plan, lines, runs))
        tables += _grids(title, lines)
        tables += _by_source(title, plan, lines)
        if runs and "mad" in plan.show:
            tables.append(_filter_diversity(title, section, runs))
        if "weight-shift" in plan.show and any(run.weight_shift for run in runs):
            tables.append(_weight_shift(title, runs))
    return tables


def _summary(title: str, plan: Plan, lines: list[Line], runs: list[RunResult]) -> Table:
    section = lines[0].section
    validation, test = overall_columns(section)
    columns = [("method", [x.row.label for x in lines]), ("adapter", [x.adapter for x in lines])]
    if "parameters" in plan.show:
        counts = {run.row: f"{run.parameters / 1e6:.1f}M" for run in runs}
        columns.append(("parameters", [counts.get(line.row.label, "") for line in lines]))
    for column in validation, test:
        columns.append((column.name, [_figure(line, column.pairs) for line in lines]))
        columns.append(("published", [_published(line, column) for line in lines]))
    columns += _comparison(plan, lines, test.pairs)
    notes = ["Accuracy in percent: mean over sources and targets ± mean deviation over seeds."]
    if any(line.baseline for line in lines):
        notes.append(f"The gain over {plan.baseline} is paired by seed, with its 95% interval.")
    notes += _unlike_adapters(plan, lines) + section.notes + _mark_note(section, columns)
    for line in lines:
        notes += [f"{line.row.label} failed: {error}" for error in line.progress(test.pairs)[2][:1]]
    return _table(title, columns, list(dict.fromkeys(notes)))


def _by_source(title: str, plan: Plan, lines: list[Line]) -> Iterator[Table]:
    section = lines[0].section
    if len(overall_columns(section)[1].pairs) == 1:
        return
    for task, targets in section.targets.items():
        pairs = [(task, target) for target in targets]
        if not (shown := [line for line in lines if any(line.accuracies(pairs))]):
            continue
        for by_family in (True, False) if section.families else (False,):
            columns = [
                ("method", [line.row.label for line in shown]),
                ("adapter", [line.adapter for line in shown]),
            ]
            for column in target_columns(section, task, by_family=by_family):
                columns.append((column.target, [_beside(line, column) for line in shown]))
            if len(section.targets) > 1:
                if len(targets) > 1:
                    columns.append(("mean", [_figure(line, pairs) for line in shown]))
                columns += _comparison(plan, shown, pairs)
            part = "by family" if by_family else "by target"
            part = f"trained on {task}" if len(section.targets) > 1 else part
            notes = _unlike_adapters(plan, shown) if len(section.targets) > 1 else []
            yield _table(f"{title}, {part}", columns, notes + _bracket_notes(section, columns))


def _grids(title: str, lines: list[Line]) -> Iterator[Table]:
    """A matrix for each grid over two settings, under each adapter."""
    grids: dict[tuple[str, ...], dict[tuple[str, ...], Line]] = {}
    for line in lines:
        if len(point := line.row.point) == 2:
            cells = grids.setdefault((line.row.method, line.adapter, *point), {})
            cells[tuple(map(str, point.values()))] = line
    section = lines[0].section
    test = overall_columns(section)[1]
    for (method, adapter, down, across), cells in grids.items():
        ys, xs = (list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
        columns = [(f"{down} (rows), {across}", ys)]
        for x in xs:
            columns.append((x, [_beside(cells[y, x], test) if (y, x) in cells else "" for y in ys]))
        notes = _bracket_notes(section, columns)
        yield _table(f"{title}, {method} with adapter {adapter}", columns, notes, labels=1)


def _filter_diversity(title: str, section: Section, runs: list[RunResult]) -> Table:
    last = max(len(run.metrics) for run in runs)
    steps = range(MAD_COLUMNS)
    epochs = sorted({1 + round(step * (last - 1) / (MAD_COLUMNS - 1)) for step in steps})
    tasks = [task for task in section.targets if any(run.task == task for run in runs)]

    def cell(label: str, epoch: int) -> str:
        ours = [run for run in runs if run.row == label and len(run.metrics) >= epoch]
        values = [[r.metrics[epoch - 1]["mad"] for r in ours if r.task == task] for task in tasks]
        return f"{sum(map(fmean, values)):.3f}" if all(values) else "not run"

    rows = [[row.label, *(cell(row.label, epoch) for epoch in epochs)] for row in section.rows]
    note = f"Mean over seeds, summed over layers and over the sources {', '.join(tasks)}."
    header = ["method", *(f"epoch {epoch}" for epoch in epochs)]
    return Table(f"{title}, filter diversity (MAD)", header, rows, [note], labels=1)


def _weight_shift(title: str, runs: list[RunResult]) -> Table:
    rows = [
        [run.row, run.task, str(run.seed), images, *(f"{value:.4f}" for value in values)]
        for run in runs
        for images, values in run.weight_shift.items()
    ]
    width = max(map(len, rows))
    header = ["method", "source", "seed", "images", *(f"branch {m}" for m in range(1, width - 3))]
    note = "Each branch's mean activation. Seeds stay apart, as their branches do not correspond."
    rows = [row + [""] * (width - len(row)) for row in rows]
    return Table(f"{title}, weight shift", header, rows, [note], labels=4)


Columns = Sequence[tuple[str, list[str]]]


def _table(title: str, columns: Columns, notes: list[str], labels: int = 2) -> Table:
    kept = [(name, cells) for name, cells in columns if any(cells)]
    rows = [list(row) for row in zip(*(cells for _, cells in kept), strict=True)]
    return Table(title, [name for name, _ in kept], rows, notes, labels)


def _comparison(plan: Plan, lines: list[Line], pairs: Pairs) -> Columns:
    gains, counts = [], []
    for line in lines:
        gain = line.difference(pairs)
        gains.append(points(gain.value, gain.interval) if gain else "")
        done, total, errors = line.progress(pairs)
        counts.append(f"{done}/{total}" + (f", {len(errors)} failed" if errors else ""))
    return [(f"gain over {plan.baseline}", gains), ("runs", counts)]


def _unlike_adapters(plan: Plan, lines: list[Line]) -> list[str]:
    """Such a gain is not the method's alone."""
    unlike = [x for x in lines if x.baseline and x.baseline.adapter != x.adapter]
    if not unlike or not (baseline := unlike[0].baseline):
        return []
    names = ", ".join(f"{line.row.label} with {line.adapter}" for line in unlike)
    return [
        f"These gains include the adapter's, as they are over {plan.baseline} with "
        f"{baseline.adapter}: {names}."
    ]


def _figure(line: Line, pairs: Pairs) -> str:
    if mean := line.mean(pairs):
        spread = "" if mean.spread is None else f" ± {100 * mean.spread:.1f}"
        return f"{100 * mean.value:.1f}{spread}"
    if not all(target in line.section.tests[task][line.adapter] for task, target in pairs):
        return ""
    if line.progress(pairs)[2]:
        return "failed"
    return "incomplete" if any(line.accuracies(pairs)) else "not run"


def _published(line: Line, column: Column) -> str:
    figure = line.published(column)
    return figure + MARK if figure and line.section.differs else figure


def _beside(line: Line, column: Column) -> str:
    ours, published = _figure(line, column.pairs), _published(line, column)
    return f"{ours} ({published})" if published else ours


def _mark_note(section: Section, columns: Columns) -> list[str]:
    if not any(MARK in cell for _, cells in columns for cell in cells):
        return []
    return [f"{MARK} Published under another protocol. Here: {'; '.join(section.differs)}."]


def _bracket_notes(section: Section, columns: Columns) -> list[str]:
    figures = [cell for name, cells in columns if name != "method" for cell in cells]
    if not any(cell.endswith(")") for cell in figures):
        return []
    return ["Published figures are in brackets.", *_mark_note(section, columns)]
