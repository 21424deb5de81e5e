"""The README's table, which gathers one figure from each benchmark."""

import numpy as np

from tables import fast, shown, stored, studies, table
from tables.field import PAIRS, folder, labelled


def _row(case: str, model: str, trained: float | None, labels: float | None = None) -> list[str]:
    return [case, model, *("" if x is None else f"{x:.1f}" for x in (trained, labels))]


def _pairs(case: str, names: list[str]) -> list[str]:
    figures = [[folder("default", x, "none"), labelled(x, "50 chosen")] for x in names]
    return _row(case, "the default", *np.mean(figures, axis=0))


def _rare(case: str, measure: str) -> list[str]:
    found = [stored("rare")[name] for name in [*PAIRS, "roads"]]
    means = (np.mean([x[f"{when} {measure}"] for x in found]) for when in ("start", "labels"))
    return _row(f"One class is 95%: {case}", "the default", *means)


def _defects(case: str, model: str, *runs: str) -> list[str]:
    return _row(case, model, *(100 * stored("defects")[run]["balanced_accuracy"] for run in runs))


@shown
def headline() -> str:
    students = (fast.mean([x.format(name) for name in PAIRS]) for x in ("tuned {}", "student {} 0"))
    rows = [
        *(_pairs(label, [name]) for name, (_, label) in PAIRS.items()),
        _pairs("**Mean of the seven**", list(PAIRS)),
        _row("The same, about 60 times as fast", "a student", *students),
        _rare("its images that pass", "passed"),
        _rare("the others that are caught", "caught"),
        _defects("Small cracks in commutators", "tiles", "commutators/default"),
        _defects("The same, from 16 good parts", "tiles", "commutators/good"),
        _defects("Potholes, another state", "tiles, boxes", "roads/boxes", "roads/boxes, updated"),
    ]
    lines = studies.lines_of("side-by-side")
    for label, adapter in ("ERM", "none"), ("IAI", "none"), ("ERM", "ttbn"), ("L2GP", "ttbn"):
        model = f"ResNet-18, {label}{' with TTBN' * (adapter == 'ttbn')}"
        accuracy = 100 * lines[label, adapter].cell().accuracy
        rows.append(_row("PACS, photos to other styles", model, accuracy))
    return table(["Case", "Model", "As trained", "With 50 labels"], rows, text=2)
