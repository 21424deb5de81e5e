"""Where an image set's pixels lie. Reading them leaves nothing behind in memory."""

import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data.listing import Fetch

RECORD = np.dtype([("digest", "S16"), ("width", "<i4"), ("height", "<i4")])
"""A record holds a hash of an image's decoded pixels, and its size before resizing."""

_BATCH_BYTES = 8 * 2**20


class Store(Protocol):
    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def records(self, rows: np.ndarray) -> np.ndarray: ...

    def originals(self, rows: np.ndarray) -> Iterator[Any]:
        """Yield each row as something that the decoder takes, or as the error that it raised."""
        return (self.read(rows[at : at + 1])[0] for at in range(len(rows)))


def digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def batches(count: int, size: int) -> Iterator[np.ndarray]:
    """Yield the indices below `count`, in runs whose pixels take a few megabytes."""
    step = max(1, _BATCH_BYTES // (size * size * 3))
    for start in range(0, count, step):
        yield np.arange(start, min(start + step, count))


class ArrayStore(Store):
    """This store reads a uint8 array or memory map of shape (n, size, size, 3)."""

    def __init__(self, array: np.ndarray, records: np.ndarray | None = None) -> None:
        self._array = array
        self._records = np.zeros(len(array), RECORD) if records is None else records

    def read(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.ascontiguousarray(self._array[rows])
        release_pages(self._array)
        return pixels

    def records(self, rows: np.ndarray) -> np.ndarray:
        size = self._array.shape[1]
        unknown = rows[self._records["width"][rows] == 0]
        for batch in batches(len(unknown), size):
            pixels = self.read(unknown[batch])
            self._records[unknown[batch]] = [(digest(image), size, size) for image in pixels]
        return self._records[rows]


def release_pages(array: np.ndarray) -> None:
    """Unmap what was read of a memory map, which would otherwise count as this process's."""
    mapping = getattr(array, "_mmap", None)
    private = getattr(array, "mode", None) == "c"  # its changes exist nowhere else
    if mapping is not None and not private and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


class FileStore(Store):
    """This store reads raw images from a file. It holds it open, so clearing the cache is safe."""

    def __init__(self, file: IO[bytes], size: int, records: np.ndarray, path: Path | None) -> None:
        self._file, self._size, self._records, self._path = file, size, records, path
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def open(cls, path: Path, size: int, records: np.ndarray) -> "FileStore":
        return cls(path.open("rb", buffering=0), size, records, path)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path and self._path.exists():
            return FileStore.open, (self._path, self._size, self._records)
        return ArrayStore, (self.read(np.arange(len(self._records))), self._records)

    def read(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), self._size, self._size, 3), np.uint8)
        for image, row in zip(pixels, rows.tolist(), strict=True):
            if self._read_into(image.data.cast("B"), row * image.size) != image.size:
                raise UserError(f"{self._path}: cut short while in use. Run the command again.")
        return pixels

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # forked workers share the file's position, so do not use it
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)  # type: ignore[attr-defined]

    def records(self, rows: np.ndarray) -> np.ndarray:
        return self._records[rows]


class JoinedStore(Store):
    """This store reads chosen rows of several stores, end to end."""

    def __init__(self, parts: Sequence[tuple[Store, np.ndarray]], size: int) -> None:
        self._parts, self._size = parts, size
        self._starts = np.cumsum([0, *(len(rows) for _, rows in parts)])

    def read(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), self._size, self._size, 3), np.uint8)
        for store, inner, chosen in self._route(rows):
            pixels[chosen] = store.read(inner)
        return pixels

    def records(self, rows: np.ndarray) -> np.ndarray:
        records = np.empty(len(rows), RECORD)
        for store, inner, chosen in self._route(rows):
            records[chosen] = store.records(inner)
        return records

    def originals(self, rows: np.ndarray) -> Iterator[Any]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1):
            for store, inner, _ in self._route(rows[run]):
                yield from store.originals(inner)

    def _route(self, rows: np.ndarray) -> Iterator[tuple[Store, np.ndarray, np.ndarray]]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            store, inner = self._parts[owner]
            chosen = owners == owner
            yield store, inner[rows[chosen] - self._starts[owner]], chosen


class ListedStore(JoinedStore):
    """This store reads rows of another, and finds their originals at `indices` of their source."""

    def __init__(
        self, store: Store, rows: np.ndarray, size: int, fetch: Fetch, indices: np.ndarray
    ) -> None:
        super().__init__([(store, rows)], size)
        self._fetch, self._indices = fetch, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedStore, (self._parts, self._size)  # a source cannot go to another process

    def originals(self, rows: np.ndarray) -> Iterator[Any]:
        indices = self._indices[rows]
        for rising in np.split(indices, np.flatnonzero(np.diff(indices) <= 0) + 1):
            yield from self._fetch(rising.tolist())
