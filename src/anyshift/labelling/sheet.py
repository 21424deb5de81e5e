"""The label file as rows that can be added and answered, with all of the user's columns kept."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.core.files import is_stream, read_text
from anyshift.data import Manifest, write_csv
from anyshift.data.listing import file_stamp
from anyshift.data.readers.columns import find_columns
from anyshift.data.readers.delimited import parse_delimited
from anyshift.data.readers.provenance import doubt_labels
from anyshift.data.spreadsheets import unescape
from anyshift.field.samples import DRAW_ORDER, GIVEN, RANDOM, SAMPLING, SKIPPED, draw_number


class Sheet:
    """Every change is on disk before its method returns. The file is rewritten as UTF-8 CSV."""

    def __init__(self, file: str | PathLike[str]) -> None:
        self.manifest = file if isinstance(file, Manifest) else Manifest(Path(file).expanduser())
        self.path = Path(self.manifest)
        if self.path.is_dir() or is_stream(self.path) or self.path.suffix.lower() != ".csv":
            raise UserError(f"{self.path}: labels are kept in a CSV file. Name one, as labels.csv.")
        self.header, self.rows = ["path", "label"], list[list[str]]()
        self._places, self._stamp = {"path": 0, "label": 1}, ""
        self._encoding = self.manifest.encoding
        self.refresh()

    def refresh(self) -> bool:
        """Read the file if another program has changed it, and return whether one had."""
        if (stamp := file_stamp(self.path)) == self._stamp:
            return False
        if self.path.exists() and (text := read_text(self.path, self._encoding)).strip():
            self._parse(text)
        self._stamp = stamp
        return True

    def column(self, name: str) -> list[str]:
        at = self._places.get(name)
        return ["" if at is None else cells[at] for cells in self.rows]

    def add(self, files: Iterable[str], sampling: str) -> None:
        """Add a row with an empty label for each file."""
        at = self._place(SAMPLING, GIVEN)
        last = max(map(draw_number, self.column(DRAW_ORDER)), default=0)
        first = len(self.rows) if last else 0  # the first numbers also go to the rows so far
        for file in files:
            self.rows.append(cells := [""] * len(self.header))
            cells[self._places["path"]], cells[at] = file, sampling
        if sampling == RANDOM:
            place = self._place(DRAW_ORDER)
            drawn = (cells for cells in self.rows[first:] if cells[at].lower() in (RANDOM, GIVEN))
            for number, cells in enumerate(drawn, last + 1):
                cells[place] = str(number)
        self._save()

    def answer(self, rows: Iterable[int], label: str, skipped: bool) -> None:
        """Set some rows' label. An empty one that is not `skipped` is open again."""
        if skipped:
            self._place(SKIPPED)
        for row in rows:
            self.rows[row][self._places["label"]] = label
            if SKIPPED in self._places:
                self.rows[row][self._places[SKIPPED]] = "yes" if skipped else ""
        self._save()

    def _parse(self, text: str) -> None:
        grid, name = parse_delimited(text, self.manifest), str(self.path)
        places = find_columns(
            grid.header, name, self.manifest.path_column, self.manifest.label_column
        )
        lines = text.split("\n")[: grid.rows[0][0] - 1 if grid.rows else None]
        titled = sum(bool(line.strip(" ,;\t")) for line in lines) > 1
        ragged = any(len(cells) > len(grid.header) for _, cells in grid.rows)
        if titled or ragged or not {"path", "label"} <= places.keys():
            raise UserError(
                f"{name}: cannot be continued without losing some of it. Its first line must name "
                "all of its columns, including 'path' and 'label'. Mend it, or name a new file."
            )
        if (doubt := doubt_labels(grid, name)) and doubt.certain and not self.manifest.label_column:
            raise UserError(
                f"{name}: cannot be continued, because {doubt.reason}. Name a new file."
            )
        self.header = [unescape(cell) for cell in grid.header]
        padding = [""] * len(self.header)
        self.rows = [[*map(unescape, cells), *padding[len(cells) :]] for _, cells in grid.rows]
        self._places = places

    def _place(self, name: str, filler: str = "") -> int:
        """Return a column's place. If it is new, the rows so far get `filler`."""
        if name not in self._places:
            self._places[name] = len(self.header)
            self.header.append(name)
            for cells in self.rows:
                cells.append(filler)
        return self._places[name]

    def _save(self) -> None:
        self._stamp = ""  # so that a change which cannot be written is forgotten
        write_csv(self.path.resolve(), self.header, self.rows)
        self._stamp, self._encoding = file_stamp(self.path), None
