"""Measuring a workbook's sheets before they are loaded, when each empty cell takes memory too."""

import re
import zipfile
from pathlib import Path
from xml.parsers import expat

from anyshift.core.errors import UserError
from anyshift.data.archives import check_expansion

MAX_CELLS = 50_000_000
MAX_SPARSE_CELLS = 5_000_000  # for a sheet of which less than a tenth is written out

Merge = tuple[tuple[int, int], tuple[int, int]]  # the first and the last cell, by row and column

_ADDRESS = re.compile(r"([A-Z]{1,3})(\d+)")


def survey_workbook(path: Path) -> dict[str, list[Merge]]:
    """Refuse an `.xlsx` or `.ods` file that is too large. Return an `.ods` file's merged cells."""
    survey = _Survey(path)
    with zipfile.ZipFile(path) as packed:
        parts = packed.infolist()
        check_expansion(path, sum(part.file_size for part in parts), len(parts))
        for part in parts:
            if re.fullmatch(r"content\.xml|.*worksheets/[^/]+\.xml", part.filename, re.IGNORECASE):
                parser = expat.ParserCreate()
                parser.StartElementHandler = survey.visit
                with packed.open(part) as file:
                    parser.ParseFile(file)
    survey.end_sheet()
    return survey.merges


class _Survey:
    """A survey follows the XML of either format, and notes how far the filled cells reach."""

    def __init__(self, path: Path) -> None:
        self.merges: dict[str, list[Merge]] = {}
        self._path, self._sheet = path, ""
        self._cells = self._written = 0  # of all sheets, since an `.ods` file is loaded whole
        self._height = self._width = 0
        self._row = self._rows = self._column = 0  # the last row and column so far, from 1

    def visit(self, tag: str, attributes: dict[str, str]) -> None:
        values = {key.rpartition(":")[2]: value for key, value in attributes.items()}
        match tag.rpartition(":")[2]:
            case "table" | "sheetData":
                self.end_sheet()
                self._sheet = values.get("name", "")
            case "table-row" | "row":
                self._rows, self._column = int(values.get("number-rows-repeated", 1)), 0
                self._row = int(values.get("r", self._row + self._rows))
            case "c" if address := _ADDRESS.fullmatch(values.get("r", "")):
                letters = enumerate(reversed(address[1].encode()))
                self._column = sum((letter - 64) * 26**at for at, letter in letters)
                self._row = int(address[2])
            case "c" | "table-cell" | "covered-table-cell":
                if (span := int(values.get("number-rows-spanned", 1))) > 1:
                    top = self._row - self._rows
                    merge = (top, self._column), (top + span - 1, self._column)
                    self.merges.setdefault(self._sheet, []).append(merge)
                self._column += int(values.get("number-columns-repeated", 1))
                if not values.keys().isdisjoint(("value-type", "value", "formula")):
                    self._fill()
            case "v" | "is":
                self._fill()

    def end_sheet(self) -> None:
        self._cells += self._height * self._width
        limit = min(MAX_CELLS, max(MAX_SPARSE_CELLS, 10 * self._written))
        if self._cells > limit:
            raise UserError(
                f"{self._path}: a sheet reaches to row {self._height:,} and column "
                f"{self._width:,}, past the limit of {limit:,} cells. Delete its stray cells, or "
                "save it as CSV."
            )
        self._height = self._width = self._row = 0

    def _fill(self) -> None:
        self._written += 1
        self._height, self._width = max(self._height, self._row), max(self._width, self._column)
