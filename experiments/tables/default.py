"""The results of experiments/auto.py and auto_time.py."""

from typing import Any

import numpy as np

from tables import NOT_RUN, paired_gain, shown, stored, table

OTHERS = {
    "pacs-photo": "PACS, from photos",
    "renamed-photo": "The same with the classes named `c0` to `c6`",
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
    names = "SigLIP and DINOv2" if len(results[run]["encoders"]) > 1 else "SigLIP"
    anchors = "names" if results[run]["settings"]["probe"]["anchor"] else "no names"
    return f"{names}, {anchors}, {results[run]['training_images']:,} images"


@shown
def auto_others() -> str:
    results = stored("auto")
    rows = []
    for name, label in OTHERS.items():
        ours = hits(results, f"{name}:auto", "none")
        row = [label, chosen(results, f"{name}:auto"), percent(ours)]
        theirs = hits(results, f"{name}:erm", "ttbn")
        lead = _lead(ours, theirs, same_pictures=name == "dg-cifar")
        rows.append([*row, lead and percent(theirs) + lead])
    return table(["Set", "The default used", "The default", "ResNet-18 with TTBN"], rows, text=2)


def _lead(ours: np.ndarray | None, theirs: np.ndarray | None, same_pictures: bool) -> str:
    """`auto`'s lead with a paired 95% interval. Copies of one picture count as one."""
    if ours is None or theirs is None:
        return ""
    gaps = 100 * ((ours - theirs).mean(0) if same_pictures else (ours - theirs).ravel())
    return f" ({paired_gain(gaps)})"


@shown
def auto_seconds() -> str:
    found = stored("auto_time")
    train, field, speed = found["training"], found["field_work"], found["speeds"]
    budget, gap = found["busy_budget"]["seconds"], found["rounding"]
    rows = [
        ["`train` on 1,000 images", f"{train['cold']:.0f} s"],
        ["The same with their embeddings cached", f"{train['cached']:.0f} s"],
        ["`train --field --budget 3m`, while others fill both cores", f"{budget:.0f} s"],
        ["`label --no-page` on 1,000 cached images", f"{field['label']} s"],
        ["`update` on 1,000 cached images", f"{field['update']} s"],
        [
            "Choosing alone, among 10,000 and 100,000 embeddings",
            f"{field['choose 10000']} s, {field['choose 100000']} s",
        ],
        ["Refitting alone, likewise", f"{field['refit 10000']} s, {field['refit 100000']} s"],
        ["Images a second: both encoders in int8", speed["default"]],
        ["Images a second: SigLIP alone in float32", speed["siglip"]],
        [
            "Blood cells that get one label in int8 and with rounded weights alone",
            "{same} of {images}".format(**gap),
        ],
        ["The gap in their probabilities: mean and largest", "{mean}, {largest}".format(**gap)],
    ]
    return table(["What", "Measured"], rows)
