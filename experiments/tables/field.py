"""The results of experiments/adapting.py and labelling.py, on the seven real pairs."""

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


def cases(kind: str, prefix: str = "") -> list[dict[str, Any]]:
    """Return the cases of each direction whose name starts so. Without a name, PACS is left out."""
    found = {k: v for k, v in stored("adapting").items() if k.startswith(f"{kind} {prefix}")}
    return [value for key, value in found.items() if prefix or " pacs-" not in key]


def folder(kind: str, name: str, adapter: str) -> float:
    return cases(kind, f"{name}-{PAIRS[name][0]}")[0]["as it is, folder"][adapter][0]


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
            "The default": lambda name: folder("default", name, "auto"),
            "With `--adapt none`": lambda name: folder("default", name, "none"),
            "With `--min-speed 50`": lambda name: stored("auto_time")["fast_models"][name][
                "accuracy"
            ],
            "ResNet-18": lambda name: folder("resnet", name, "none"),
            "ResNet-18 with TTBN": lambda name: folder("resnet", name, "ttbn"),
        }
    )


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
    for kind, label in KINDS.items():
        for feed in ("folder", "shuffled", "sorted", "dirichlet"):
            gains = np.array(
                [
                    [
                        np.subtract(x[f"{skew}, {feed}"]["auto"], x[f"{skew}, {feed}"]["none"])
                        for x in cases(kind)
                    ]
                    for skew in ("as it is", "60%", "90%")
                ]
            )  # (skew, direction, balanced or plain)
            means = (f"{x:+z.1f}" for x in gains[..., 0].mean(1))
            losses = f"{(gains[..., 0] < -3).sum()} of {gains[..., 0].size}"
            rows.append([label, feed, *means, losses, *(f"{x:+z.1f}" for x in gains.min((0, 1)))])
    header = [
        "Model",
        "Fed as",
        "Gain: as it is",
        "60%",
        "90%",
        "Losses over 3",
        "Worst",
        "Worst in plain accuracy",
    ]
    return table(header, rows, text=2)


@shown
def adapter_pacs() -> str:
    found = cases("resnet", "pacs")
    columns = [("folder", "none"), ("folder", "ttbn"), ("folder", "auto"), ("shuffled", "auto")]
    means = [np.mean([x[f"as it is, {feed}"][name][1] for x in found]) for feed, name in columns]
    header = ["`none`", "`ttbn`", "`auto` on a folder", "`auto` on a stream"]
    return table(header, [[f"{x:.1f}" for x in means]], text=0)
