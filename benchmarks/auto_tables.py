"""The results of benchmarks/auto.py as Markdown."""

from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path(__file__).parent / "results" / "auto.json"
PACS = {"photo": "photos", "art_painting": "paintings", "cartoon": "cartoons", "sketch": "sketches"}
OTHERS = {
    "office10": "Office-10",
    "digits": "Digits",
    "bar": "BAR",
    "dg-cifar": "DG-CIFAR",
    "b-cifar": "B-CIFAR",
}
NOT_RUN = "not run"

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


def table(header: list[str], rows: list[list[str]], text: int = 1) -> str:
    rule = ["---" if column < text else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def pacs_table(results: Results) -> str:
    rows = []
    for label, prefix in (("as they are", "pacs"), ("`c0` to `c6`", "renamed")):
        for adapter in ("auto", "none"):
            sources = [hits(results, f"{prefix}-{domain}:auto", adapter) for domain in PACS]
            whole = None if any(x is None for x in sources) else np.array(sources)
            rows.append([label, f"`{adapter}`", *map(percent, sources), percent(whole)])
    header = ["Class names", "Adapter", *(f"From {name}" for name in PACS.values()), "Mean"]
    return table(header, rows, text=2)


def others_table(results: Results) -> str:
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
    return f" ({gaps.mean():+.1f} ± {1.96 * gaps.std(ddof=1) / len(gaps) ** 0.5:.1f})"


def blood_table(results: Results) -> str:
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


def student_table(results: Results) -> str:
    rows = hits(results, "student", "none")
    cells = [NOT_RUN] * 4 if rows is None else [*map(percent, rows), percent(rows)]
    names = [name.capitalize() for name in list(PACS.values())[1:]]
    return table([*names, "Mean"], [cells], text=0)


TABLES = (pacs_table, blood_table, others_table, student_table)


def tables(results: Results) -> str:
    return "\n\n".join(make(results) for make in TABLES)
