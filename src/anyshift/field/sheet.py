"""The label file as rows that can be added and answered, while others may be writing it too.

Each change is also noted in a hidden journal beside the file, and each answer leaves a token of
its entry in its row. A spreadsheet that saves an older copy drops the newest tokens with their
answers, and so those entries are applied again. A label that a person clears keeps its token.
"""

import json
import logging
import os
import secrets
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import TypedDict

from filelock import FileLock, Timeout

from anyshift.core.errors import UserError
from anyshift.core.files import atomic, is_stream
from anyshift.data import Manifest
from anyshift.data.editable_csv import EditableCsv
from anyshift.data.picture_ids import PICTURE_ID, id_in
from anyshift.data.readers.boxes import box_columns
from anyshift.data.readers.cells import whole_number
from anyshift.data.readers.columns import find_columns
from anyshift.data.readers.provenance import doubt_labels
from anyshift.data.readers.tables import SAMPLE_COLUMNS
from anyshift.data.stores import digest

log = logging.getLogger(__name__)

# A label file's `sampling` column says how each row came there. `GIVEN` rows were there before the
# column was, and count as the random sample that a file without it is taken for. `COLLECTED` rows
# were gathered because of their class, as from a scrap bin.
SAMPLING, RANDOM, CHOSEN, GIVEN, COLLECTED = "sampling", "random", "chosen", "given", "collected"
DRAW_ORDER, SKIPPED = "draw_order", "skipped"  # the columns that say how far the labeller came
LONGEST_WAIT = 60  # seconds, for another program's change to end
SETTLING = 0.25  # seconds without a change, after which a spreadsheet has finished saving

Cells = Mapping[str, str]  # some values of a row, by their columns


class Entry(TypedDict):
    """One change, as the journal holds it."""

    token: str  # empty, if the rows were added
    first: str  # the file's first path, by which a copy from before any answer is recognised
    rows: list[Cells]
    before: list[str]  # each answered row's label until then
    keys: Cells  # each class's key on the page, so that it outlasts the sitting


def draw_number(cell: str) -> int:
    return max(0, int(whole_number(cell[:12]) or 0))


def journal_of(file: Path) -> Path:
    return file.resolve().with_name(f".{file.resolve().name}.journal")


class Sheet:
    """Every change is on disk before its method returns, and touches no other cell."""

    def __init__(self, file: str | PathLike[str]) -> None:
        self.manifest = file if isinstance(file, Manifest) else Manifest(Path(file).expanduser())
        self.path = Path(self.manifest)
        if self.path.is_dir() or is_stream(self.path) or self.path.suffix.lower() != ".csv":
            raise UserError(f"{self.path}: labels are kept in a CSV file. Name one, as labels.csv.")
        self._journal = journal_of(self.path)
        self._lock = FileLock(self._journal.with_suffix(".lock"), LONGEST_WAIT, mode=0o666)
        self._saved = "path,label\r\n".encode(self.manifest.encoding or "utf-8")
        self._complete = False  # whether the file is known to hold the journal's answers
        self._parse(self._saved)
        self.refresh()

    def __len__(self) -> int:
        return len(self._table.rows)

    @property
    def version(self) -> str:
        """This text changes whenever the file does."""
        return digest(self._saved).hex()

    def last_keys(self) -> Cells:
        """Return the keys that the classes had at the last answer."""
        return next((entry["keys"] for entry in reversed(self._entries()) if entry["token"]), {})

    def column(self, name: str) -> list[str]:
        at = self._places.get(name)
        return ["" if at is None else cells[at] for cells in self._table.rows]

    def refresh(self) -> None:
        """Read the file if another program has changed it, and put back any answers it lost."""
        self._read()
        if not self._complete and self._lost():
            with self._locked():
                time.sleep(SETTLING)
                while self._read():
                    time.sleep(SETTLING)
                self._restore(self._lost())
        self._complete = True

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Keep other users from changing the file, and read it as it is now."""
        with self._locked():
            self.refresh()
            yield

    def add(self, pictures: Sequence[tuple[str, str]], sampling: str) -> None:
        """Add a row with an empty label for each file and its id. Call it while `changing`."""
        rows: list[Cells] = [{"path": x, SAMPLING: sampling, PICTURE_ID: y} for x, y in pictures]
        if sampling == RANDOM:
            numbered = enumerate(rows, self._number_draws() + 1)
            rows = [{**cells, DRAW_ORDER: str(number)} for number, cells in numbered]
        entries = self._entries()
        for cells in rows:
            self._append(cells)
        self._save(entries, "", rows, [], {})

    def answer(self, answers: Mapping[int, Cells], keys: Cells) -> None:
        """Set cells of some rows. Call it while `changing`."""
        paths, ids, labels = map(self.column, ("path", PICTURE_ID, "label"))
        token, rows, entries = secrets.token_hex(3), list[Cells](), self._entries()
        for row, cells in answers.items():
            key = id_in(ids[row]) or cells.get(PICTURE_ID, "")
            rows.append({**cells, "path": paths[row], PICTURE_ID: f"{key}.{token}"})
            self._set(row, rows[-1])
        self._save(entries, token, rows, [labels[row] for row in answers], keys)

    def _number_draws(self) -> int:
        """Return the last number of the random draw. A draw without numbers gets them first."""
        if last := max(map(draw_number, self.column(DRAW_ORDER)), default=0):
            return last
        self._place(SAMPLING)
        self._place(DRAW_ORDER)
        rows = [row for row, x in enumerate(self.column(SAMPLING)) if x.lower() in (RANDOM, GIVEN)]
        for number, row in enumerate(rows, 1):
            self._set(row, {DRAW_ORDER: str(number)})
        return len(rows)

    def _append(self, cells: Cells) -> None:
        self._place(SAMPLING)
        if DRAW_ORDER in cells and DRAW_ORDER not in self._places:
            self._number_draws()
        self._set(self._table.add_row(), cells)

    def _set(self, row: int, cells: Cells) -> None:
        for name, value in cells.items():
            if value or name in self._places:
                self._table.set(row, self._place(name), value)

    def _place(self, name: str) -> int:
        if name not in self._places:
            self._places[name] = self._table.add_column(name, GIVEN if name == SAMPLING else "")
        return self._places[name]

    def _read(self) -> bool:
        """Return whether the file had changed. One that is missing or empty may be being saved."""
        try:
            raw = self.path.read_bytes() if self.path.exists() else b""
        except OSError as error:
            raise UserError(f"{self.path}: {error.strerror}.") from error
        if raw == self._saved or not raw.strip(b"\0\t\r\n \xef\xbb\xbf\xfe\xff"):
            return False
        self._parse(raw)
        return True

    def _parse(self, raw: bytes) -> None:
        table, name = EditableCsv(raw, self.manifest), str(self.path)
        # The flags that describe the images' own table do not apply to a file that anyshift made.
        self.has_own_columns = {"path", "label"} <= set(table.header) <= SAMPLE_COLUMNS
        options = Manifest(name) if self.has_own_columns else self.manifest
        places = find_columns(table.grid.header, name, options.path_column, options.label_column)
        if not {"path", "label"} <= places.keys():
            raise UserError(
                f"{name}: cannot be continued without the columns 'path' and 'label'. Name them "
                "with --path-column and --label-column, or name a new file."
            )
        if (doubt := doubt_labels(table.grid, name)) and doubt.certain and not options.label_column:
            raise UserError(
                f"{name}: cannot be continued, because {doubt.reason}. Name a new file."
            )
        places |= box_columns(table.grid.header, places.values(), name)
        self._table, self._places, self._saved = table, places, raw
        self._complete = False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. A change that fails meanwhile is forgotten."""
        try:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                try:
                    yield
                except BaseException:
                    self._parse(self._saved)
                    raise
        except Timeout:
            raise UserError(f"{self.path}: another `anyshift label` is still writing it.") from None
        except OSError as error:
            raise UserError(
                f"{self.path}: cannot write it: {error.strerror}. If a spreadsheet has it open, "
                "close it there."
            ) from error

    def _write(self) -> None:
        raw, file = self._table.to_bytes(), self.path.resolve()
        if file.exists():
            file.open("r+b").close()  # replacing it would get around its being read-only
        _replace(file, raw, like=file)
        self._saved = raw

    def _save(
        self, entries: list[Entry], token: str, rows: list[Cells], before: list[str], keys: Cells
    ) -> None:
        self._write()
        first = next(iter(self.column("path")), "")
        entries.append(Entry(token=token, first=first, rows=rows, before=before, keys=keys))
        _replace(self._journal, json.dumps(entries).encode(), like=self.path)

    def _entries(self) -> list[Entry]:
        """Return the journal, unless it is damaged, or of another file that had this name."""
        try:
            entries: list[Entry] = json.loads(self._journal.read_bytes())
            known = {entry["first"] for entry in entries}
            known |= {cells["path"] for entry in entries for cells in entry["rows"]}
        except (FileNotFoundError, PermissionError, ValueError, TypeError, KeyError):
            return []
        return [] if known.isdisjoint(self.column("path")) else entries

    def _lost(self) -> list[Entry]:
        """Return the entries after the newest answer that the file has, if any is an answer."""
        entries, tokens = self._entries(), {x.partition(".")[2] for x in self.column(PICTURE_ID)}
        tokens.discard("")
        held = [at for at, entry in enumerate(entries) if entry["token"] in tokens]
        later = entries[max(held, default=-1) + 1 :]
        return later if any(entry["token"] for entry in later) else []

    def _restore(self, entries: Sequence[Entry]) -> None:
        """Apply entries again. A label that was typed into the older copy stays."""
        listed: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row, path in enumerate(self.column("path")):
            listed[path, id_in(self._cell(row, PICTURE_ID))].append(row)
        restored = set()
        for entry in entries:
            for number, cells in enumerate(entry["rows"]):
                key = cells["path"], id_in(cells[PICTURE_ID])
                if not entry["token"]:
                    if not (listed[key] or listed[key[0], ""]):
                        self._append(cells)
                        listed[key].append(len(self) - 1)
                    continue
                for row in listed[key] or listed[key[0], ""]:
                    if self._cell(row, "label") in ("", entry["before"][number]):
                        self._set(row, cells)
                        restored.add(key)
                    self._set(row, {PICTURE_ID: cells[PICTURE_ID]})
        if self._table.to_bytes() != self._saved:
            self._write()
        if restored:
            log.warning(
                f"{self.path}: an older copy was saved over it, so {len(restored)} answers were "
                f"put back. Open it anew before you edit it. To go back to an older copy on "
                f"purpose, first delete {self._journal}."
            )

    def _cell(self, row: int, name: str) -> str:
        return self._table.rows[row][self._places[name]] if name in self._places else ""


def _replace(file: Path, content: bytes, like: Path) -> None:
    """Write a file with the permissions of `like`, and with its owners if the system allows."""
    with atomic(file) as temporary:
        temporary.touch()
        if like.exists():
            status = like.stat()
            for owners in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError, AttributeError):  # Windows has no `chown`
                    os.chown(temporary, *owners)
            with suppress(OSError):  # some file systems, such as FAT, have no permissions
                shutil.copystat(like, temporary)
        temporary.write_bytes(content)
