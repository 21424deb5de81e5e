"""Generated inspection frames, of which some have a defect of a few pixels."""

import csv

import numpy as np
from PIL import Image

FRAME, DEFECT = (192, 128), 7
COLOURS = {"pit": (0, 0, 0), "stain": (0, 255, 255)}


def frame(kind, rng, size=FRAME):
    """Return a picture of uneven grey, and the box of its defect if `kind` is one."""
    light = Image.fromarray(rng.normal(rng.uniform(195, 215), 8, (4, 6)).astype("f4"))
    grey = np.array(light.resize(size, Image.Resampling.BICUBIC)) + rng.normal(0, 4, size[::-1])
    picture = Image.fromarray(grey.clip(0, 255).astype("u1")).convert("RGB")
    if kind not in COLOURS:
        return picture, None
    left, top = (int(rng.integers(0, side - DEFECT)) for side in size)
    picture.paste(COLOURS[kind], box := (left, top, left + DEFECT, top + DEFECT))
    return picture, box


def write_frames(folder, counts, seed=0, size=FRAME):
    """Write class folders, and beside `folder` a marks file of the same name."""
    rng, marks = np.random.default_rng(seed), [("path", "left", "top", "right", "bottom")]
    for kind, count in counts.items():
        (folder / kind).mkdir(parents=True)
        for number in range(count):
            picture, box = frame(kind, rng, size)
            picture.save(path := folder / kind / f"{seed}{kind}{number:03}.png")
            marks += [(path, *box)] if box else []
    with (folder.parent / f"{folder.name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(marks)
    return folder
