"""Changing some cells of a user's CSV file, and no other byte of it."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice

from anyshift.core.errors import UserError
from anyshift.core.files import decode_text
from anyshift.data.manifest import Manifest
from anyshift.data.readers.delimited import parse_delimited
from anyshift.data.readers.grids import names_image, tidy_row
from anyshift.data.spreadsheets import escape, unescape

_CODECS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")
_BOM = "\ufeff"
_NEWLINE = re.compile(r"\r\n|\r|\n")
_TOP = 200  # lines among which the header stands


class EditableCsv:
    """`header` and `rows` hold the values as the readers see them. Change them by the methods."""

    def __init__(self, raw: bytes, manifest: Manifest) -> None:
        self._name = str(manifest)
        text = decode_text(raw, self._name, manifest.encoding)
        self.grid = parse_delimited(text, manifest)
        self._codec = self._find_codec(raw, text, manifest.encoding)
        self._delimiter, header_lines = self._find_header(text)
        content = raw.decode(self._codec)
        self._start = _BOM * content.startswith(_BOM)
        records = _records(content.removeprefix(_BOM), self._delimiter)
        self._records = list(records.values())
        self._headers = [records[line] for line in header_lines]
        rows = [x for x in self.grid.rows if x[1][0][:1] != "#" or names_image(x[1][0])]
        self._written = [records[line] for line, _ in rows]
        self.header = list(map(unescape, self.grid.header))
        if wide := next((line for line, cells in rows if len(cells) > len(self.header)), None):
            raise UserError(
                f"{self._name}, line {wide}: has more cells than the header has names. Name every "
                "column, and put quotes around a value that contains the delimiter."
            )
        padding = [""] * len(self.header)
        self.rows = [[*map(unescape, cells), *padding[len(cells) :]] for _, cells in rows]

    def set(self, row: int, column: int, value: str) -> None:
        if self.rows[row][column] != value:
            self.rows[row][column] = value
            self._write(self._written[row], column, value)

    def add_column(self, name: str, filler: str = "") -> int:
        """Add a column after the last named one, and return its place."""
        place = len(self.header)
        self.header.append(name)
        for record in self._headers:
            self._write(record, place, name)
        for cells, record in zip(self.rows, self._written, strict=True):
            cells.append(filler)
            self._write(record, place, filler)
        return place

    def add_row(self) -> int:
        """Add an empty row at the end, and return its place."""
        newline = self._headers[0][-1] or "\r\n"
        self._records[-1][-1] = self._records[-1][-1] or newline
        self._records.append([""] * (len(self._headers[0]) - 1) + [newline])
        self._written.append(self._records[-1])
        self.rows.append([""] * len(self.header))
        return len(self.rows) - 1

    def to_bytes(self) -> bytes:
        lines = (self._delimiter.join(record[:-1]) + record[-1] for record in self._records)
        try:
            return (self._start + "".join(lines)).encode(self._codec)
        except UnicodeEncodeError as error:
            raise UserError(
                f"{self._name}: it was read as {self._codec}, which cannot hold "
                f"{error.object[error.start : error.end]!r}. Name its true encoding with "
                "--encoding, or save it as UTF-8."
            ) from None

    def _write(self, record: list[str], column: int, value: str) -> None:
        record[-1:-1] = [""] * (column + 2 - len(record))
        cell = escape(value)
        quoted = self._delimiter in cell or re.search('["\r\n]', cell)
        record[column] = '"{}"'.format(cell.replace('"', '""')) if quoted else cell

    def _find_codec(self, raw: bytes, text: str, given: str | None) -> str:
        """Return the codec that writes `text` as it was written, down to the order of the bytes."""
        for codec in filter(None, (given, *_CODECS)):
            with suppress(UnicodeError):
                content = raw.decode(codec)
                same = _NEWLINE.sub("\n", content.removeprefix(_BOM)) == text
                if same and content.encode(codec) == raw:
                    return codec
        raise UserError(f"{self._name}: cannot be written back as {given}. Save it as UTF-8.")

    def _find_header(self, text: str) -> tuple[str, list[int]]:
        """Return the delimiter, and the lines that hold the header or a repeat of it."""
        for delimiter in ",;\t|" if self.grid.header else "":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            if self.grid.header in map(tidy_row, islice(reader, _TOP)):
                records = _records(text, delimiter)
                reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
                pairs = zip(records, reader, strict=True)
                return delimiter, [line for line, row in pairs if tidy_row(row) == self.grid.header]
        raise UserError(
            f"{self._name}: cannot be continued, because no line names its columns. Add a first "
            "line such as 'path,label', or name a new file."
        )


def _records(content: str, delimiter: str) -> dict[int, list[str]]:
    """Split text where the `csv` module does, but keep each cell's quotes and spaces.

    A record is listed under its first line, and its last item is the line's ending.
    """
    cell = re.compile(rf'((?: *"(?:[^"]|"")*")?[^{delimiter}\r\n]*)([{delimiter}]|\r\n|\r|\n|\Z)')
    records, record, line = {}, [], 1
    for text, end in (match.groups() for match in cell.finditer(content)):
        record.append(text)
        if end != delimiter:
            if record != [""] or end:
                records[line] = [*record, end]
            record, line = [], line + 1 + len(_NEWLINE.findall(delimiter.join(record)))
    return records
