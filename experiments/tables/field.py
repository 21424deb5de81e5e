"""The results of experiments/adapting.py, labelling.py, rare.py and wide_features.py."""

import itertools
from typing import Any

import numpy as np

from tables import shown, stored, table

PAIRS = {
    "blood": ("barcelona", "Blood cells, another laboratory"),
    "breast_ultrasound": ("egypt", "Breast ultrasound, another country"),
    "maize_leaves": ("plantvillage", "Maize leaves, laboratory to field"),
    "solar_cells": ("monocrystalline", "Solar cells, another material"),
    "traffic_signs": ("germany", "Traffic signs, another country"),
    "aerial": ("rsscn7", "Aerial scenes, another sensor"),
    "steel": ("neu", "Steel defects, another mill"),
}
KINDS = {"default": "The default", "resnet": "ResNet-18"}
WHOLE = "as it is"


def cases(part: str, skew: str = WHOLE, prefix: str = "") -> list[dict[str, Any]]:
    """Return the fields of this skew, from each direction whose name starts with `prefix`."""
    found = (v for key, v in stored("adapting").items() if key.startswith(f"{part} {prefix}"))
    return [case for fields in found for name, case in fields.items() if name.startswith(skew)]


def folder(part: str, name: str, adapter: str) -> float:
    return cases(part, WHOLE, f"{name}-{PAIRS[name][0]}")[0][adapter][0]


def gains(found: list[dict[str, Any]], run: str, over: str = "none") -> np.ndarray:
    """Return each field's gain in balanced and in plain accuracy, as two rows."""
    return np.array([np.subtract(case[run], case[over]) for case in found]).T


def signed(*values: float) -> list[str]:
    return [f"{value:+z.1f}" for value in values]


def labelled(name: str, key: str) -> float:
    return float(np.mean(stored("labelling")[name][key]))


def by_pair(columns: dict[str, Any]) -> str:
    """Make a table with a row for each pair and one for their mean, from a function a column."""
    figures = np.array([[value(name) for value in columns.values()] for name in PAIRS])
    rows = [
        [label, *(f"{x:.1f}" for x in row)]
        for (_, label), row in zip(PAIRS.values(), figures, strict=True)
    ]
    return table(
        ["Pair", *columns], [*rows, ["**Mean**", *(f"**{x:.1f}**" for x in figures.mean(0))]]
    )


@shown
def default_pairs() -> str:
    return by_pair(
        {
            "The default": lambda name: folder("default", name, "none"),
            "With stated shares": lambda name: folder("default", name, "auto"),
            "With `--min-speed 50`": lambda name: stored("fast")[f"tuned {name}"]["accuracy"],
            "ResNet-18": lambda name: folder("baseline", name, "none"),
            "ResNet-18 with TTBN": lambda name: folder("baseline", name, "ttbn"),
        }
    )


@shown
def wide_features() -> str:
    """A variant is chosen by the sum of its scores with and without labels, on the other sets."""
    results = {key: x for key, x in stored("wide_features").items() if key != "provenance"}
    variants, sets = (
        list(next(iter(results.values()))),
        np.array([x.split("-")[0] for x in results]),
    )
    scores = np.array(
        [[[x[v]["start"], x[v]["labels"]] for v in variants] for x in results.values()]
    )
    best = [scores[sets != name].sum((0, 2)).argmax() for name in sets]
    choices = {
        "Mean and deviation at blocks 6 and 12": scores[:, variants.index("6, 12")],
        "Chosen with each set left out": scores[np.arange(len(sets)), best],
    }
    rows = []
    for name, chosen in choices.items():
        gaps = chosen - scores[:, variants.index("none")]
        rows.append([name, *signed(*np.stack([gaps.mean(0), gaps.min(0)], 1).ravel())])
    return table(["Statistics", "No labels", "Worst", "50 random labels", "Worst"], rows)


@shown
def label_curves() -> str:
    counts = (20, 30, 40, 50, 75, 100)

    def row(label: str, names: list[str], way: str) -> list[str]:
        keys = ["start", *(f"{count} {way}" for count in counts)]
        return [label, way, *(f"{np.mean([labelled(x, key) for x in names]):.1f}" for key in keys)]

    groups = {label: [name] for name, (_, label) in PAIRS.items()} | {"**Mean**": list(PAIRS)}
    rows = [
        row(label, names, way) for label, names in groups.items() for way in ("chosen", "random")
    ]
    return table(["Pair", "Labels", "0", *map(str, counts)], rows, text=2)


@shown
def rare_classes() -> str:
    columns = {
        "start": "No labels",
        "labels": "50 labels",
        "known defects": "And 10 known defects",
        "2%": "False alarms at 2%",
        "10%": "At 10%",
    }
    found = stored("rare")

    def row(label: str, names: list[str]) -> list[str]:
        def mean(key: str) -> str:
            return f"{np.mean([found[name][key] for name in names]):.1f}"

        shares = (f"{mean(f'{key} passed')} / {mean(f'{key} caught')}" for key in columns)
        return [label, f"{mean('rare labelled')} of {mean('rare in the field')}", *shares]

    labels = {name: label.partition(",")[0] for name, (_, label) in PAIRS.items()}
    labels["roads"] = "Roads"
    rows = [*(row(label, [name]) for name, label in labels.items()), row("**Mean**", [*labels])]
    return table(["Pair", "Rare images found", *columns.values()], rows)


@shown
def novelty_figures() -> str:
    keys = {
        "rejected own": "Rejected: the field's own",
        "rejected frames": "Black, white and noise frames",
        "rejected others": "The six other sets",
        "auroc": "AUROC for unknown classes",
        "all classes": "Accuracy once those are labelled too",
    }
    found = stored("labelling")
    rows = [
        [label, *(f"{labelled(name, key):.1f}" if key in found[name] else "" for key in keys)]
        for name, (_, label) in PAIRS.items()
    ]
    return table(["Pair", *keys.values()], rows)


@shown
def guarantee_figures() -> str:
    found, rows = [stored("labelling")[name]["guarantees"] for name in PAIRS], []
    for name in found[0]:
        draws, rules, broken = (
            np.array([x[name][key] for x in found]) for key in ("draws", "rules", "broken")
        )
        answered = np.array([x[name]["answered"] or 0 for x in found]) @ rules / rules.sum()
        shares = rules.sum() / draws.sum(), broken.sum() / draws.sum(), (broken / draws).max()
        rows.append([name, *(f"{100 * x:.1f}" for x in shares), f"{answered:.1f}"])
    header = [
        "Asked for",
        "Samples that give a rule",
        "A rule that fails",
        "On the worst pair",
        "Images answered",
    ]
    return table(header, rows)


@shown
def adapter_gains() -> str:
    rows = []
    for (part, label), skew in itertools.product(KINDS.items(), (WHOLE, "60%", "90%", "100%")):
        balanced, plain = gains(cases(part, skew), "auto")
        losses = f"{(plain.round(1) < -3).sum()} of {len(plain)}"
        rows.append([label, skew, *signed(balanced.mean(), plain.mean(), plain.min()), losses])
    header = ["Model", "Field", "Balanced", "Plain", "Worst plain", "Plain losses over 3"]
    return table(header, rows, text=2)


@shown
def adapter_misstated() -> str:
    rows = []
    for skew, error in itertools.product((WHOLE, "60%", "90%", "100%"), ("-10%", "+10%")):
        if found := [case for case in cases("default", skew) if error in case]:
            balanced, plain = gains(found, error, over="auto")
            worst = gains(found, error)[1].min()
            stated = "too low" if error == "-10%" else "too high"
            rows.append([skew, stated, *signed(balanced.mean(), plain.mean(), worst)])
    header = ["Field", "Stated", "Balanced", "Plain", "Worst plain, against no adapting"]
    return table(header, rows, text=2)


@shown
def adapter_streams() -> str:
    rows = []
    for order in ("shuffled", "sorted"):
        balanced, plain = gains(cases("default"), order)
        rows.append([f"`{order}`", *signed(balanced.mean(), plain.mean(), plain.min())])
    return table(["Stream", "Balanced", "Plain", "Worst plain"], rows)


@shown
def adapter_pacs() -> str:
    found, rows = cases("resnet", WHOLE, "pacs"), []
    for index, label in enumerate(("Balanced", "Plain")):
        runs = ("none", "ttbn", "auto", "shuffled")
        none, ttbn, auto, stream = (np.mean([x[run][index] for x in found]) for run in runs)
        kept = f"{(auto - none) / (ttbn - none):.0%}"
        rows.append([label, *(f"{x:.1f}" for x in (none, ttbn, auto)), kept, f"{stream:.1f}"])
    return table(["Accuracy", "`none`", "`ttbn`", "`auto`", "Of TTBN's gain", "On a stream"], rows)
