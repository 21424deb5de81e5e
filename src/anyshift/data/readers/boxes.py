"""The columns of a table that mark places in its images."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from anyshift.core.errors import UserError
from anyshift.data.listing import Mark
from anyshift.data.readers.cells import NOT_A_NUMBER
from anyshift.data.readers.columns import column_key

SIDES = ("left", "top", "right", "bottom")
BOX_ADVICE = "Give each box as the columns left, top, right and bottom, in the image's pixels."

_SPELLINGS = (
    SIDES,
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
)
# These do not say whether they give a corner or a centre, or they lack the far corner.
_UNCLEAR = (
    *(sides[:2] for sides in _SPELLINGS),
    ("x", "y"),
    ("cx", "cy"),
    ("xcenter", "ycenter"),
    ("centerx", "centery"),
    *((name,) for name in ("bbox", "bboxes", "boxes", "boundingbox")),
)
_AFFIX = re.compile(r"^b?box(?=[xy]|left|top|right|bottom)|(px|pixels)$")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[ '’](?=\d{3}\b)|,(?=\d{3}\.)|\.(?=\d{3},)")
_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")
_PLACEHOLDERS = ((0, 0, 0, 0), (-1, -1, -1, -1))  # what programs write for an image without a box


def box_columns(header: Sequence[str], taken: Collection[int], name: str) -> dict[str, int]:
    """Return the place of each of the `SIDES`, or nothing if the table lacks one of them."""
    keys = _keys(header, taken)
    sides = next((sides for sides in _SPELLINGS if set(sides) <= set(keys)), ())
    if twice := next((side for side in sides if keys.count(side) > 1), None):
        raise UserError(f"{name}: several columns are named '{twice}'. Keep one box in a row.")
    return dict(zip(SIDES, map(keys.index, sides), strict=False))


def unclear_box_columns(header: Sequence[str], taken: Collection[int]) -> list[int]:
    """Return the places of columns that give a position in a form that is not read."""
    keys = _keys(header, taken)
    names = next((names for names in _UNCLEAR if set(names) <= set(keys)), ())
    return [keys.index(name) for name in names]


def _keys(header: Sequence[str], taken: Collection[int]) -> list[str]:
    return ["" if at in taken else _AFFIX.sub("", column_key(x)) for at, x in enumerate(header)]


def parse_marks(rows: Sequence[Sequence[str]], places: Sequence[str]) -> list[Mark | None]:
    """Read the four cells of each row, which is called by its entry of `places` in messages."""
    rows = [[_GROUPED.sub("", unicodedata.normalize("NFKC", x)) for x in row] for row in rows]
    cells = [(cell, place) for row, place in zip(rows, places, strict=True) for cell in row]
    separated = [(cell, place) for cell, place in cells if re.search("[.,]", cell)]
    for separator in ".,":  # any other number with this separator shows it to be a decimal one
        found = [(cell, place) for cell, place in separated if separator in cell]
        if found and all(_THOUSANDS.fullmatch(cell) for cell, _ in found):
            cell, place = found[0]
            raise UserError(
                f"{place}: '{cell}' may have a decimal mark or a thousands separator. Write it as "
                f"{cell.replace(separator, '')} or as {cell.replace(separator, '.')}0."
            )
    return [_mark(row, place) for row, place in zip(rows, places, strict=True)]


def _mark(cells: Sequence[str], place: str) -> Mark | None:
    if all(cell.lower() in {*NOT_A_NUMBER, "", "-"} for cell in cells):
        return None
    numbers = [cell.replace(",", ".").replace("−", "-") for cell in cells]
    for side, cell, number in zip(SIDES, cells, numbers, strict=True):
        if not _NUMBER.fullmatch(number):
            raise UserError(
                f"{place}: the mark's {side} is {repr(cell) if cell else 'empty'}. Give four "
                "numbers of pixels, or none. For a point, right equals left and bottom equals top."
            )
    left, top, right, bottom = map(float, numbers)
    box = (left, top, right, bottom)
    if box in _PLACEHOLDERS:
        return None
    if left > right or top > bottom:
        raise UserError(
            f"{place}: the box {', '.join(cells)} ends before it starts. Right and bottom are the "
            "far corner, counted from the top left of the image, and not a width and a height."
        )
    if max(box) < 1.5 and (box == (0, 0, 1, 1) or not all(map(float.is_integer, box))):
        raise UserError(
            f"{place}: the mark {', '.join(cells)} is in fractions of the image. Multiply them by "
            "its width and height, to give pixels."
        )
    return Mark(box, place)
