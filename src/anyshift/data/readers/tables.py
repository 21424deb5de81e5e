"""From a label file's cells to its paths, labels and optional columns. No image is looked at."""

import logging
import re
from dataclasses import dataclass, field

from anyshift.core.errors import UserError
from anyshift.data.listing import Mark
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, format_list, means_unlabelled
from anyshift.data.readers import label_studio
from anyshift.data.readers.boxes import (
    BOX_ADVICE,
    SIDES,
    box_columns,
    parse_marks,
    unclear_box_columns,
)
from anyshift.data.readers.cells import group_values, is_ticked, label_values, split_values
from anyshift.data.readers.columns import (
    candidates,
    column_key,
    find_columns,
    guess_columns,
    is_row_number,
)
from anyshift.data.readers.delimited import no_header, parse_delimited
from anyshift.data.readers.grids import MAX_CELL_LENGTH, Grid, Row, long_cell_error, names_image
from anyshift.data.readers.provenance import Doubt, doubt_labels
from anyshift.data.readers.scan import suffix
from anyshift.data.readers.workbooks import WORKBOOK_SUFFIXES
from anyshift.data.spreadsheets import unescape

log = logging.getLogger(__name__)

_FOOTER = re.compile(r"```|(grand |sub)?totals?:?", re.IGNORECASE)
SAMPLE_COLUMNS = {"path", "label", "sampling", "draw_order", "skipped", "anyshift_id", *SIDES}
# These columns are never taken for the label merely because they stand beside the path.
_NOT_A_LABEL = re.compile(
    r"text|caption|prompt|description|comments?|notes?|url|width|height|size|date|time(stamp)?"
    r"|confidence|score|prob(ability)?|pred.*|guess|fold|index|(patient|subject|lesion)?id"
)


@dataclass
class Table:
    columns: dict[str, list[str]]
    """The columns are `path`, `label`, and whichever optional ones the file has."""
    header: list[str]
    """The header is as written, and empty for a list."""
    is_list: bool = False
    """A list has paths and labels under no known names, or under none at all."""
    inferred: bool = False
    """The labels were found by their place or their form, and not by their column's name."""
    doubt: Doubt | None = None
    """There is a doubt if the labels may not be true ones."""
    why_unlabelled: str = ""
    """This says what to do if the file has spare columns and none was taken for the label."""
    lines: list[int] = field(default_factory=list)
    """Each row starts on this line of the file."""
    marks: list[Mark | None] = field(default_factory=list)
    """If the file has a row for each box, this has each row's mark. Otherwise it is empty."""


def parse_table(text: str, name: str) -> Table:
    """Read the text of a CSV file or a list, which is called `name` in messages."""
    return table_of(parse_delimited(text, Manifest(name)), Manifest(name))


def table_of(grid: Grid, manifest: Manifest) -> Table:
    """Give the columns of `grid` their meaning, by the manifest's choices or the usual names."""
    name = str(manifest)
    if not grid.rows:
        raise UserError(f"{name}: lists no images.")
    if not grid.header:
        places, width = _numbered_places(grid, manifest)
        table = Table(_columns(grid.rows, places, width, name), [], is_list=True)
        table.lines = list(map(int, table.columns.pop("line")))
        table.doubt = doubt_labels(grid, name)
        return table
    if from_label_studio := label_studio.is_export(grid.header):
        grid = label_studio.without_bookkeeping(grid, manifest)
    header, table = grid.header, Table({}, grid.header)
    # The sample that `estimate` writes is read under the same flags as the images it came from.
    path_column = None if {"path"} < set(header) <= SAMPLE_COLUMNS else manifest.path_column
    label_column = manifest.label_column or grid.label_column
    places = find_columns(header, name, path_column, label_column, _optional(header, manifest))
    if "path" not in places:
        places["path"] = _path_by_content(grid, places, name)
        table.is_list = len(places) == 1 and len(header) == 2
    unread = _add_boxes(grid, places, manifest)
    if not manifest.label_column:
        grid = _infer_label(grid, places, table, name)
    for column, at in places.items():
        if line := grid.nested.get(grid.header[at]):
            raise UserError(
                f"{name}, line {line}: '{grid.header[at]}' holds several values, and an image has "
                f"one {column}. Keep one, or choose other columns with --path-column and "
                "--label-column."
            )
    flat = ["" if cell in grid.nested else cell for cell in grid.header]
    guessed = guess_columns(flat, places, manifest)
    if "domain" in guessed:
        log.info(f"{name}: its domains are in the column '{flat[guessed['domain']]}'.")
    table.columns = _columns(grid.rows, places | guessed, len(grid.header), name)
    if from_label_studio:
        table.columns = label_studio.one_row_an_image(table.columns, name)
    table.lines = list(map(int, table.columns.pop("line")))
    if places.keys() >= set(SIDES):
        boxes = zip(*(table.columns.pop(side) for side in SIDES), strict=True)
        table.marks = parse_marks(list(boxes), [f"{name}, line {line}" for line in table.lines])
        if any(table.marks):
            sides = format_list(header[places[side]] for side in SIDES)
            log.info(f"{name}: its boxes ({sides}) are read as marks.")
    table.doubt = doubt_labels(grid, name)
    if unread and not (table.doubt and table.doubt.certain):
        table.marks = [None] * len(table.lines)
        log.warning(f"{name}: its columns {format_list(unread)} are not marks. {BOX_ADVICE}")
    return table


def _add_boxes(grid: Grid, places: dict[str, int], manifest: Manifest) -> list[str]:
    """Add the columns of boxes to `places`, or return their names if their form is not read."""
    taken = {at for column, at in places.items() if column != "label" or manifest.label_column}
    if sides := box_columns(grid.header, taken, str(manifest)):
        places |= sides
        return []
    unclear = unclear_box_columns(grid.header, taken)
    if places.get("label") in unclear:  # beside `x`, a `y` is no label
        del places["label"]
    return [grid.header[at] for at in unclear]


def _optional(header: list[str], manifest: Manifest) -> dict[str, str]:
    """Return the chosen optional columns. A sample that anyshift wrote cannot have them."""
    chosen = manifest.optional_columns
    if chosen and set(header) <= SAMPLE_COLUMNS:
        names = format_list(f"'{name}'" for name in chosen.values())
        log.warning(f"{manifest}: has only paths and labels, so it is read without {names}.")
        return {}
    return chosen


def _body(grid: Grid) -> list[list[str]]:
    """Return the rows that are neither comments nor totals."""
    return [
        cells
        for _, cells in grid.rows
        if not _FOOTER.fullmatch(cells[0]) and (cells[0][:1] != "#" or names_image(cells[0]))
    ]


def _values(grid: Grid, at: int) -> list[str]:
    return [cells[at] if at < len(cells) else "" for cells in _body(grid)]


def _numbered_places(grid: Grid, manifest: Manifest) -> tuple[dict[str, int], int]:
    """Return the columns of a file without a header, and the number of cells a row may have."""
    name, width = str(manifest), max(2, *(len(cells) for _, cells in grid.rows))
    numbers = [str(number + 1) for number in range(width)]
    chosen = manifest.path_column, manifest.label_column, manifest.optional_columns
    places = find_columns(numbers, name, *chosen)
    places.setdefault("path", int(places.get("label") == 0))
    if "label" not in places:
        if wide := next((line for line, cells in grid.rows if len(cells) > 2), None):
            raise no_header(name, wide)
        places["label"] = 1 - places["path"]
        line, cells = grid.rows[0]
        if not manifest.path_column and names_image(cells[-1]) and not names_image(cells[0]):
            raise no_header(name, line)
    return places, width


def _spare(grid: Grid, places: dict[str, int]) -> list[int]:
    taken = set(places.values())
    return [at for at, cell in enumerate(grid.header) if not (at in taken or is_row_number(cell))]


def _path_by_content(grid: Grid, places: dict[str, int], name: str) -> int:
    """Return the one column of image files, or the first of two columns."""
    boxes = box_columns(grid.header, places.values(), name)
    spare = _spare(grid, places | boxes)
    files = [at for at in spare if any(map(names_image, _values(grid, at)))]
    if len(files) == 1:
        return files[0]
    if not files and spare and len(spare) + ("label" in places) <= 2:
        return max(spare, key=lambda at: len(set(_values(grid, at))))  # labels recur; names do not
    raise UserError(
        f"{name}: cannot tell which of {format_list(filter(None, grid.header), 8)} names the "
        "images. Choose it with --path-column."
    )


def _infer_label(grid: Grid, places: dict[str, int], table: Table, name: str) -> Grid:
    """Find labels that are one-hot or under an unknown name, and add their place to `places`."""
    if binary := _one_hot_columns(grid, places):
        for column in [column for column, at in places.items() if at in binary]:
            del places[column]
        return _from_one_hot(grid, binary, places, table, name)
    spare = _spare(grid, places)
    if "label" in places or not spare:
        return grid
    if len(spare) == 1 and (table.is_list or _could_be_labels(grid, spare[0])):
        log.info(f"{name}: its labels are in the column '{grid.header[spare[0]]}'.")
        places["label"], table.inferred = spare[0], True
    else:
        table.why_unlabelled = (
            f"none of {format_list((grid.header[at] for at in spare), 8)} is named 'label'. "
            "If one of them holds the labels, name it with --label-column."
        )
    return grid


def _ones(binary: list[int], cells: list[str]) -> list[int]:
    return [at for at in binary if at < len(cells) and is_ticked(cells[at])]


def _one_hot_columns(grid: Grid, places: dict[str, int]) -> list[int]:
    """Return the places of the classes' columns, if the table has one for each class."""
    rows = _body(grid)

    def is_binary(at: int) -> bool:
        return all(is_ticked(cells[at]) is not None for cells in rows if at < len(cells))

    if "label" in places and not is_binary(places["label"]):
        return []
    spare = _spare(grid, {"path": places["path"]})
    binary = [at for at in spare if is_binary(at) and any(any(row[at : at + 1]) for row in rows)]
    if not (sides := {places.get(side) for side in SIDES}) <= set(binary):  # classes may be sides
        binary = [at for at in binary if at not in sides]
    counts = {len(_ones(binary, cells)) for cells in rows}
    if "label" in places:  # among one-hot columns, a class may be called `y` or `target`
        return binary if places["label"] in binary and len(binary) > 2 and counts == {1} else []
    # Among other columns, flags such as `is_blurred` are not classes.
    alone = all(map(is_binary, _spare(grid, places)))
    return binary if len(binary) > 1 and (counts == {1} or (alone and any(counts))) else []


def _from_one_hot(
    grid: Grid, binary: list[int], places: dict[str, int], table: Table, name: str
) -> Grid:
    """Put each row's class into the first of the one-hot columns."""
    rows, unmarked = [], 0
    for line, cells in grid.rows:
        classes = [grid.header[at] for at in _ones(binary, cells)]
        if _FOOTER.fullmatch(cells[0]):
            classes = []
        elif len(classes) > 1:
            table.why_unlabelled = (
                f"line {line} marks several classes ({format_list(classes)}), and an image has "
                "one. Keep one mark a row, or learn one column's 0 and 1 with --label-column."
            )
            return grid
        else:
            unmarked += not classes
        cells = cells + [""] * (len(grid.header) - len(cells))
        cells[binary[0]] = classes[0] if classes and not means_unlabelled(classes[0]) else ""
        rows.append((line, cells))
    log.info(f"{name}: read as one-hot labels ({format_list(grid.header[at] for at in binary)}).")
    if unmarked:
        log.warning(
            f"{name}: {unmarked} rows mark no class, and are read as unlabelled. If they are a "
            "class of their own, add a column for it."
        )
    places["label"], table.inferred = binary[0], True
    # A class may be called `patient` or `factory`, and its column must not be read again.
    header = ["" if at in binary[1:] else cell for at, cell in enumerate(grid.header)]
    return Grid(header, rows, grid.nested)


def _could_be_labels(grid: Grid, at: int) -> bool:
    """Tell whether a column's values recur as classes do, unlike captions and measurements."""
    values = [value for value in _values(grid, at) if value]
    distinct = set(values)
    return not (
        _NOT_A_LABEL.fullmatch(column_key(grid.header[at]))
        or grid.header[at] in grid.nested
        or candidates([grid.header[at]], "path")
        or len(distinct) > max(3, 0.8 * len(values))
        or any(names_image(value) or re.fullmatch(r"-?\d*[.,]0*+\d+", value) for value in distinct)
    )


def _columns(
    rows: list[Row], places: dict[str, int], width: int, name: str
) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {column: [] for column in ("label", *places)}
    lines, pathless, typed = [], [], suffix(name) in WORKBOOK_SUFFIXES
    for line, cells in rows:
        values = {column: cells[at] if at < len(cells) else "" for column, at in places.items()}
        if cells and cells[0].startswith("#") and not names_image(values["path"]):
            continue
        if len(cells) > width:
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells under {width} column names. "
                + ("Name each column." if typed else "Put quotes around a value with a delimiter.")
            )
        if any("\n" in value for value in values.values()):
            raise UserError(f"{name}, line {line}: a value spans lines. Is a quote left open?")
        if max(map(len, values.values())) > MAX_CELL_LENGTH:
            raise long_cell_error(name, line)
        if not values["path"] or _FOOTER.fullmatch(values["path"]):
            pathless.append(str(line))
            continue
        lines.append(str(line))
        for column, cells_so_far in columns.items():
            value = unescape(values.get(column, ""))
            cells_so_far.append(value if column == "path" else composed(value))
    if pathless:
        log.warning(f"{name}: passed over lines with no path: {format_list(pathless)}.")
    if not columns["path"]:
        raise UserError(f"{name}: lists no images.")
    if "split" in columns:
        columns["split"] = split_values(columns["split"], name)
    for column in columns.keys() & {"group", "domain"}:
        columns[column] = group_values(columns[column])
    columns["label"] = label_values(columns["label"], name)
    return columns | {"line": lines}
