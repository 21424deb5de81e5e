"""Features on disk, so that nothing passes through a frozen encoder twice."""

import logging
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.data.array_cache import FILE, read_arrays, write_arrays
from anyshift.data.cache import locked_entry, trim_cache

log = logging.getLogger(__name__)


class VectorStore:
    """Arrays of any dtype and length, under 16-byte keys.

    An array that is damaged, or was dropped to keep the cache within its limit, is made again.
    A store that cannot be used is merely empty.
    """

    def __init__(self, key: Any, source: str, size: int | None) -> None:
        self.entry = ("features", key, source, size)
        self.usable = True
        self._rebuilt = False
        self._room = 0  # bytes that may be added before the cache is trimmed

    def arrays(
        self, keys: Sequence[bytes], make: Callable[[list[int]], Iterable[np.ndarray]]
    ) -> list[np.ndarray]:
        """Return a flat array for each key. `make` gets the positions of the missing ones.

        The arrays may be read-only. A key that is given twice is made once.
        """
        found = self._attempt(read_arrays, keys) or {}
        if missing := {key: index for index, key in enumerate(keys) if key not in found}:
            positions = sorted(missing.values())
            rows = zip(positions, make(positions), strict=True)
            made = {keys[index]: row.ravel() for index, row in rows}
            self._room -= self._attempt(write_arrays, made) or 0
            if self._room < 0:
                self._room = trim_cache()
            found |= made
        return [found[key] for key in keys]

    def get_or_make(self, keys: Sequence[bytes], make: Callable[[list[int]], Tensor]) -> Tensor:
        """Do as `arrays` does for vectors of one length, and return them as float32 rows."""
        rows = self.arrays(keys, lambda missing: make(missing).float().cpu().numpy())
        return torch.from_numpy(np.stack(rows))

    def _attempt(self, action: Callable[..., Any], argument: Any) -> Any:
        """Run `action` on the entry, or return None. A damaged file is replaced once."""
        if not self.usable:
            return None
        try:
            with locked_entry(*self.entry) as folder:
                try:
                    return action(folder, argument)
                except (sqlite3.Error, UnicodeError) as error:
                    code = getattr(error, "sqlite_errorcode", None)
                    if self._rebuilt or code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_TOOBIG):
                        raise
                    log.info(f"The cached features of {self.entry[2]} are damaged, and made again.")
                    self._rebuilt = True
                    for file in folder.glob(f"{FILE}*"):
                        file.unlink()
                    return action(folder, argument)
        except (sqlite3.Error, UnicodeError, UserError) as error:
            self.usable = False
            log.warning(f"Features are not being cached ({error}). Try `anyshift cache clear`.")
            return None
