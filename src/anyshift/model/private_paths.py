"""Storing where a model's data and weights came from, without naming the folders.

Models get published, so each name in a path is stored as a hash. A machine that has the path finds
it again by hashing the names in each folder, from the root down.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The training images, a calibration's labels, and the folders and files of pretrained networks.
_KEYS = ("sources", "files", "weights", "backbone", "options", "encoders", "teacher")
_HASHED = "sha256-"


def hide_paths(record: Any) -> Any:
    """Return JSON content with such absolute paths hashed."""
    return _convert(record, _hide)


def find_paths(record: Any) -> Any:
    """Undo `hide_paths` for the paths that exist on this machine."""
    return _convert(record, _find)


def _convert(value: Any, change: Callable[[Path], Path], holds_paths: bool = False) -> Any:
    if isinstance(value, dict):
        return {k: _convert(v, change, holds_paths or k in _KEYS) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_convert(item, change, holds_paths) for item in value]
    if holds_paths and isinstance(value, str) and Path(value).is_absolute():
        return str(change(Path(value)))
    return value


def _hide(path: Path) -> Path:
    hidden = folder = Path(path.anchor)
    for name in path.parts[1:]:
        # A name that no listing shows, as `..` or one in a locked folder, could not be found again.
        unlisted = name not in _names(folder) and os.path.lexists(folder / name)
        hidden /= name if unlisted or name.startswith(_HASHED) else _hash(folder / name)
        folder /= name
    return hidden


def _find(path: Path) -> Path:
    found = Path(path.anchor)
    for part in path.parts[1:]:
        if part.startswith(_HASHED):
            part = next((name for name in _names(found) if _hash(found / name) == part), "")
        if not part:
            return path
        found /= part
    return found


def _hash(path: Path) -> str:
    return _HASHED + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _names(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError:
        return []
