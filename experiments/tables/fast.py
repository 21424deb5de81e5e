"""The results of experiments/fast.py and fast_speed.py."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from tables import NOT_RUN, shown, stored, table
from tables.field import PAIRS

METHODS = {"probe": "None", "erm": "ERM", "efdmix": "EFDMix", "iai": "IAI", "l2gp": "L2GP"}
RIVALS = ("student {} 0", "plain {}")


def mean(names: Sequence[str], key: str = "accuracy") -> float | None:
    """Return the mean of some rows' figure, unless one of them has not been run."""
    rows = [stored("fast").get(name) for name in names]
    return float(np.mean([row.get(key, 0) for row in rows])) if rows and all(rows) else None


def cell(value: float | None, digits: int = 1) -> str:
    return NOT_RUN if value is None else f"{value:.{digits}f}"


@shown
def fast_students() -> str:
    def row(label: str, names: Sequence[str]) -> list[str]:
        figures = [mean([RIVALS[0].format(name) for name in names], "teacher")]
        for key in ("accuracy", "seconds"):
            figures += [mean([x.format(name) for name in names], key) for x in RIVALS]
        return [label, *map(cell, figures)]

    header = [
        "Pair",
        "Teacher",
        "Student",
        "Plain fine-tuning",
        "Student's seconds",
        "Plain seconds",
    ]
    rows = [row(label, [name]) for name, (_, label) in PAIRS.items()]
    return table(header, [*rows, row("**Mean**", list(PAIRS))])


@shown
def fast_methods() -> str:
    """Compare the methods on the sets on which all of them have run."""
    rows = []
    for field, label in {"with": "With", "without": "Without"}.items():
        sets = [x for x in [*PAIRS, "pacs"] if mean([f"{field} {x} {m}" for m in METHODS])]

        def runs(method: str, names: Sequence[str], field: str = field) -> list[str]:
            return [f"{field} {name} {method}" for name in names]

        others = ([x for x in sets if x != name] for name in sets)
        chosen = [max(METHODS, key=lambda m: mean(runs(m, x)) or 0) for x in others if x]
        for method, name in METHODS.items():
            figures = [cell(mean(runs(method, sets), key), 0) for key in ("steps", "seconds")]
            wins = f"{chosen.count(method)} of {len(chosen)}"
            rows.append([label, name, len(sets), cell(mean(runs(method, sets))), wins, *figures])
    header = ["Field images", "Fine-tuning", "Sets", "Accuracy", "Best with one set left out"]
    return table([*header, "Steps", "Seconds"], rows, text=2)


@shown
def fast_without_field() -> str:
    sets, rows = [*PAIRS, "pacs"], []
    for part, label in {"source": "None", "tuned": "EFDMix"}.items():
        runs = [f"{part} {name}" for name in sets]
        gains = [
            stored("fast")[run]["accuracy"] - stored("fast")[f"source {name}"]["accuracy"]
            for run, name in zip(runs, sets, strict=True)
        ]
        figures = mean(runs[:-1]), mean(runs[-1:]), min(gains), max(gains)
        rows.append([label, *map(cell, figures), cell(mean(runs, "seconds"), 0)])
    header = ["Fine-tuning", "Seven pairs", "PACS", "Least gain", "Greatest gain", "Seconds"]
    return table(header, rows)


@shown
def fast_speeds() -> str:
    rates = (found := stored("fast_speed"))["rates"]
    lines = {
        "The student": ("student", "teacher", "its teacher"),
        "The student in ONNX Runtime": ("student onnx", "student", "anyshift"),
        "The default in ONNX Runtime": ("teacher onnx", "teacher", "anyshift"),
        "`predict` from JPEG files": ("predict", "forward", "the student's torch module"),
        "The server, with 16 clients": ("server", "forward", "the student's torch module"),
    }
    rows = [
        [label, rival, rates[ours], rates[theirs], f"{rates[ours] / rates[theirs]:.2f}"]
        for label, (ours, theirs, rival) in lines.items()
    ]
    rows.append(["`distill` on 1,000 cached images", "", f"{found['distilling']:.0f} s", "", ""])
    return table(["What", "Compared with", _unit(), "Baseline", "Ratio"], rows, text=2)


def _unit() -> str:
    alone = stored("fast_speed")["processor_time"]
    return "Images a second" + (" of one thread's processor time" if alone else "")


def accuracy_and_speed() -> dict[str, list[float]]:
    """Return each model's images a second, and its mean accuracy on seed 0."""
    rates = stored("fast_speed")["rates"]
    points = {
        "The updated default": ("teacher", "student {} 0", "teacher"),
        "DINOv2 student": ("large", "other {} large", "accuracy"),
        "MobileNetV4 student, 224 px": ("student", "student {} 0", "accuracy"),
        "MobileNetV4 student, 96 px": ("96", "other {} 96", "accuracy"),
        "MobileNetV4, plainly fine-tuned": ("forward", "plain {}", "accuracy"),
    }
    return {
        label: [rates[speed], round(value, 2)]
        for label, (speed, row, key) in points.items()
        if (value := mean([row.format(name) for name in PAIRS], key))
    }


def draw_accuracy_and_speed(axes: Axes, points: dict[str, list[float]]) -> None:
    for label, point in points.items():
        axes.plot(*point, "o", label=label)
    axes.set(xlabel=_unit(), ylabel="Balanced accuracy (%)", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, loc="lower left")
