"""The manual's plots. Each file holds a hash of its figures, so that a stale one can be found."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tables import ROOT
from tables.claims import measured
from tables.fast import accuracy_and_speed, draw_accuracy_and_speed
from tables.field import PAIRS, labelled

COUNTS = (0, 20, 30, 40, 50, 75, 100)


def label_curves() -> dict[str, list[float]]:
    keys = [f"{count} chosen" if count else "start" for count in COUNTS]
    curves = {
        label.partition(",")[0]: [labelled(name, key) for key in keys]
        for name, (_, label) in PAIRS.items()
    }
    curves["Mean"] = np.mean(list(curves.values()), 0).tolist()
    return {name: [round(value, 2) for value in curve] for name, curve in curves.items()}


def draw_label_curves(axes: Axes, curves: dict[str, list[float]]) -> None:
    for name, curve in curves.items():
        style = {"color": "black", "linewidth": 2.5} if name == "Mean" else {"linewidth": 1.2}
        axes.plot(COUNTS, curve, marker="o", markersize=3, label=name, **style)
    axes.set(xlabel="Labelled field images", ylabel="Balanced accuracy (%)")
    axes.legend(frameon=False, ncols=2, loc="lower right")


def claims() -> dict[str, list[float]]:
    """Return each claim's published difference, ours, and the ends of our interval."""
    return {
        claim.words: [round(100 * x, 2) for x in (claimed, ours.value, *(ours.interval or ()))]
        for claim, claimed, ours in measured()
        if ours
    }


def draw_claims(axes: Axes, found: dict[str, list[float]]) -> None:
    rows = list(found.values())
    axes.figure.set_figheight(1 + 0.27 * len(rows))
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.plot(
        [x[0] for x in rows], list(found), "D", color="#d55e00", markersize=5, label="Published"
    )
    axes.plot([x[1] for x in rows], list(found), "o", color="#0072b2", markersize=5, label="Ours")
    for place, (_, _, *interval) in enumerate(rows):
        axes.plot(interval, [place] * len(interval), color="#0072b2")
    axes.set(xlabel="Difference in accuracy (points)", ylim=(len(rows) - 0.5, -0.5))
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


PLOTS: dict[Callable[[], Any], Callable[[Axes, Any], None]] = {
    label_curves: draw_label_curves,
    claims: draw_claims,
    accuracy_and_speed: draw_accuracy_and_speed,
}


def stale_plots(redraw: bool) -> Iterator[Path]:
    for read, draw in PLOTS.items():
        path = ROOT / "docs" / "images" / f"{read.__name__.replace('_', '-')}.png"
        mark = hashlib.sha256(json.dumps(figures := read()).encode()).hexdigest()
        if not (path.exists() and mark.encode() in path.read_bytes()):
            if redraw:
                axes = Figure((7.5, 4), layout="constrained").add_subplot()
                axes.spines[["top", "right"]].set_visible(False)
                draw(axes, figures)
                axes.figure.savefig(path, dpi=120, metadata={"Comment": mark})
            yield path
