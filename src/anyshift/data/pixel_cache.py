"""The files of a cache entry that holds decoded images.

The file of pixels only grows, and its index is replaced whole. A row counts once the index names
it, so a kill loses at most the work since the last index, and a reader's rows never change under
it. A reader checks each row against its hash when it first reads it.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import UserError
from anyshift.core.files import atomic
from anyshift.data.cache import Claim, cache_error
from anyshift.data.stores import RECORD, FileStore, digest

log = logging.getLogger(__name__)

SAVE_INTERVAL = 20.0  # seconds of decoding that a kill may cost

_INDEX = "index.npz"

Keyed = tuple[bytes, np.ndarray, tuple[int, int]]  # a key, the pixels and the original size
Remake = Callable[[np.ndarray], Iterable[np.ndarray]]  # the pixels of rows, in any order


class PixelCache:
    """A pixel cache holds the images of one locked entry, each under a 16-byte key."""

    def __init__(self, folder: Path, size: int) -> None:
        self._index, self._size = folder / _INDEX, size
        try:
            with self._index.open("rb") as file, np.load(file) as index:
                self._keys, self._records = index["keys"], index["records"]
                self._pixels = folder / str(index["pixels"])
            intact = self._pixels.stat().st_size >= self._length()
        except Exception:  # a damaged index raises nearly every type from inside zipfile and NumPy
            intact = False
        if not intact:
            self.reset()

    def __len__(self) -> int:
        return len(self._keys)

    def reset(self) -> None:
        """Start a new file of pixels. A process that has the old one open keeps reading it."""
        self._index.unlink(missing_ok=True)
        for old in self._index.parent.glob("*.u8"):
            with suppress(PermissionError):  # Windows keeps files that are open
                old.unlink()
        self._keys, self._records = np.empty(0, "S16"), np.empty(0, RECORD)
        self._pixels = self._index.with_name(f"{uuid.uuid4().hex}.u8")
        self._pixels.touch()

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of each key, or -1 if it is absent."""
        if not len(self):
            return np.full(len(keys), -1)
        order = self._keys.argsort()
        rows = order[np.searchsorted(self._keys, keys, sorter=order).clip(max=len(self) - 1)]
        return np.where(self._keys[rows] == keys, rows, -1)

    def extend(self, images: Iterator[Keyed]) -> None:
        """Add each (key, pixels, original size). What was added stays if this is interrupted."""
        added: list[tuple[bytes, tuple[bytes, int, int]]] = []
        saved = time.monotonic()
        with self._pixels.open("rb+") as file:
            file.truncate(self._length())  # a killed writer may have left rows with no index
            file.seek(self._length())
            try:
                for key, pixels, size in images:
                    file.write(pixels.data)
                    added.append((key, (digest(pixels), *size)))
                    if time.monotonic() - saved > SAVE_INTERVAL:
                        batch, added, saved = added, [], time.monotonic()
                        self._save(file, batch)
            finally:
                self._save(file, added)

    def store(self, remake: Remake) -> "CheckedStore":
        return CheckedStore(self._pixels, self._size, self._records, remake)

    def _length(self) -> int:
        return len(self) * self._size * self._size * 3

    def _save(self, pixels: Any, added: list[tuple[bytes, tuple[bytes, int, int]]]) -> None:
        if not added:
            return
        pixels.flush()
        os.fsync(pixels.fileno())
        keys = np.concatenate([self._keys, np.array([key for key, _ in added], "S16")])
        records = np.concatenate([self._records, np.array([row for _, row in added], RECORD)])
        with atomic(self._index) as temporary, temporary.open("wb") as file:
            np.savez(file, keys=keys, records=records, pixels=self._pixels.name)
        self._keys, self._records = keys, records


class CheckedStore(FileStore):
    """This store reads a cache entry's pixels, and has `remake` replace those that are damaged."""

    def __init__(
        self, path: Path, size: int, records: np.ndarray, remake: Remake | None = None
    ) -> None:
        super().__init__(path.open("rb+", buffering=0), size, records, path)
        self._index, self._remake, self._claim = path.with_name(_INDEX), remake, Claim(path.parent)
        self._checked, self._repairing = np.zeros(len(records), bool), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path and self._path.exists():
            return CheckedStore, (self._path, self._size, self._records)
        return super().__reduce__()

    def read(self, rows: np.ndarray) -> np.ndarray:
        with suppress(UserError):  # the file was cut short
            pixels = super().read(rows)
            if all(map(self._matches, rows.tolist(), pixels)):
                return pixels
        with self._repairing:
            self._repair()
        if not self._checked[rows].all():
            self._index.unlink(missing_ok=True)
            raise UserError(
                f"{self._path}: the cached images were damaged, and could not be decoded again "
                "in this process. They have been dropped, so run the command again."
            )
        return super().read(rows)

    def _matches(self, row: int, pixels: np.ndarray) -> bool:
        if not self._checked[row]:  # NumPy strips the zeros from the end of a stored hash
            self._checked[row] = digest(pixels).rstrip(b"\0") == self._records["digest"][row]
        return self._checked[row]

    def _repair(self) -> None:
        """Write every damaged row again. It gets its former bytes, so this needs no lock."""
        image = np.empty(self._size * self._size * 3, np.uint8)
        damaged: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(~self._checked).tolist():
            whole = self._read_into(image.data, row * image.size) == image.size
            if not (whole and self._matches(row, image)):
                damaged.setdefault(self._records["digest"][row], []).append(row)
        if not (damaged and self._remake):
            return
        rows = np.sort(np.concatenate(list(damaged.values())))
        log.info(f"{len(rows)} images are damaged in the cache, so they are decoded again.")
        for pixels in self._remake(rows):
            for row in damaged.pop(digest(pixels).rstrip(b"\0"), []):
                try:
                    with self._lock:
                        self._file.seek(row * image.size)
                        self._checked[row] = self._file.write(pixels.data) == image.size
                except OSError as error:
                    raise cache_error(error) from error
