"""CSV files that spreadsheets and programs read alike."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.core.files import atomic

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_HARMLESS = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]+")


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write UTF-8 atomically. Text that a spreadsheet would run gets an apostrophe in front."""
    try:
        with (
            atomic(Path(path)) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(map(escape, header))
            writer.writerows(map(escape, row) for row in rows)
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror}.") from error


def escape(cell: Any) -> Any:
    """Put an apostrophe in front of text that a spreadsheet would run."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if risky else cell


def unescape(cell: str) -> str:
    """Return the text that `write_csv` was given for this cell."""
    return cell[1:] if cell.startswith("'") and escape(cell[1:]) == cell else cell
