"""The file of a cache entry that holds arrays under keys, each with a checksum and a last use."""

import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

FILE = "vectors.sqlite"

# The time of use has a table of its own, since SQLite writes a changed row again in full.
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector);
CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, dtype, checksum, used);
CREATE INDEX IF NOT EXISTS by_use ON records (used);
PRAGMA user_version = 1;
"""


def read_arrays(folder: Path, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
    """Return the flat, read-only array of each key that is present and undamaged."""
    query = "SELECT dtype, vector, checksum FROM records JOIN vectors USING (key) WHERE key = ?"
    with _database(folder) as database:
        found = {
            key: np.frombuffer(content, dtype)
            for key in keys
            for dtype, content, checksum in database.execute(query, (key,))
            if isinstance(content, bytes) and checksum == _checksum(key, dtype, content)
        }
        uses = [(time.time(), key) for key in found]
        database.executemany("UPDATE records SET used = ? WHERE key = ?", uses)
    return found


def write_arrays(folder: Path, arrays: Mapping[bytes, np.ndarray]) -> int:
    """Store the arrays, and return by how many bytes the file grew."""
    with _database(folder) as database:
        before = _file_bytes(database)
        for key, array in arrays.items():
            dtype, content = array.dtype.str, array.tobytes()
            record = key, dtype, _checksum(key, dtype, content), time.time()
            database.execute("REPLACE INTO vectors VALUES (?, ?)", (key, content))
            database.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", record)
        return _file_bytes(database) - before


def shrink(folder: Path, excess: int) -> bool:
    """Give `excess` bytes back to the disk by dropping the least recently used arrays.

    Return whether that worked, which it does not if the file is damaged or holds too little.
    """
    oldest = "SELECT key FROM records ORDER BY used LIMIT 1"
    try:
        with _database(folder) as database:
            target = _file_bytes(database) - excess
            while _file_bytes(database) > target:
                key = database.execute(oldest).fetchone() or ()
                if not (
                    key and database.execute("DELETE FROM records WHERE key = ?", key).rowcount
                ):
                    return False
                database.execute("DELETE FROM vectors WHERE key = ?", key)
    except (sqlite3.Error, UnicodeError):
        return False
    return True


@contextmanager
def _database(folder: Path) -> Iterator[sqlite3.Connection]:
    """Open the file for one transaction. The caller holds the entry's lock."""
    with closing(sqlite3.connect(folder / FILE)) as database:
        # Damage from a power cut is noticed, and dropped pages are cut off the file.
        database.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;")
        if not database.execute("PRAGMA user_version").fetchone()[0]:
            database.executescript(_SCHEMA)
        with database:
            yield database


def _file_bytes(database: sqlite3.Connection) -> int:
    """Return the size that the file will have after this transaction."""
    pragmas = ("page_count", "freelist_count", "page_size")
    pages, free, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
    return (pages - free) * size


def _checksum(key: bytes, dtype: str, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(f"{key.hex()} {dtype}".encode()))
