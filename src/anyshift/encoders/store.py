"""Embeddings on disk, so that nothing passes through a frozen encoder twice."""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.data.cache import locked_entry

log = logging.getLogger(__name__)


class VectorStore:
    """Float32 vectors under 16-byte keys. A store that cannot be used is merely empty."""

    def __init__(self, key: Any, source: str, size: int | None) -> None:
        self.entry = ("features", key, source, size)
        self.usable = True

    def get_or_make(self, keys: Sequence[bytes], make: Callable[[list[int]], Tensor]) -> Tensor:
        """Return a row for each key, on the CPU. `make` gets the positions of the missing ones."""
        found = self._read(keys)
        if missing := [index for index, key in enumerate(keys) if key not in found]:
            rows = make(missing).float().cpu().numpy()
            made = {keys[index]: row.tobytes() for index, row in zip(missing, rows, strict=True)}
            self._write(made)
            found |= made
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float32) for key in keys]))

    def _read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        query = "SELECT key, vector FROM vectors WHERE key = ?"
        with self._forgiving():
            if self.usable:
                with self._database() as database:
                    return dict(row for key in keys for row in database.execute(query, (key,)))
        return {}

    def _write(self, rows: Mapping[bytes, bytes]) -> None:
        with self._forgiving():
            if self.usable:
                with self._database() as database, database:
                    database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows.items())

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with (
            locked_entry(*self.entry) as folder,
            closing(sqlite3.connect(folder / "vectors.sqlite")) as database,
        ):
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector)")
            yield database

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UserError) as error:
            self.usable = False
            log.warning(f"Features are not being cached ({error}). Try `anyshift cache clear`.")
