"""The results of experiments/learning.py, estimates.py, guarantees.py and reweighting.py."""

import numpy as np

from tables import paired_gain, shown, stored, table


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
def estimate_figures() -> str:
    found = stored("estimates")["tables"]
    named = [
        (flags, field, figures)
        for flags, fields in found["default"].items()
        for field, figures in fields.items()
    ]
    named += [(flags, "all three, for ResNet-18", x) for flags, x in found["resnet"].items()]
    rows = [[x if x == "none" else f"`{x}`", field, *row.values()] for x, field, row in named]
    errors = ["Mean error", "Of ATC alone", "Covered", "Mean width"]
    return table(["Flags", "Field", "Cases", "Declined", *errors, "Useful", "Misleading"], rows, 2)


@shown
def guarantee_simulation() -> str:
    rows = []
    for name, x in stored("guarantees").items():
        limits = {"error": x["max_error"], "recall": x["min_recall"]}
        asked = ", ".join(f"{word} {share:.0%}" for word, share in limits.items() if share)
        counts = [x["rules"], x["broken"], x["missed"]]
        apart = x.get("groups ignored")
        rows.append(
            [name, asked, *counts, f"{apart['broken']}, {apart['missed']}" if apart else ""]
        )
    counted = [
        "Give a rule",
        "The rule fails",
        "The interval misses",
        "Both, if groups are ignored",
    ]
    return table(["Situation", "Asked for", *counted], rows, text=2)


@shown
def reweighting() -> str:
    rows = []
    for run in sorted(stored("reweighting").values(), key=lambda x: (x["recipe"], x["seed"])):
        off, on = (
            100 * np.array([int(bit) for target in run["targets"].values() for bit in target[name]])
            for name in ("without", "with")
        )
        figures = f"{off.mean():.1f}", f"{on.mean():.1f}", paired_gain(on - off)
        rows.append(["The recipe" if run["recipe"] else "The defaults", run["seed"], *figures])
    return table(["Settings", "Seed", "Without re-weighting", "With it", "Gain"], rows)
