"""Plots of numbers only.

Titles and legends are left to the page, where the browser has fonts for every script and where a
name such as `$x$` is not mathematics.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from anyshift.evaluation.metrics import Calibration
from anyshift.report.misses import MissCurve
from anyshift.report.pictures import data_url

# Okabe and Ito's colours, which colour-blind readers can tell apart, and one more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8f98", "#9467bd")
GREY = "#7a8499"  # like those, it shows on a light page and on a dark one
PERCENT = FuncFormatter(lambda share, _: f"{round(100 * share, 6):g}%")
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "anyshift",  # the same numbers give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GREY,
    "grid.alpha": 0.2,
    "savefig.transparent": True,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "ytick.major.size": 0,
}

Curve = Mapping[int, float]  # epoch to value


class Key(NamedTuple):
    label: str
    colour: str


@dataclass(frozen=True)
class Chart:
    title: str
    url: str
    legend: Sequence[Key] = ()


def line_chart(
    title: str,
    curves: Mapping[str, Curve],
    *,
    percent: bool = False,
    mark: int | None = None,
) -> Chart:
    """Curves over epochs, with a line at the epoch `mark`. An empty curve keeps its colour."""
    keys = [Key(name, colour) for name, colour in zip(curves, cycle(COLOURS)) if curves[name]]

    def draw(axes: Axes) -> None:
        for label, colour in keys:
            curve = curves[label]
            marker = "o" if len(curve) <= 30 else ""
            axes.plot(list(curve), list(curve.values()), color=colour, marker=marker, ms=3)
        if mark is not None:
            axes.axvline(mark, color=GREY, ls=":", lw=1, zorder=1)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if percent:
            axes.yaxis.set_major_formatter(PERCENT)

    return Chart(title, _svg(draw), [key for key in keys if key.label])


def reliability_chart(title: str, bins: Calibration) -> Chart:
    def draw(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=GREY, ls=":", lw=1)
        axes.vlines(bins.confidence, bins.confidence, bins.accuracy, color=COLOURS[1], lw=1)
        area = 8 + 300 * bins.share
        axes.scatter(bins.confidence, bins.accuracy, area, COLOURS[0], zorder=3, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PERCENT)

    return Chart(title, _svg(draw, height=2.9))


def coverage_chart(title: str, confidence: np.ndarray, right: np.ndarray) -> Chart:
    """The error among the answers, as ever less confident ones are given too."""
    order = np.argsort(-confidence, kind="stable")
    answered = np.arange(1, len(order) + 1)
    errors = np.cumsum(~right[order]) / answered
    points = np.unique(np.linspace(0, len(order) - 1, 200).astype(int))

    def draw(axes: Axes) -> None:
        axes.plot(answered[points] / len(order), errors[points], color=COLOURS[0], clip_on=False)
        axes.set(xlim=(0, 1), xlabel="images answered", ylabel="error among them")
        axes.set_ylim(0, max(0.05, 1.05 * errors[points].max()))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PERCENT)

    return Chart(title, _svg(draw))


def misses_chart(title: str, curves: Sequence[MissCurve]) -> Chart:
    """Misses against false alarms, with a dot where the model's own answers lie."""
    keys = [Key(curve.name, colour) for curve, colour in zip(curves, COLOURS, strict=False)]

    def draw(axes: Axes) -> None:
        for curve, (_, colour) in zip(curves, keys, strict=True):
            axes.plot(curve.false_alarms, curve.misses, color=colour, lw=1.2, clip_on=False)
            axes.plot(*curve.now, "o", color=colour, clip_on=False)
        # A square root gives room to the few false alarms that a line can bear.
        axes.set_xscale("function", functions=(lambda x: np.sign(x) * abs(x) ** 0.5, np.square))
        axes.set_xticks([0, 0.01, 0.05, 0.25, 0.5, 1])
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="false alarms", ylabel="misses")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PERCENT)

    return Chart(title, _svg(draw, height=2.6), keys)


def _svg(draw: Callable[[Axes], None], height: float = 2.3) -> str:
    with matplotlib.style.context(STYLE, after_reset=True):  # whatever the user's own style is
        figure = Figure(figsize=(3.6, height))
        figure.subplots_adjust(left=0.17, right=0.94, bottom=0.45 / height, top=0.95)
        draw(figure.subplots())
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(file.getvalue(), "image/svg+xml")
