"""Draw the sheet of all corruptions: `python experiments/corruption_sheet.py`."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from anyshift.transforms.corruptions import CORRUPTIONS, corrupt

TILE, CAPTION, GAP, COLUMNS = 112, 18, 8, 4


def scene() -> Image.Image:
    """A house in a field: flat colours, gradients, fine lines and some grey."""
    height = np.linspace(0, 1, 448)[:, None, None]
    sky = (1 - height) * [40, 100, 190] + height * [215, 225, 235]
    picture = Image.fromarray(np.repeat(sky, 448, axis=1).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((320, 35, 400, 115), "#f5c842")
    draw.polygon([(150, 300), (320, 150), (520, 300)], "#707070")
    draw.ellipse((-250, 250, 400, 620), "#4c7d3a")
    draw.ellipse((120, 275, 700, 640), "#3a6630")
    draw.rectangle((60, 200, 240, 340), "#b5483a")
    draw.polygon([(40, 200), (150, 110), (260, 200)], "#35302e")
    draw.rectangle((170, 255, 215, 340), "#27415f")
    for x, y in (84, 230), (114, 230), (84, 260), (114, 260):
        draw.rectangle((x, y, x + 24, y + 24), "#f0e6c0")
    draw.rectangle((345, 270, 363, 360), "#4d3520")
    draw.ellipse((300, 185, 408, 295), "#1f4d2a")
    draw.rectangle((0, 392, 448, 398), "#e8e2d5")
    for x in range(8, 448, 24):
        draw.rectangle((x, 372, x + 8, 430), "#e8e2d5")
    return picture


def sheet(picture: Image.Image, severity: int) -> Image.Image:
    """Each corruption twice: at 32 px, enlarged, and at 224 px, reduced."""
    names = ["clean", *CORRUPTIONS]
    width, height = 2 * TILE + GAP, TILE + CAPTION
    page = Image.new("RGB", (COLUMNS * width - GAP, len(names) // COLUMNS * height), "white")
    font = ImageFont.load_default(13)
    for i, name in enumerate(names):
        left, top = i % COLUMNS * width, i // COLUMNS * height
        ImageDraw.Draw(page).text((left, top + 1), name, "black", font)
        for j, side in enumerate((32, 224)):
            pixels = np.asarray(ImageOps.fit(picture, (side, side)))[None]
            tile = Image.fromarray((corrupt(pixels, name, severity) if i else pixels)[0])
            tile = tile.resize((TILE, TILE), Image.Resampling.BOX)
            page.paste(tile, (left + j * TILE, top + CAPTION))
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="your own picture, in place of the drawing")
    parser.add_argument("--severity", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("docs/images/corruptions.jpg"))
    arguments = parser.parse_args()
    picture = Image.open(arguments.picture).convert("RGB") if arguments.picture else scene()
    sheet(picture, arguments.severity).save(arguments.out, quality=88, subsampling=0)
