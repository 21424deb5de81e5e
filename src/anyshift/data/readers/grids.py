"""The cells of a label file, whatever its format, and finding the header above them."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data.listing import FRAME_FRAGMENT
from anyshift.data.manifest import Manifest
from anyshift.data.readers.columns import COLUMN_NAMES, candidates, matches
from anyshift.data.readers.scan import IMAGE_SUFFIXES, suffix

MAX_CELL_LENGTH = 4096  # characters, in the columns that are used
HEADER_WITHIN = 30  # rows of titles and notes that may stand above the header
IMAGE_ENDING = rf"\.(?:{'|'.join(sorted(IMAGE_SUFFIXES))})"

_MENTION = re.compile(rf'{IMAGE_ENDING}"?(\s|[,;|])', re.IGNORECASE)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")

Row = tuple[int, list[str]]  # the line that a row starts on, and its cells


@dataclass
class Grid:
    """A grid holds the text of a label file before any column has a meaning."""

    header: list[str]
    """The header is empty if the file has none."""
    rows: list[Row]
    nested: dict[str, int] = field(default_factory=dict)
    """These columns hold lists or objects, first on the given line."""
    label_column: str | None = None
    """A tool's own format may say which column holds the labels."""


def tidy(cell: str) -> str:
    return _COLOUR_CODE.sub("", cell).strip().strip("\ufeff\u200b\x1a").strip()


def tidy_row(cells: Iterable[str]) -> list[str]:
    """Tidy each cell, and drop the empty ones at the end."""
    row = [tidy(cell) for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row


def names_image(cell: str) -> bool:
    return suffix(FRAME_FRAGMENT.sub("", cell)) in IMAGE_SUFFIXES


def cell_text(value: Any) -> str:
    """Write a typed value as the text that a CSV file would have for it."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)


def long_cell_error(name: str, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: a value is longer than the limit of {MAX_CELL_LENGTH:,} characters. "
        "Shorten it, or close its quote."
    )


def grid_of_records(records: Iterable[tuple[int, Mapping[str, Any]]]) -> Grid:
    """Make a grid from numbered records, whose keys are the columns. `["cat"]` counts as `cat`."""
    places: dict[str, int] = {}
    grid = Grid([], [])
    for line, record in records:
        cells = {}
        for key, value in record.items():
            if isinstance(value, list) and len(value) <= 1:
                value = value[0] if value else None
            if isinstance(value, list | dict):
                grid.nested.setdefault(key, line)
            cells[places.setdefault(key, len(places))] = cell_text(value)
        if row := tidy_row(cells.get(at, "") for at in range(max(cells, default=-1) + 1)):
            grid.rows.append((line, row))
    grid.header = list(places)
    return grid


def find_header(top: Sequence[Row], manifest: Manifest) -> tuple[tuple[int, int], Row] | None:
    """Find the header among a table's first rows, with a score to compare readings by.

    It is the row above the first image that has the most known column names. If none names the
    column of paths, it is the row right above the values.
    """
    chosen = [column for column in (manifest.path_column, manifest.label_column) if column]
    best = None
    for line, cells in top[:HEADER_WITHIN]:
        if not cells[0].startswith("#") and any(map(names_image, cells)):
            break
        asked = sum(bool(matches(cells, column)) for column in chosen if not column.isdecimal())
        if asked or candidates(cells, "path"):
            known = sum(bool(candidates(cells, column)) for column in COLUMN_NAMES)
            score = (known + 2 * asked, len(cells))
            if not best or score > best[0]:
                best = score, (line, cells)
    if (not best or best[0][1] == 1) and (row := _unknown_header(top)):
        return (best[0][0] if best else 0, len(row[1])), row
    return best


def _unknown_header(top: Sequence[Row]) -> Row | None:
    rows = [row for row in top if not row[1][0].startswith("#")]
    first = next((at for at, (_, cells) in enumerate(rows) if any(map(names_image, cells))), None)
    if any(_MENTION.search(cell) for _, cells in rows[:first] for cell in cells):
        return None  # a path is cut in two, so this is not the delimiter
    if first is None:  # the images are named without their suffixes
        pairs = enumerate(pairwise(len(cells) for _, cells in rows), 1)
        first = next((at for at, (above, below) in pairs if above >= below > 1), 0)
    if not first:
        return None
    cells, below = rows[first - 1][1], [cells for _, cells in rows[first:]]
    if not len(cells) >= max(map(len, below)) > 1:
        return None
    # A header differs from the values under it: it has words, and none of them recurs.
    recurs = any(a == b != "" for row in below if row != cells for a, b in zip(cells, row))  # noqa: B905
    worded = sum(any(map(str.isalpha, cell)) for cell in cells) > 1
    return rows[first - 1] if worded and not recurs else None
