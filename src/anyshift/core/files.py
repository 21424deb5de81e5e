"""Reading text however it was saved, and writing files that are never seen half-written."""

import json
import logging
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import chardet
import platformdirs

from anyshift.core.errors import UserError

log = logging.getLogger(__name__)

MAX_NESTING = 64  # levels of folders, and of JSON and TOML values
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def cache_root() -> Path:
    """Return the folder for what anyshift can rebuild: `$ANYSHIFT_CACHE`, or the user's cache."""
    return Path(os.environ.get("ANYSHIFT_CACHE") or platformdirs.user_cache_dir("anyshift"))


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner can open, or close the one that exists to others."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems, such as FAT, have no permissions
        folder.chmod(0o700)


def decode_text(raw: bytes, name: str, encoding: str | None = None) -> str:
    """Decode `raw`, and end its lines with `\\n`.

    Without an `encoding`, it may be UTF-8, UTF-16 or Windows-1252. A warning names any encoding
    but UTF-8 that was not asked for.
    """
    advice = "save it as UTF-8, or name a label file's encoding with --encoding"
    tried = encoding or "UTF-8, UTF-16 or Windows-1252"
    not_text = UserError(f"{name}: not text in {tried}. Please {advice}.")
    found = chardet.detect(raw, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    codec = encoding or found or "utf-8"
    try:
        text = raw.decode(codec)
    except UnicodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    if not encoding and not codec.lower().startswith(("ascii", "utf-8")):
        log.warning(
            f"{name}: it is not UTF-8, and was read as {codec}. If its letters come out wrong, "
            f"{advice} (cp1251 for Cyrillic, cp932 for Japanese)."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a user's text file, as `decode_text` decodes it."""
    try:
        return decode_text(path.read_bytes(), str(path), encoding)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which cannot be replaced."""
    descriptor = path.as_posix().startswith(("/dev/std", "/dev/fd/"))
    return descriptor or (path.exists() and not (path.is_file() or path.is_dir()))


def nesting_error(name: str) -> UserError:
    return UserError(f"{name}: it is nested past the limit of {MAX_NESTING} levels. Flatten it.")


def parse_nested(parse: Callable[[str], Any], text: str, name: str) -> Any:
    """Call a JSON or TOML parser, and refuse a value that is nested past the limit."""
    try:
        value = parse(text)
    except RecursionError:
        raise nesting_error(name) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise nesting_error(name)


def parse_json(text: str, name: str) -> Any:
    try:
        return parse_nested(json.loads, text, name)
    except ValueError as error:  # also a number with thousands of digits
        raise UserError(f"{name}: not valid JSON ({error}).") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block ends without an error.

    If `path` is a stream, the finished content is written through it instead.
    """
    if is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, "content"))
            with temporary.open("rb") as content, path.open("ab") as stream:
                shutil.copyfileobj(content, stream)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))
