"""Generate the images of the inspection-line guide, and stand in for whoever labels them.

python scripts/plates.py images FOLDER
python scripts/plates.py labels FOLDER/labels.csv
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIDE = 224  # pixels
TRUTH = ".truth.json"  # the class of each image that has no class folder
# Each folder's plant, its good and its scratched plates, and whether it has class folders.
FOLDERS = {
    "good-parts": ("a", 60, 0, True),
    "plant-a": ("a", 285, 15, False),
    "plant-b": ("b", 285, 15, False),
    "scrap-a": ("a", 0, 40, True),
    "scrap-b": ("b", 0, 40, True),
    "proof-a": ("a", 0, 50, True),
    "proof-b": ("b", 0, 50, True),
    "test-a": ("a", 100, 50, True),
    "test-b": ("b", 100, 50, True),
}


def plate(plant: str, scratched: bool, rng: np.random.Generator) -> Image.Image:
    """Return brushed metal. Plant B brushes it the other way, under a yellow lamp."""

    def noise(across: int, down: int, spread: float) -> np.ndarray:
        coarse = rng.normal(0, spread, (SIDE // down + 2, SIDE // across + 2)).astype("f4")
        return np.asarray(Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BICUBIC))

    grain = noise(60, 2, 6) if plant == "a" else noise(2, 60, 9)
    grey = rng.uniform(120, 170) + noise(200, 200, 10) + noise(30, 30, 4) + grain + noise(1, 1, 5)
    image = Image.fromarray(grey.clip(0, 255).astype("u1"))
    if scratched:
        centre, angle = rng.uniform(25, SIDE - 25, 2), rng.uniform(0, np.pi)
        reach = rng.uniform(10, 20) * np.array([np.cos(angle), np.sin(angle)])
        mask, depth = Image.new("L", image.size), int(rng.uniform(120, 220))
        ImageDraw.Draw(mask).line([*(centre - reach), *(centre + reach)], depth, width=2)
        image.paste(30, mask=mask.filter(ImageFilter.GaussianBlur(0.6)))
    lamp = (1, 1, 1) if plant == "a" else (1, 0.85, 0.6)
    return Image.fromarray((np.asarray(image)[..., None] * lamp).astype("u1"))


def write_images(root: Path, seed: int = 0) -> None:
    rng, truth = np.random.default_rng(seed), {}
    root.mkdir(parents=True)
    for folder, (plant, good, scratched, is_sorted) in FOLDERS.items():
        for number, rank in enumerate(rng.permutation(good + scratched)):
            label = "good" if rank < good else "scratch"
            path = root / folder / (label * is_sorted) / f"{folder}-{number:03}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            plate(plant, label == "scratch", rng).save(path, quality=92)
            truth[path.name] = label
    (root / TRUTH).write_text(json.dumps(truth), "utf-8")


def write_labels(file: Path) -> None:
    """Fill in a label file that lies beside the images' folders."""
    truth = json.loads((file.parent / TRUTH).read_text("utf-8"))
    rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": truth[Path(row["path"]).name]} for row in rows)


if __name__ == "__main__":
    actions = {"images": write_images, "labels": write_labels}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=actions)
    parser.add_argument("path", type=Path)
    given = parser.parse_args()
    actions[given.action](given.path)
