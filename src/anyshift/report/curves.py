"""A run's metrics, epoch by epoch."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.core.settings import flatten
from anyshift.report.charts import Chart, Curve, line_chart
from anyshift.training.run_folder import METRICS, RunFolder

Lines = Sequence[Mapping[str, Any]]


def read_lines(folder: Path) -> Lines:
    if not (folder / METRICS).is_file():  # the first epoch has not ended
        return []
    try:
        return RunFolder(folder).read_metrics()
    except json.JSONDecodeError as error:
        raise UserError(f"{folder / METRICS}: not valid JSON lines ({error.msg}).") from error


def all_curves(lines: Lines) -> dict[str, Curve]:
    """By dotted name, such as `train.ce`. A method with phases logs a term in some epochs only."""
    curves: dict[str, dict[int, float]] = {}
    for line in lines:
        for name, value in flatten(line).items():
            curves.setdefault(name, {})[line["epoch"]] = value
    return dict(curves)


def training_charts(lines: Lines, kept: int | None) -> list[Chart]:
    curves = all_curves(lines)
    accuracies = {
        name.removeprefix("validation.").replace("_", " "): curve
        for name, curve in curves.items()
        if name.startswith("validation.") and name.endswith("accuracy")
    }
    charts = []
    if accuracies:
        charts.append(line_chart("Source validation", accuracies, percent=True, mark=kept))
    titles = {"validation.loss": "Source validation loss"}
    for name in sorted(curves, key=lambda name: name.endswith("_gradient")):
        section, _, term = name.partition(".")
        if section == "train" and term.endswith("_gradient"):
            titles[name] = f"Gradient norm: {term.removesuffix('_gradient')}"
        elif section == "train":
            titles[name] = f"Training term: {term}"
    return charts + [
        line_chart(title, {"": curves[name]}, mark=kept)
        for name, title in titles.items()
        if name in curves
    ]


def mad_chart(lines: Lines, kept: int | None) -> Chart | None:
    curve = all_curves(lines).get("mad")
    return line_chart("MAD", {"": curve}, mark=kept) if curve else None
