"""The tables of a study of streams: a line for each stream and a column for each adapter."""

from collections.abc import Iterator
from typing import Any

from anyshift.studies.results import Plan, Results
from anyshift.studies.stream_lines import Figure, Grid, share_kept, stream_grids
from anyshift.studies.streams import LABELS
from anyshift.studies.table import Table, points

CSV_HEADER = (
    *("benchmark", "group", "row", "stream", "adapter", "accuracy"),
    *("gain", "gain_low", "gain_high", "share_of_ttbn_gain", "absent"),
)


def stream_tables(plan: Plan, results: Results) -> list[Table]:
    grids = stream_grids(plan, results)
    several = len({grid.row for grid in grids}) > 1
    return [_table(plan, grid, several) for grid in grids]


def csv_rows(plan: Plan, results: Results) -> Iterator[list[Any]]:
    """Fractions, unrounded."""
    for grid in stream_grids(plan, results):
        for stream, line in grid.figures.items():
            for adapter, figure in line.items():
                gain = figure.gain
                yield [
                    *(grid.benchmark, grid.group, grid.row, stream, adapter, figure.accuracy),
                    gain and gain.value,
                    *((gain and gain.interval) or (None, None)),
                    *(share_kept(grid, stream, adapter), figure.absence),
                ]


def _table(plan: Plan, grid: Grid, name_row: bool) -> Table:
    title = f"{plan.title}: {grid.benchmark}" + (f" ({grid.group})" if grid.group else "")
    adapters = list(next(iter(grid.figures.values())))
    rows = [
        [LABELS.get(stream, stream), *map(_cell, line.values())]
        for stream, line in grid.figures.items()
    ]
    for stream in (name for name in ("shuffled", "folder") if name in grid.figures):
        shares = [share_kept(grid, stream, adapter) for adapter in adapters]
        if any(cells := ["" if share is None else f"{share:.0%}" for share in shares]):
            rows.append([f"share of ttbn's gain: {LABELS.get(stream, stream)}", *cells])
    title += f", {grid.row}" if name_row else ""
    return Table(title, ["stream", *adapters], rows, _notes(grid), labels=1)


def _cell(figure: Figure) -> str:
    if figure.accuracy is None:
        return figure.absence
    gain = f" ({points(figure.gain.value, figure.gain.interval)})" if figure.gain else ""
    return f"{100 * figure.accuracy:.1f}{gain}"


def _notes(grid: Grid) -> list[str]:
    if grid.parts:
        return [f"The unweighted mean of: {'; '.join(grid.parts)}."]
    plan = grid.streams
    limit = f", at most {plan.limit:,} images a target" if plan.limit else ""
    notes = [
        f"{grid.row}'s accuracy in percent: mean over targets and stream seeds "
        f"({', '.join(map(str, plan.seeds))}); batches of {plan.batch_size}{limit}.",
        "In brackets, the gain over none and its 95% interval, paired and clustered by image. "
        "It holds for these models and orders.",
    ]
    if "folder" in grid.figures:
        notes.append("To an adapter that does not survey, a whole folder is a shuffled stream.")
    for stream, line in grid.figures.items():
        for adapter, figure in line.items():
            who = f"{adapter} failed" if figure.absence == "failed" else f"Refused, {stream}"
            notes += [f"{who}: {figure.cause}"] if figure.cause else []
    return list(dict.fromkeys(notes))
