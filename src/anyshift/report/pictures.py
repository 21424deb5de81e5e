"""Pictures that live inside the page."""

import base64
import io
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image

from anyshift.data.decoding import in_region
from anyshift.report.answered import Answered

SMALL, LARGE = 160, 384  # the longer side of a picture in a gallery, and of one with a heat map
QUALITY = 80


class Card(NamedTuple):
    """An image as a gallery shows it."""

    path: str
    label: str  # empty if it has none
    answer: str
    confidence: float
    picture: str = ""  # empty in a list that is too long to show every picture
    heat_map: str = ""


def data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture_url(picture: Image.Image, side: int) -> str:
    """Return the address of a copy of `picture` that fits into a square of this side."""
    small, file = picture.convert("RGB"), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=QUALITY, optimize=True, comment=b"")
    return data_url(file.getvalue(), "image/jpeg")


def card(found: Answered, row: int) -> Card:
    """Return an image's card without its picture."""
    answer, confidence = found.classes[found.answers[row]], float(found.confidence[row])
    return Card(found.images.paths[row], found.label_of(row), answer, confidence)


def cards(found: Answered, rows: Iterable[int]) -> dict[int, Card]:
    """Return the card of each of these rows, in their order, with its picture."""
    shown, images = {int(row): card(found, row) for row in rows}, found.images
    # In the set's own order, since a video or an archive is slow to read in any other.
    for row, picture in zip(sorted(shown), images.originals(sorted(shown)), strict=True):
        url = picture_url(in_region(picture, images.decoding), SMALL)
        shown[row] = shown[row]._replace(picture=url)
    return shown
