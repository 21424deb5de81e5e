"""The file behind `--map`: pairs of an old and a new class name, in either order under a header."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.core.files import read_json, read_text
from anyshift.data.readers.cells import plain_values
from anyshift.data.readers.columns import column_key
from anyshift.data.readers.grids import (
    HEADER_WITHIN,
    MAX_CELL_LENGTH,
    Row,
    cell_text,
    tidy,
    tidy_row,
)
from anyshift.data.readers.scan import suffix
from anyshift.data.readers.workbooks import WORKBOOK_SUFFIXES, read_sheets
from anyshift.data.spreadsheets import unescape

_DELIMITERS = "=\t;,|"
_NOUN = "(label|class|category|name|value)"
_OLD = "old|from|original|before|previous|raw|alias|theirs?"
_NEW = "new|to|after|mapped|mapsto|mappedto|renamed|model|ours?"
# To some, the source is what is renamed. To others, it is the data that the model has learnt.
_UNCLEAR = f"{_OLD}|{_NEW}|source|target|src|dst|"


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Return each old name with its new one. Without a header, the old name comes first."""
    if suffix(path.name) == "json":
        content = read_json(path)
        names = content.values() if isinstance(content, dict) else [None]
        if not all(isinstance(name, str | int | float) for name in names):
            raise UserError(f'{path}: a class map in JSON is one object, as in {{"OLD": "NEW"}}.')
        return [(old, cell_text(new)) for old, new in content.items()]
    if suffix(path.name) in WORKBOOK_SUFFIXES:
        sheets = [rows for rows in read_sheets(path).values() if rows]
        with_header = [rows for rows in sheets if any(_columns(cells) for _, cells in rows)]
        if len(sheets := with_header or sheets) > 1:
            raise UserError(f"{path}: has several sheets. Head only the map's 'old' and 'new'.")
        return _pairs(sheets[0] if sheets else [], path)
    lines = enumerate(map(tidy, read_text(path).split("\n")), 1)
    kept = [(number, line) for number, line in lines if not re.match(r"# |```|sep=.?$", line)]
    # A header fixes the delimiter. Otherwise each line has the first one that splits it in two.
    headed = (x for _, line in kept for x in _DELIMITERS if _columns(_split(line, x)))
    delimiters = next(headed, _DELIMITERS)
    return _pairs([(number, _split(line, delimiters)) for number, line in kept], path)


def _split(line: str, delimiters: str) -> list[str]:
    splits = [
        tidy_row(next(csv.reader([line[:MAX_CELL_LENGTH]], delimiter=x, skipinitialspace=True), []))
        for x in delimiters
    ]
    return min(splits, key=lambda cells: (bool(cells), len(cells) != 2))


def _named(cells: Iterable[str], words: str) -> list[int]:
    pattern = f"{_NOUN}*({words}){_NOUN}*s?"
    return [at for at, x in enumerate(cells) if (k := column_key(x)) and re.fullmatch(pattern, k)]


def _columns(cells: list[str]) -> tuple[int, int] | None:
    """Return the places of the old and the new names, if this row is a header that says them."""
    old, new = _named(cells, _OLD), _named(cells, _NEW)
    if len(cells) == 2 and len(old + new) == 1 and _named(cells, ""):  # as in `label,new_label`
        old, new = old or [1 - new[0]], new or [1 - old[0]]
    return (old[0], new[0]) if len(old) == len(new) == 1 else None


def _pairs(rows: list[Row], path: Path) -> list[tuple[str, str]]:
    rows = [row for row in rows if row[1]]
    header, places = ["", ""], (0, 1)
    for at, (line, cells) in enumerate(rows):
        above = [row for row in rows[:at] if len(row[1]) == 2]  # a title, or else a first pair
        if (found := _columns(cells)) and not (above and found != (0, 1)):
            header, places = cells, found
            rows = above + [row for row in rows[at + 1 :] if row[1] != cells]
            break
        if found or (len(cells) == 2 == len(_named(cells, _UNCLEAR)) and not above):
            raise UserError(
                f"{path}, line {line}: cannot tell which of '{cells[0]}' and '{cells[1]}' holds "
                "the names to replace. Start the file with the header old,new, and put them first."
            )
        if above or at > HEADER_WITHIN:
            break
    old, new = (plain_values([unescape("".join(x[at : at + 1])) for _, x in rows]) for at in places)
    pairs = list(zip(old, new, strict=True))
    for (line, cells), pair in zip(rows, pairs, strict=True):
        if len(cells) > len(header) or not all(pair):
            raise UserError(
                f"{path}, line {line}: write one pair a line, as OLD=NEW, or head two columns "
                "'old' and 'new'."
            )
    if not pairs:
        raise UserError(f"{path}: holds no pairs. Write one a line, as OLD=NEW.")
    return pairs
