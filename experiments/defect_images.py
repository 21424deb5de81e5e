"""Generated inspection images: a textured surface, of which some have one small defect."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SMALLEST, LARGEST = 12, 30  # a defect's length, in pixels


def surface(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Return brushed metal under uneven light, with grain, stains and a few seams."""
    width, height = size

    def noise(across: int, down: int, spread: float) -> np.ndarray:
        coarse = rng.normal(0, spread, (height // down + 2, width // across + 2)).astype("f4")
        return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))

    grey = rng.uniform(110, 160) + noise(400, 400, 12) + noise(40, 40, 4) + noise(60, 2, 6)
    grey += rng.standard_normal((height, width), "f4") * 5
    for x in rng.integers(0, width, 3):
        grey[:, x : x + 4] -= 40
    return Image.fromarray(grey.clip(0, 255).astype("u1"))


def add_defect(image: Image.Image, kind: str, rng: np.random.Generator) -> tuple[int, ...]:
    """Draw a dark `pit` or a bright `scratch`, and return its box."""
    length = int(rng.integers(SMALLEST, LARGEST + 1))
    left, top = (int(rng.integers(0, side - length)) for side in image.size)
    mask = Image.new("L", (length, length))
    if kind == "pit":
        ImageDraw.Draw(mask).ellipse((0, length * 0.15, length, length * 0.85), fill=130)
    else:
        ImageDraw.Draw(mask).line((0, 0, length, length), fill=190, width=3)
    mask = mask.rotate(90 * int(rng.integers(4))).filter(ImageFilter.GaussianBlur(0.7))
    image.paste(20 if kind == "pit" else 245, (left, top), mask)
    return left, top, left + length, top + length


def write_set(root: Path, size: tuple[int, int], counts: dict[str, int], kinds: list[str]) -> None:
    """Write `counts` images of each class for each domain, and `boxes.csv`."""
    rng, boxes = np.random.default_rng(list(size)), []
    for domain, count in counts.items():
        for kind in ["good", *kinds]:
            (root / domain / kind).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                image, path = surface(size, rng), f"{domain}/{kind}/{number:03}.jpg"
                boxes += [(path, *add_defect(image, kind, rng))] if kind != "good" else []
                image.save(root / path, quality=90)
    with (root / "boxes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "left", "top", "right", "bottom"), *boxes])
