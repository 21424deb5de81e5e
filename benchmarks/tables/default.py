"""The results of benchmarks/auto.py and auto_time.py."""

from typing import Any

import numpy as np

from tables import NOT_RUN, paired_gain, shown, stored, table

PACS = {"photo": "photos", "art_painting": "paintings", "cartoon": "cartoons", "sketch": "sketches"}
OTHERS = {
    "office10": "Office-10",
    "digits": "Digits",
    "bar": "BAR",
    "dg-cifar": "DG-CIFAR",
    "b-cifar": "B-CIFAR",
}

Results = dict[str, Any]


def hits(results: Results, run: str, adapter: str) -> np.ndarray | None:
    """`(target, image)`: 1 where the answer was right."""
    if run not in results:
        return None
    targets = results[run]["scores"][adapter].values()
    return np.array([[int(bit) for bit in target["right"]] for target in targets])


def percent(rows: np.ndarray | None) -> str:
    return NOT_RUN if rows is None else f"{100 * rows.mean():.1f}"


def chosen(results: Results, run: str) -> str:
    if run not in results:
        return NOT_RUN
    s, images = results[run]["settings"], results[run]["training_images"]
    if s["method"] != "probe":
        return f"{s['backbone']} fine-tuned, {s['size']} px, {s['epochs']} epochs"
    name = "SigLIP" if "siglip" in s["backbone"] else s["backbone"]
    return f"{name}, {'anchored' if s['probe']['anchor'] else 'no anchors'}, {images} images"


@shown
def auto_pacs() -> str:
    results = stored("auto")
    rows = []
    for label, prefix in (("as they are", "pacs"), ("`c0` to `c6`", "renamed")):
        for adapter in ("auto", "none"):
            sources = [hits(results, f"{prefix}-{domain}:auto", adapter) for domain in PACS]
            whole = None if any(x is None for x in sources) else np.array(sources)
            rows.append([label, f"`{adapter}`", *map(percent, sources), percent(whole)])
    header = ["Class names", "Adapter", *(f"From {name}" for name in PACS.values()), "Mean"]
    return table(header, rows, text=2)


@shown
def auto_others() -> str:
    results = stored("auto")
    rows = []
    for name, label in OTHERS.items():
        ours = hits(results, f"{name}:auto", "auto")
        row = [label, chosen(results, f"{name}:auto"), percent(ours)]
        for method, adapter in (("erm", "ttbn"), ("iai", "none")):
            theirs = hits(results, f"{name}:{method}", adapter)
            row.append(percent(theirs) + _lead(ours, theirs, same_pictures=name == "dg-cifar"))
        rows.append(row)
    return table(["Set", "`auto` chose", "`auto`", "ERM with TTBN", "IAI"], rows, text=2)


def _lead(ours: np.ndarray | None, theirs: np.ndarray | None, same_pictures: bool) -> str:
    """`auto`'s lead with a paired 95% interval. Copies of one picture count as one."""
    if ours is None or theirs is None:
        return ""
    gaps = 100 * ((ours - theirs).mean(0) if same_pictures else (ours - theirs).ravel())
    return f" ({paired_gain(gaps)})"


@shown
def auto_blood() -> str:
    results = stored("auto")
    scores = results.get("blood:auto", {}).get("scores", {})
    rows = [
        [
            f"`{adapter}`",
            percent(hits(results, "blood:auto", adapter)),
            f"{100 * targets['bccd']['balanced']:.1f}",
        ]
        for adapter, targets in scores.items()
    ]
    return table(["Adapter", "Accuracy", "Balanced accuracy"], rows)


@shown
def auto_student() -> str:
    results = stored("auto")
    rows = hits(results, "student", "none")
    cells = [NOT_RUN] * 4 if rows is None else [*map(percent, rows), percent(rows)]
    names = [name.capitalize() for name in list(PACS.values())[1:]]
    return table([*names, "Mean"], [cells], text=0)


@shown
def auto_seconds() -> str:
    seconds = stored("auto_time")["seconds"]
    rows = [
        ["empty, with the weights downloaded from a nearby mirror", "10m", seconds["cold"]],
        ["filled by that run", "10m", seconds["again"]],
        ["only the weights", "3m", seconds["3m"]],
    ]
    return table(["Caches", "Budget", "Seconds"], rows, text=2)


@shown
def int8_accuracy() -> str:
    results = stored("auto")
    rows = [
        [label, f"`{adapter}`"]
        + [percent(hits(results, f"{pair}-photo:{run}", adapter)) for run in ("auto", "int8")]
        for label, pair in (("as they are", "pacs"), ("`c0` to `c6`", "renamed"))
        for adapter in ("auto", "none")
    ]
    return table(["Class names", "Adapter", "float32", "int8"], rows, text=2)
