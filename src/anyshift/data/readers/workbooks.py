"""Labels in a spreadsheet's own file: `.xlsx`, `.xls` or `.ods`."""

import logging
import zipfile
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data.manifest import Manifest
from anyshift.data.names import format_list
from anyshift.data.readers.grids import (
    HEADER_WITHIN,
    Grid,
    Row,
    cell_text,
    find_header,
    names_image,
    tidy_row,
)
from anyshift.data.readers.headings import grid_under
from anyshift.data.readers.sheet_sizes import Merge, survey_workbook

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = frozenset({"xlsx", "xlsm", "xls", "ods"})


def read_workbook(manifest: Manifest) -> Grid:
    """Read the visible sheet with the best header. A warning names other sheets with one."""
    sheets = read_sheets(Path(manifest))
    headers = {
        title: found
        for title, rows in sheets.items()
        if (found := find_header(rows[: 2 * HEADER_WITHIN], manifest))
    }
    listed = [t for t, rows in sheets.items() if any(any(map(names_image, r)) for _, r in rows)]
    usable = listed or [t for t in headers if len(sheets[t]) > 1] or list(sheets)
    if not usable:
        return Grid([], [])
    title = max(usable, key=lambda title: headers[title][0][0] if title in headers else -1)
    named = [other for other, ((known, _), _) in headers.items() if known > 1]
    if others := [f"'{other}'" for other in sheets if other in listed + named and other != title]:
        log.warning(
            f"{manifest}: only its sheet '{title}' is read. To use {format_list(others)}, "
            "save each as a file of its own."
        )
    rows = sheets[title]
    if title in headers:
        return grid_under(headers[title][1], rows, manifest)
    first = next((at for at, (_, cells) in enumerate(rows) if any(map(names_image, cells))), 0)
    return Grid([], rows[first:])  # titles stand above the first image


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return the rows with content of each visible sheet."""
    import python_calamine as calamine

    try:
        ods_merges = survey_workbook(path) if zipfile.is_zipfile(path) else {}
        has_merges = path.suffix.lower() != ".ods"  # calamine cannot read that format's
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheets = (
                book.get_sheet_by_name(sheet.name, load_merged_cells=has_merges)
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            )
            return {
                x.name: _rows(x, x.merged_cell_ranges if has_merges else ods_merges.get(x.name, []))
                for x in sheets
            }
    except UserError:
        raise
    except Exception as error:  # a damaged file raises the errors of zip, zlib and the parser
        raise UserError(f"{path}: not a readable workbook ({error}). Save it as CSV.") from error


def _rows(sheet: Any, merges: list[Merge]) -> list[Row]:
    if not sheet.start:
        return []
    values, (top, left) = sheet.to_python(), sheet.start
    # A cell that is merged down a column applies to each of its rows.
    for (first, column), (last, _) in merges:
        if first >= top and 0 <= column - left < sheet.width:
            for row in values[first - top + 1 : last - top + 1]:
                row[column - left] = values[first - top][column - left]
    rows = ((number, tidy_row(map(cell_text, row))) for number, row in enumerate(values, top + 1))
    return [row for row in rows if row[1]]
