"""Splitting text into cells: CSV with any usual delimiter, and lists of `path label` lines."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.data.manifest import Manifest
from anyshift.data.names import split_named
from anyshift.data.readers.grids import (
    HEADER_WITHIN,
    IMAGE_ENDING,
    MAX_CELL_LENGTH,
    Grid,
    Row,
    find_header,
    long_cell_error,
    names_image,
    tidy,
    tidy_row,
)
from anyshift.data.readers.headings import grid_under

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_START = 100_000  # characters that the format is judged by
_LIST_LINE = re.compile(rf'"?(.*{IMAGE_ENDING})"?(?:\s+(.*))?', re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def parse_delimited(text: str, manifest: Manifest) -> Grid:
    name = str(manifest)
    if rows := _voc_rows(text, manifest):
        return Grid([], rows)
    if found := _find_delimiter(text[:_START], manifest):
        return grid_under(found[1], _rows(text, found[0], name), manifest)
    numbered = bool(manifest.path_column or manifest.label_column)
    if match := re.search(rf'{IMAGE_ENDING}"? *([,;|])', text[:_START], re.IGNORECASE):
        first = text.count("\n", 0, match.start()) + 1  # titles stand above it
        return Grid([], [row for row in _rows(text, match[1], name) if row[0] >= first])
    if manifest.path_column:  # the path is not first, so no suffix marks its end
        delimiter = max(_DELIMITERS, key=text[:_START].count)
        return Grid([], list(_rows(text, delimiter if delimiter in text else " ", name)))
    return Grid([], _list_rows(text, name, split_words=numbered))


def no_header(name: str, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: cannot tell the path from the label. Add a header that names a "
        "'path' and a 'label' column, or give their numbers with --path-column and "
        "--label-column. A label of several words may be put in quotes."
    )


def _voc_rows(text: str, manifest: Manifest) -> list[Row]:
    """Read a Pascal VOC class list, known by its folder or by its right-aligned numbers.

    In it, 1 is present and -1 is absent. A difficult image has 0, and VOC leaves it out.
    """
    gap = r"\s+" if "ImageSets" in Path(manifest).absolute().parts else " (?: |(?=-))"
    pattern, rows = re.compile(rf"(\S+){gap}(-1|0|1)"), []
    for number, line in enumerate(text.split("\n"), 1):
        if match := pattern.fullmatch(line := tidy(line)):
            rows.append((number, [match[1], "" if match[2] == "0" else match[2]]))
        elif line:
            return []
    if not any(cells[1] == "-1" for _, cells in rows):
        return []
    log.info(f"{manifest}: a VOC class list, where -1 is absent, 1 is present and 0 has no label.")
    return rows


def _rows(text: str, delimiter: str, name: str) -> Iterator[Row]:
    """Yield each row that has content, and the line that it starts on.

    With no `name`, this is a trial of `delimiter`, and an open quote is not an error.
    """
    # An open quote swallows the extra line, which is how it is noticed.
    reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=delimiter, skipinitialspace=True)
    line, last = 1, text.count("\n") + 2
    try:
        for row in reader:
            if name and row and reader.line_num == last:
                raise UserError(f"{name}, line {line}: a quote is never closed.")
            if cells := tidy_row(row):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:  # the module's own, higher limit on a cell
        raise long_cell_error(name, line) from error


def _find_delimiter(start: str, manifest: Manifest) -> tuple[str, Row] | None:
    """Return the delimiter that gives the best header, and that header."""
    best, most = None, (0, 0)
    for delimiter in f"{_DELIMITERS} ":
        top = list(islice(_rows(start, delimiter, ""), 2 * HEADER_WITHIN))
        if not (found := find_header(top, manifest)) or found[0] <= most:
            continue
        line, cells = found[1]
        if delimiter == " ":
            # Spaces also lie within titles, paths and labels, so they need more evidence.
            widths = {len(row) for number, row in top if number > line}
            if most[1] > 1 or found[0] < (2, 3) or widths != {len(cells)}:
                continue
        # A lone word such as "Images" may be the title of a list with labels.
        if len(cells) > 1 or not re.search(
            rf'{IMAGE_ENDING}"?[ ,;\t|]+[^\s,;|]', start, re.IGNORECASE
        ):
            best, most = (delimiter, found[1]), found[0]
    return best


def _list_rows(text: str, name: str, split_words: bool) -> list[Row]:
    """Split each line after its path. Unless `split_words`, all the rest is the label."""
    lines = [(number, tidy(line)) for number, line in enumerate(text.split("\n"), 1)]
    if long := next((number for number, line in lines if len(line) > MAX_CELL_LENGTH), None):
        raise long_cell_error(name, long)
    matches = [(number, line, _LIST_LINE.fullmatch(line)) for number, line in lines if line]
    first = next((number for number, _, match in matches if match), 0)  # titles stand above it
    rows = []
    for number, line, match in matches:
        if match:
            rows.append((number, [match[1], match[2] or ""]))
        elif number > first and not line.startswith("#"):
            if not first and not re.fullmatch(r".*\S\s+-?\d+", line):
                raise no_header(name, number)
            rows.append((number, line.split() if split_words else line.rsplit(None, 1)))
    if not first and not split_words:
        # Without suffixes, the extra columns of `a17 3 1` would become part of its path.
        ends = [cells[0].split()[1:] for _, cells in rows]
        if ends and all(words and _NUMBER.fullmatch(words[-1]) for words in ends):
            log.warning(f"{name}: only the last number of each line is read as its label.")
    rows = [(number, [cells[0], *_cells(cells[1:], split_words)]) for number, cells in rows]
    if not split_words:
        _check_one_column(rows, name)
    return [(number, [cell.strip('"') for cell in cells]) for number, cells in rows]


def _cells(rest: list[str], split_words: bool) -> list[str]:
    """Split what follows a path at its tabs, or else, if `split_words`, at its spaces."""
    if len(rest) == 1 and "\t" in rest[0]:
        return tidy_row(rest[0].split("\t"))
    return re.findall(r'"[^"]*"|\S+', " ".join(rest)) if split_words else rest


def _check_one_column(rows: list[Row], name: str) -> None:
    """Refuse labels that are several columns, as `cat 0.9` is and `pole vault` is not."""
    labels: dict[tuple[str, ...], int] = {}  # the words of each label, and its first line
    for line, cells in rows:
        if len(cells) == 2 and cells[1]:
            labels.setdefault(tuple(_cells(cells[1:], split_words=True)), line)
    for words, line in labels.items():
        numbers = all(map(_NUMBER.fullmatch, words))
        extends = words[:-1] in labels and re.fullmatch(r"0?\.\d+", words[-1])  # `cat`, `cat 0.9`
        quoted = words[0].startswith('"')
        if len(words) > 1 and (numbers or extends or quoted or any(map(names_image, words))):
            raise no_header(name, line)
    if not labels or min(map(len, labels)) < 2:
        return
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        edges, others = {words[end] for words in labels}, {words[rest] for words in labels}
        splits = len(edges) > 1 and all(map(split_named, edges))
        # `grade 1` and `grade 2` are labels, but `cat 1` and `dog 2` are two columns.
        if splits or (len(others) > 1 and all(map(_NUMBER.fullmatch, edges))):
            raise no_header(name, min(labels.values()))
    log.warning(
        f"{name}: all that follows a path is read as one label, such as "
        f"'{' '.join(next(iter(labels)))}'. If those are several columns, give the label's number "
        "with --label-column. If they are not, put the labels in quotes."
    )
