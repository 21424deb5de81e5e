"""A study of streams joined with its results: a figure for each stream and adapter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

import numpy as np

from anyshift.studies.outcomes import Gain, accuracy, mean_gain, paired_gain, unpack
from anyshift.studies.results import Plan, Results, Row, Section, Streams
from anyshift.studies.streams import UNADAPTED, stream_passes


@dataclass(frozen=True)
class Figure:
    """A mean over sources, targets and seeds; or the word for why there is none, and the cause."""

    accuracy: float | None = None
    gain: Gain | None = None  # over no adaptation
    absence: str = ""
    cause: str = ""


@dataclass(frozen=True)
class Grid:
    """One row of the study on one benchmark, or its mean over a group of them."""

    benchmark: str
    group: str
    row: str
    streams: Streams
    figures: dict[str, dict[str, Figure]]  # stream → adapter
    parts: Sequence[str] = ()  # the benchmarks of a mean


def stream_grids(plan: Plan, results: Results) -> list[Grid]:
    grids = [
        Grid(section.label, section.group, row.label, streams, _figures(section, row, results))
        for section in plan.sections
        if (streams := section.streams)
        for row in section.rows
    ]
    return [*grids, *_means(grids)]


def _figures(section: Section, row: Row, results: Results) -> dict[str, dict[str, Figure]]:
    assert section.streams
    figures: dict[str, dict[str, Figure]] = {name: {} for name in section.streams.names}
    for stream, line in figures.items():
        found = {a: _outcomes(section.streams, row, a, stream, results) for a in row.adapters}
        baseline = found[UNADAPTED]
        for adapter, ours in found.items():
            if isinstance(ours, Figure):
                line[adapter] = ours
            elif adapter == UNADAPTED or isinstance(baseline, Figure):
                line[adapter] = Figure(accuracy(ours))
            else:
                line[adapter] = Figure(accuracy(ours), paired_gain(ours, baseline))
    return figures


def _outcomes(
    plan: Streams, row: Row, adapter: str, stream: str, results: Results
) -> list[np.ndarray] | Figure:
    """For each run, stream seed and target, in an order that all adapters share."""
    outcomes, lacking = [], []
    for task, runs in row.runs.items():
        for run, seed in product(runs.values(), plan.seeds):
            for fed in stream_passes(plan, task, adapter, stream, seed):
                key = run, plan.adapters[adapter], fed.name
                if key in results.refusals:
                    return Figure(absence="refused", cause=results.refusals[key])
                if key in results.outcomes:
                    outcomes += unpack(results.outcomes[key])
                else:
                    lacking.append(run)
    if error := next(filter(None, (results.error(run, adapter) for run in lacking)), None):
        return Figure(absence="failed", cause=error)
    if lacking:
        return Figure(absence="incomplete" if outcomes else "not run")
    return outcomes


def _means(grids: Sequence[Grid]) -> Iterator[Grid]:
    for group, row in dict.fromkeys((grid.group, grid.row) for grid in grids if grid.group):
        parts = [grid for grid in grids if (grid.group, grid.row) == (group, row)]
        if len(parts) > 1:
            figures = {
                stream: {a: _mean([part.figures[stream] for part in parts], a) for a in line}
                for stream, line in parts[0].figures.items()
            }
            names = [part.benchmark for part in parts]
            yield Grid("mean", group, row, parts[0].streams, figures, names)


def _mean(lines: Sequence[Mapping[str, Figure]], adapter: str) -> Figure:
    figures = [line.get(adapter, Figure()) for line in lines]
    accuracies = [figure.accuracy for figure in figures if figure.accuracy is not None]
    if len(accuracies) < len(figures):
        return Figure(absence="incomplete" if accuracies else "not run")
    gains = [figure.gain for figure in figures if figure.gain]
    return Figure(fmean(accuracies), mean_gain(gains) if len(gains) == len(figures) else None)


def share_kept(grid: Grid, stream: str, adapter: str) -> float | None:
    """Of TTBN's gain on shuffled streams. None unless it has one."""
    whole = grid.figures.get("shuffled", {}).get("ttbn", Figure()).gain
    gain = grid.figures[stream][adapter].gain
    return gain.value / whole.value if gain and whole and whole.value > 0 else None
