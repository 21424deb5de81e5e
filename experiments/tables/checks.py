"""The results of experiments/learning.py, estimates.py and reweighting.py."""

import numpy as np

from tables import paired_gain, shown, stored, table
from tables.field import PAIRS

SUMMARY = ["Number", "Declined", "Mean error", "Covered", "Mean width"]
PAIRS_OF = {
    "all": "**all**",
    "pacs": "PACS",
    "office10": "Office-10",
    "digits": "digits",
    "cifar10": "CIFAR-10: clean, six corruptions, B-CIFAR",
    "bar": "BAR",
    **{name: label.partition(",")[0] for name, (_, label) in PAIRS.items()},
    "default": "the default",
    "siglip": "SigLIP probes",
    "dinov2": "DINOv2 probes",
    "resnet": "ResNet-18",
}


@shown
def mnist() -> str:
    runs = stored("learning")["runs"]
    rows = [
        [f"`{name.removeprefix('mnist-')}`", f"{100 * run['accuracy']:.1f}"]
        for name, run in runs.items()
        if name.startswith("mnist-")
    ]
    return table(["Method", "Accuracy"], rows)


@shown
def coloured_digits() -> str:
    runs = stored("learning")["runs"]
    cells = [("coloured", "aligned"), ("coloured", "conflicting"), ("recoloured", "conflicting")]
    rows = [
        [f"`{name}`", *(f"{100 * runs[f'{task}-{name}'][key]:.1f}" for task, key in cells)]
        for name in ("erm", "lff", "ldr")
    ]
    kept = ["Usual colour, `keep_colour`", "Exceptions, `keep_colour`"]
    return table(["Method", *kept, "Exceptions, default augmentation"], rows)


@shown
def estimate_by_pair() -> str:
    found = stored("estimates")["tables"]["pairs of"]
    rows = [[label, *found[key].values()] for key, label in PAIRS_OF.items()]
    return table(["Pairs of", *SUMMARY], rows)


@shown
def estimators() -> str:
    found = stored("estimates")["tables"]["estimator"]
    columns = {"all": "All", "default": "The default", "resnet": "ResNet-18"}
    rows = [
        [name.replace("estimate", "`estimate`"), *map(row.get, columns)]
        for name, row in found.items()
    ]
    return table(["Estimator", *columns.values()], rows)


@shown
def estimate_by_situation() -> str:
    found = stored("estimates")["tables"]["situation"]
    return table(["Situation", *SUMMARY], [[name, *row.values()] for name, row in found.items()])


@shown
def reweighting() -> str:
    rows = []
    for run in sorted(stored("reweighting").values(), key=lambda run: run["seed"]):
        off, on = (
            100 * np.array([int(bit) for target in run["targets"].values() for bit in target[name]])
            for name in ("without", "with")
        )
        rows.append([run["seed"], f"{off.mean():.1f}", f"{on.mean():.1f}", paired_gain(on - off)])
    return table(["Seed", "Without re-weighting", "With it", "Gain"], rows, text=0)
