"""The disk cache's entries: their folders, their locks, and the limit on their total size.

An entry is a folder of decoded pixels, of an unpacked archive or of features. Writers take turns
through a lock that dies with them. Whatever is dropped or damaged is rebuilt when it is needed.
"""

import json
import logging
import math
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from anyshift.core.errors import UserError
from anyshift.core.files import cache_root, make_private_folder, write_json
from anyshift.data.array_cache import shrink
from anyshift.data.stores import digest

log = logging.getLogger(__name__)

FORMAT = 3  # raise it when the files change, or when the decoder gives other pixels
DEFAULT_GIGABYTES = 20
UNPACKED = "unpacked.json"  # records the `bytes` in an entry's subfolder, which are slow to count

_KINDS = ("images", "archives", "features")
_ABOUT = "about.json"


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    source: str
    size: int | None
    """This is the side of the images in pixels, or None for an unpacked archive."""
    bytes: int
    used: float


class Claim:
    """While a claim exists, no process drops its entry to make room."""

    def __init__(self, folder: Path) -> None:
        lock = FileLock(folder / f"{uuid.uuid4().hex}.claim", thread_local=False)
        lock.acquire()
        self._finalizer = weakref.finalize(self, _give_up, lock)

    def release(self) -> None:
        self._finalizer()


def _give_up(lock: Any) -> None:
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


def entry_folder(kind: str, key: Any) -> Path:
    return cache_root() / kind / digest(json.dumps([FORMAT, key]).encode()).hex()


@contextmanager
def locked_entry(
    kind: str, key: Any, source: str, size: int | None = None, origin: str | None = None
) -> Iterator[Path]:
    """Yield the folder for `key`, which no other process writes to until the block ends.

    The entry is dropped once there is nothing at the absolute path `origin`.
    """
    folder = entry_folder(kind, key)
    lock, about = _lock(folder), {"source": source, "size": size, "origin": origin}
    try:
        cache_root().mkdir(0o700, parents=True, exist_ok=True)  # one that exists may be shared
        make_private_folder(folder.parent)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            log.info(f"Waiting for another process that is caching {source}")
            lock.acquire()
        make_private_folder(folder)
        if read_record(folder / _ABOUT) != about:
            write_json(folder / _ABOUT, about)
        os.utime(folder / _ABOUT)
        yield folder
    except OSError as error:
        raise cache_error(error) from error
    finally:
        lock.release()


def cache_error(error: OSError) -> UserError:
    return UserError(
        f"{cache_root()}: cannot write to the cache ({error.strerror or error}). "
        "Run `anyshift cache clear`, or set ANYSHIFT_CACHE to another folder."
    )


def list_cache() -> list[CacheEntry]:
    """List the decoded image sets, unpacked archives and features, the last used first."""
    entries = []
    folders = (path for kind in _KINDS for path in cache_root().glob(f"{kind}/*/"))
    for folder in filter(_is_entry, folders):
        with suppress(OSError):  # another process may be changing it
            about = read_record(folder / _ABOUT)
            used = (folder / _ABOUT).stat().st_mtime if about else 0.0
            source = about.get("source", "unknown")
            entries.append(CacheEntry(folder, source, about.get("size"), _bytes(folder), used))
    return sorted(entries, key=lambda entry: -entry.used)


def clear_cache() -> int:
    """Delete every entry that is not being written, and return the bytes freed."""
    freed = 0
    for entry in list_cache():
        try:
            with _lock(entry.path).acquire(timeout=0):
                freed += _drop(entry)
        except Timeout:
            log.warning(f"Kept {entry.path}: another process is writing to it.")
    return freed


def cache_limit(entries: list[CacheEntry]) -> int:
    """Return the most bytes that the cache, which now holds `entries`, may keep."""
    if not (text := os.environ.get("ANYSHIFT_CACHE_GB")):
        free = shutil.disk_usage(cache_root()).free if cache_root().is_dir() else math.inf
        return int(min(DEFAULT_GIGABYTES * 1e9, (free + sum(x.bytes for x in entries)) / 2))
    with suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e9)) >= 0:
            return limit
    raise UserError(f"ANYSHIFT_CACHE_GB is '{text}'. Set it to a number of gigabytes, such as 50.")


def trim_cache() -> int:
    """Drop the entries whose source is gone, and then the least recently used beyond the limit.

    Return how many bytes a writer may add before it has to call this again.
    """
    entries = list_cache()
    limit = cache_limit(entries)
    margin, sizes = limit // 100, {entry: entry.bytes for entry in entries}

    def holds_features(entry: CacheEntry) -> bool:
        return entry.path.parent.name == "features"

    for entry in filter(_source_is_gone, entries):
        with suppress(OSError), _lock(entry.path).acquire(timeout=0):
            # A reader keeps a file of pixels open, but it opens an archive's files by name.
            if entry.path.parent.name == "images" or not _is_claimed(entry):
                sizes[entry] -= _drop(entry)

    # Features take far longer to make than pixels. So the smallest entries of them go last, and
    # images that are in use, which cannot go, do not push them below a quarter of the limit.
    for entry in sorted(entries, key=lambda x: (holds_features(x) and x.bytes < margin, x.used)):
        excess = sum(sizes.values()) + margin - limit
        if excess <= 0:
            return margin
        if holds_features(entry):
            excess = min(excess, sum(sizes[x] for x in filter(holds_features, sizes)) - limit // 4)
        with suppress(OSError), _lock(entry.path).acquire(timeout=0):
            if excess <= 0 or not sizes[entry] or _is_claimed(entry):
                continue
            if holds_features(entry) and excess < entry.bytes and shrink(entry.path, excess):
                sizes[entry] = _bytes(entry.path)
            else:
                sizes[entry] -= _drop(entry)
    if sum(sizes.values()) > limit:
        _say_limit_is_passed()
    return margin


@cache  # once, and not for each batch
def _say_limit_is_passed() -> None:
    log.info(
        "The images in use do not fit the cache's limit, so a later command may decode them again. "
        "To keep them, set ANYSHIFT_CACHE_GB to more gigabytes than `anyshift cache list` shows."
    )


def _is_entry(folder: Path) -> bool:
    """Return whether anyshift made the folder, since the user's own may lie in the same place."""
    if not re.fullmatch("[0-9a-f]{32}", folder.name):
        return False
    signs = folder.with_suffix(".lock"), folder / _ABOUT
    return any(map(os.path.exists, signs)) or any(folder.glob("*.u8"))


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _is_claimed(entry: CacheEntry) -> bool:
    try:
        for path in entry.path.glob("*.claim"):  # a killed process leaves its own, unlocked
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    return False


def _source_is_gone(entry: CacheEntry) -> bool:
    origin = read_record(entry.path / _ABOUT).get("origin")
    return isinstance(origin, str) and not os.path.exists(origin)  # noqa: PTH110 (Path's raises)


def _drop(entry: CacheEntry) -> int:
    """Delete a locked entry, and return the bytes freed. Windows keeps the files that are open."""
    shutil.rmtree(entry.path, ignore_errors=True)
    return entry.bytes - _bytes(entry.path)


def read_record(path: Path) -> dict[str, Any]:
    """Read one of an entry's JSON files. A missing or damaged one is empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _bytes(folder: Path) -> int:
    unpacked = read_record(folder / UNPACKED).get("bytes", 0)
    files = folder.glob("*") if unpacked else folder.rglob("*")
    return unpacked + sum(path.stat().st_size for path in files if path.is_file())
