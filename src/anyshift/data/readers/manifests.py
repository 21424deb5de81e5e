"""Label files of any format, as a listing of the images that they name."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.core.files import read_text
from anyshift.data.listing import FRAME_FRAGMENT, Listing, list_files
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, format_list, match_classes, natural
from anyshift.data.picture_ids import PICTURE_ID, REPLACED, mark_replaced
from anyshift.data.readers.delimited import no_header, parse_delimited
from anyshift.data.readers.grids import Grid, grid_of_records
from anyshift.data.readers.locate import is_entry, locate
from anyshift.data.readers.records import parse_json_labels, parse_json_lines
from anyshift.data.readers.scan import suffix
from anyshift.data.readers.several_labels import several_labels
from anyshift.data.readers.tables import Table, table_of
from anyshift.data.readers.workbooks import WORKBOOK_SUFFIXES, read_workbook

log = logging.getLogger(__name__)

TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {"csv", "tsv", "json", "jsonl", "ndjson", "parquet"}
LIST_SUFFIXES = frozenset({"txt", "lst", "list"})

_MAX_UNKNOWN_BYTES = 256 * 2**20  # a larger file under another suffix is hardly a list


def read_manifest(source: os.PathLike[str], hint: Sequence[str] | None) -> Listing:
    """Read a label file that the user named. Predictions and placeholders are not labels."""
    manifest = source if isinstance(source, Manifest) else Manifest(source)
    table = read_table(manifest)
    if table.why_unlabelled:
        log.warning(f"{manifest}: read as unlabelled: {table.why_unlabelled}")
    if table.doubt and not manifest.label_column and any(table.columns["label"]):
        advice = "If you have checked its labels, name their column with --label-column."
        if table.doubt.certain:
            log.warning(f"{manifest}: read as unlabelled, because {table.doubt.reason}. {advice}")
            table.columns["label"] = [""] * len(table.columns["label"])
        else:
            log.warning(f"{manifest}: its labels are used, but {table.doubt.reason}. {advice}")
    listing = list_table(table, manifest, hint)
    found = (is_entry(FRAME_FRAGMENT.sub("", path)) for path in listing.paths)
    if not (PICTURE_ID in listing.columns or any(found)):  # by their ids, they may yet be found
        first = table.columns["path"][0]
        if os.path.isdir(listing.paths[0]):  # noqa: PTH112 (Path's raises on a long name)
            cause = f"{first} names a folder. List each of its images in a row of its own"
        else:
            folder = "Check" if manifest.images else "Give"
            cause = f"{folder} their folder with --images, or their column with --path-column"
        log.warning(f"{manifest}: none of its images was found, such as {first}. {cause}.")
    return listing


def read_table(manifest: Manifest) -> Table:
    return table_of(read_grid(manifest), manifest)


def read_grid(manifest: Manifest) -> Grid:
    """Parse a label file by its suffix. Any other suffix means delimited text or a list."""
    path, name = Path(manifest), str(manifest)
    ending = suffix(path.name)
    unknown = ending not in TABLE_SUFFIXES | LIST_SUFFIXES
    if ending in WORKBOOK_SUFFIXES:
        grid = read_workbook(manifest)
    elif ending == "parquet":
        from anyshift.data.readers.parquet import read_records  # pyarrow is slow to import

        grid = grid_of_records(enumerate(read_records(path), 1))
    elif ending == "json":
        grid = parse_json_labels(read_text(path, manifest.encoding), name)
    elif ending in ("jsonl", "ndjson"):
        grid = parse_json_lines(read_text(path, manifest.encoding), name)
    elif unknown and path.is_file() and path.stat().st_size > _MAX_UNKNOWN_BYTES:
        raise UserError(f"{path}: not a known kind of source. If it lists images, name it *.txt.")
    else:
        grid = parse_delimited(read_text(path, manifest.encoding), manifest)
    return grid


def list_table(table: Table, manifest: Manifest, hint: Sequence[str] | None) -> Listing:
    """Find the images that a parsed label file names."""
    path, columns = Path(manifest), dict(table.columns)
    written, labels = columns.pop("path"), columns.pop("label")
    files = locate(manifest, written)
    # `cat,a.png` would otherwise be the name of a missing, unlabelled file.
    packed = not table.header and not any(labels) and re.search("[,;\t]", written[0])
    if packed and not Path(files[0]).exists():
        raise no_header(str(path), 1)
    if (names := _folder_names(files, labels)) and _prefer(names, hint, table.is_list):
        pairs = format_list((f"{number} is {names[number]}" for number in natural(names)), 3)
        log.info(f"{path}: classes are named after their folders: {pairs}.")
        labels = [names.get(label, "") for label in labels]
    files = mark_replaced(files, columns[PICTURE_ID]) if PICTURE_ID in columns else files
    # Several pictures in turn may have had the name of a replaced file.
    current = ["" if file.endswith(REPLACED) else file for file in files]
    label_error = several_labels(str(path), current, labels, hint, table.lines)
    columns |= {"path": files, "label": labels}
    if table.marks:
        columns = _join_rows(columns)
    listing = list_files(path.stem, columns.pop("path"), columns.pop("label"), path)
    listing.columns, listing.label_error = columns, label_error
    for file, mark in zip(files, table.marks, strict=False):
        if mark:
            listing.marks.setdefault(file, []).append(mark)
    return listing


def _join_rows(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """Make one row of an image's rows that agree wherever both have a value."""
    joined: list[list[str]] = []
    by_file: dict[str, list[list[str]]] = {}
    for file, *cells in zip(columns["path"], *columns.values(), strict=True):
        for row in by_file.setdefault(file, []):
            if all(old == new or not (old and new) for old, new in zip(row, cells, strict=True)):
                row[:] = [old or new for old, new in zip(row, cells, strict=True)]
                break
        else:
            by_file[file].append(cells)
            joined.append(cells)
    return {key: [row[at] for row in joined] for at, key in enumerate(columns)}


def _folder_names(files: list[str], labels: list[str]) -> dict[str, str]:
    """Return each label's folder, if the labels are numbers that map one-to-one to folders."""
    if not all(label.isdecimal() for label in set(labels) - {""}):
        return {}
    pairs = {
        (label, composed(["", *file.replace("\\", "/").rsplit("/", 2)][-2]))
        for file, label in zip(files, labels, strict=True)
        if label
    }
    names = dict(pairs)
    return names if len(pairs) == len(set(names.values()) - {""}) else {}


def _prefer(names: dict[str, str], hint: Sequence[str] | None, is_list: bool) -> bool:
    """Tell whether folder names serve better than numbers, which differ from list to list."""
    if hint:
        by_number = (match_classes(list(names), hint) >= 0).sum()
        by_folder = (match_classes(list(names.values()), hint) >= 0).sum()
        if by_number != by_folder:
            return bool(by_folder > by_number)
    return is_list and len(names) > 1
