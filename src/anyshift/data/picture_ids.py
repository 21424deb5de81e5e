"""Tying a row of a label file to its picture, since cameras reuse names and folders move.

An id holds a hash of the file and a hash of its pixels, and either one identifies the picture. The
first is the same under every decoder, and the second outlasts a change of the file's metadata.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from anyshift.data.decoding import Decoding, UnreadableImage, decode
from anyshift.data.groups import files_of
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import FRAME_FRAGMENT, Listing, file_stamp, list_files
from anyshift.data.stores import digest

PICTURE_ID = "anyshift_id"  # the column
REPLACED = " (before another picture took its name)"  # ends the path of such a row

# The first letter keeps a spreadsheet from reading a number. More text may follow the id.
_ID = re.compile(r"p(?P<file>(?P<size>[0-9a-f]{4})[0-9a-f]{12})-(?P<pixels>[0-9a-f]{12})")
_DECODING = Decoding(size=256)  # it is part of the ids in users' files, so it must never change


def picture_id(path: str) -> str:
    """Return the id of the picture at `path`, or nothing if there is no such file."""
    file = FRAME_FRAGMENT.sub("", path)
    content = _file_hash(file, stamp := file_stamp(file))
    return content and f"p{content}-{_pixel_hash(file, stamp) or content[4:]}"


def id_in(cell: str) -> str:
    """Return the id that a cell of the column starts with, or nothing."""
    return match[0] if (match := _ID.match(cell)) else ""


def mark_replaced(paths: Sequence[str], cells: Sequence[str]) -> list[str]:
    """Return `paths`, with a name that leads to no file wherever another picture lies now."""
    pairs = zip(paths, cells, strict=True)
    return [path + REPLACED * _is_replaced(path, cell) for path, cell in pairs]


def find_pictures(paths: Sequence[str], cells: Sequence[str], among: ImageSet) -> list[str]:
    """Return `paths`, with a file of `among` for each picture that is no longer at its path."""
    found = list(paths)
    lost = {
        row: match
        for row, (path, cell) in enumerate(zip(paths, cells, strict=True))
        if (match := _ID.match(cell)) and not _size(FRAME_FRAGMENT.sub("", path))
    }
    by_size, by_name = defaultdict(list), defaultdict(list)
    for file in dict.fromkeys(files_of(among)) if lost else ():
        by_size[_size(file)].append(file)
        by_name[Path(file).name].append(file)
    for row, match in lost.items():
        frame = FRAME_FRAGMENT.search(path := paths[row].removesuffix(REPLACED))
        files = by_name[Path(path).name] + by_size[match["size"]]
        if file := next((file for file in files if _holds(file, match)), ""):
            found[row] = file + (frame[0] if frame else "")
    return found


def follow_pictures(listing: Listing | ImageSet, among: ImageSet) -> Listing | ImageSet:
    """Return a label file's listing, with its moved pictures found `among` these images."""
    if isinstance(listing, ImageSet) or PICTURE_ID not in listing.columns or not listing.file:
        return listing
    files = list(map(listing.file, range(len(listing.paths))))
    if (found := find_pictures(files, listing.columns[PICTURE_ID], among)) == files:
        return listing
    moved = list_files(listing.name, found, listing.labels, None)
    marks = {new: listing.marks.get(old, []) for old, new in zip(listing.paths, found, strict=True)}
    return replace(
        listing, paths=found, marks=marks, fetch=moved.fetch, stamp=moved.stamp, file=moved.file
    )


def _is_replaced(path: str, cell: str) -> bool:
    file, match = FRAME_FRAGMENT.sub("", path), _ID.match(cell)
    return bool(match and _size(file) and not _holds(file, match))


def _holds(file: str, match: re.Match[str]) -> bool:
    stamp = file_stamp(file)
    return _file_hash(file, stamp) == match["file"] or _pixel_hash(file, stamp) == match["pixels"]


def _size(file: str) -> str:
    """Return the end of a file's size, by which few files need reading. A missing one has none."""
    with suppress(OSError, ValueError):
        if Path(file).is_file():
            return f"{Path(file).stat().st_size % 2**16:04x}"
    return ""


@lru_cache(2**16)  # the stamp notices a change
def _file_hash(file: str, stamp: str) -> str:
    if size := _size(file):
        with suppress(OSError), Path(file).open("rb") as stream:
            return size + hashlib.file_digest(stream, "sha256").hexdigest()[:12]
    return ""


@lru_cache(2**16)
def _pixel_hash(file: str, stamp: str) -> str:
    with suppress(UnreadableImage):  # such as a video
        return digest(decode(file, _DECODING)).hex()[:12]
    return ""
