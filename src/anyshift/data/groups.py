"""Groups of related images: one patient's, one lot's, one clip's, or the copies of one photo.

A relation gives each image a key, which is empty where it says nothing. Images that share a key in
any relation are one group. Loading only keeps the clues, so that predicting does not pay for this.
"""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePath

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data.duplicates import connect
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import FRAME_FRAGMENT, Listing
from anyshift.data.manifest import NO_GUESS
from anyshift.data.names import folded, format_list, natural, natural_key, unpadded
from anyshift.data.readers.columns import GROUP_KINDS, GUESSED, group_kind
from anyshift.data.readers.scan import IMAGE_SUFFIXES, suffix
from anyshift.data.related_files import folder_content, group_folders, is_clip, photo_names
from anyshift.data.stores import digest

log = logging.getLogger(__name__)

Relations = dict[str, Sequence[str]]
"""Each relation's keys, under the words by which a message names it."""

RUNS = 10  # into which a group is cut, if it is too large to be held out
RUNS_HELD_OUT = (
    "Parts of them are held out, so the source's score is for further images of the same groups. "
    "To learn how the model does on a new group, give images of more."
)

_FILE, _PHOTO, _FOLDER, _CLASS = "file", "photo", "folder", "class"  # the clues other than columns
_UNKNOWN = frozenset({"", "-", "--", "?", "-1", "na", "n/a", "nan", "none", "null", "unknown"})
_NEARLY_ALL = 0.9
_HASHED_BYTES = 2**16  # at each end of a file


def with_clues(images: ImageSet, listing: Listing) -> ImageSet:
    """Move what may relate `images`, which were read from `listing`, into their `clues`."""
    columns = {key: v for key, v in images.columns.items() if not key.startswith(GUESSED)}
    clues: dict[str, Sequence[str]] = {}
    files = clues[_FILE] = _files(images, listing)
    if listing.group_column != NO_GUESS:
        clues[_PHOTO] = files
    if not listing.group_column:
        clues |= {_FOLDER: files, _CLASS: _class_folders(images, files)}
        clues |= {key: v.tolist() for key, v in images.columns.items() if key not in columns}
    return images.replace(columns=columns, clues=clues)


def _files(images: ImageSet, listing: Listing) -> list[str]:
    """Return the absolute path of each image's file, which is empty if it has none."""
    rows = {_whole(path): row for row, path in enumerate(listing.paths)}
    absolute = cache(lambda folder: os.path.abspath(folder) + os.sep)  # noqa: PTH100
    files = []
    for path in map(_whole, images.paths):
        folder, name = os.path.split(_whole(listing.file(rows[path])) if listing.file else path)
        exists = listing.file or os.path.isfile(path)  # noqa: PTH113 (Path's raises on long names)
        files.append(absolute(folder) + name if exists else "")
    return files


def _whole(path: str) -> str:
    return FRAME_FRAGMENT.sub("", path) if "#" in path else path


def _class_folders(images: ImageSet, files: Sequence[str]) -> list[str]:
    """Name the class folder above each file, unless most files are not in their own class's."""
    names = [*map(folded, images.classes), ""]
    known = set(names)

    @cache
    def find(folder: str, label: int) -> str:
        above = [name for name in map(folded, PurePath(folder).parts) if name in known]
        return names[label] if names[label] in above else ["", *above][-1]

    labels = images.labels.tolist()
    found = [find(f.rpartition(os.sep)[0], label) for f, label in zip(files, labels, strict=True)]
    own = sum(name == names[label] != "" for name, label in zip(found, labels, strict=True))
    return found if 2 * own > np.count_nonzero(images.labels >= 0) else [""] * len(files)


def _clue(images: ImageSet, key: str) -> list[str]:
    return images.clues[key].tolist() if key in images.clues else [""] * len(images)


def files_of(images: ImageSet) -> list[str]:
    """Return each image's file on disk, even one out of an archive, or nothing if it has none."""
    return _clue(images, _FILE)


def _keys(kind: str, values: Iterable[str]) -> list[str]:
    """Give each value a key that is the same however a spreadsheet has written it."""

    @cache
    def key(value: str) -> str:
        plain = unpadded(folded(unicodedata.normalize("NFKC", value)).strip())
        return "" if plain in _UNKNOWN else f"{kind} {plain}"

    return list(map(key, values))


def _column_relations(images: ImageSet) -> Relations:
    kinds = {key: group_kind(key) for key in images.clues if key.startswith(GUESSED)}
    return {
        f"the column '{key.removeprefix(GUESSED)}'": _keys(kinds[key], _clue(images, key))
        for key in sorted(kinds, key=lambda key: (list(GROUP_KINDS).index(kinds[key]), key))
    }


def stated_groups(images: ImageSet) -> list[Sequence[str]]:
    """Return the `group` column as a list of relations, which is empty if there is none."""
    return [images.columns["group"].tolist()] if "group" in images.columns else []


def inferred_relations(images: ImageSet) -> Relations:
    """Return the relations that file names, folders and guessed columns suggest."""
    if not images.clues:
        return {}
    classes = _clue(images, _CLASS)
    folders = group_folders(_clue(images, _FOLDER), classes)
    folders = ["" if name == own else name for name, own in zip(folders, classes, strict=True)]
    relations: Relations = {
        "the names of a photo's copies or clip": photo_names(_clue(images, _PHOTO)),
        **_column_relations(images),
        "the folders": _keys("folder", folders),
    }
    counts = Counter(key for keys in relations.values() for key in keys if key)
    return {name: keys for name, keys in relations.items() if any(counts[k] > 1 for k in keys)}


def join(units: np.ndarray, relations: Iterable[Sequence[str]]) -> np.ndarray:
    """Merge the `units`, which are numbers below their count, of the images that share a key."""
    first: dict[str, int] = {}
    pairs = [
        (unit, first.setdefault(key, unit))
        for keys in relations
        for unit, key in zip(units.tolist(), keys, strict=True)
        if key
    ]
    return connect(np.array(pairs), len(units))[units] if pairs else units


def divisible(images: ImageSet, units: np.ndarray, relations: Relations, parts: int) -> Relations:
    """Return `relations`, with runs in place of the groups that are too large for `parts`.

    Such groups hold nearly all images, or nearly all of each of half the classes that the relation
    speaks of. One small class in one group is no reason to cut that group.
    """
    kept: Relations = {}
    cut = np.full(len(images), "", object)  # the key of each image whose group is too large
    for name, keys in relations.items():
        before, after = join(units, kept.values()), join(units, [*kept.values(), keys])
        given = np.array(list(map(bool, keys)))
        loose = given & _fills_class(images, after) & ~_fills_class(images, before)
        if 2 * len(set(images.labels[loose])) < len(set(images.labels[given])):
            loose[:] = False
        loose |= given & _fills_all(after, parts - 1) & ~_fills_all(before, parts - 1)
        if loose.any():
            large = natural(key for key, free in zip(keys, loose, strict=True) if free)
            log.warning(
                f"{images.name}: going by {name}, nearly all images, or nearly all of a class, are "
                f"in one or two groups ({format_list(large, 3)}). {RUNS_HELD_OUT}"
            )
            cut[loose] = np.array(keys, object)[loose]
        if (given & ~loose).any():
            kept[name] = ["" if free else key for key, free in zip(keys, loose, strict=True)]
    # A run takes no image of a smaller group, or the two kinds would chain into one large group.
    units = join(units, kept.values())
    cut[np.bincount(units)[units] > 1] = ""
    if any(cut):
        runs = zip(cut, run_numbers(images, cut.tolist()), strict=True)
        kept["the order of the files"] = [key and f"{key}, run {run}" for key, run in runs]
    return kept


def run_numbers(images: ImageSet, keys: Sequence[str]) -> np.ndarray:
    """Cut the images of each key and class into `RUNS` runs, in the order of their file names.

    Consecutive frames, slices and shots are the most alike, and mostly get one number.
    """
    members: dict[tuple[str, int], list[int]] = {}
    for row in sorted(range(len(images)), key=lambda row: natural_key(images.paths[row])):
        members.setdefault((keys[row], images.labels[row]), []).append(row)
    numbers = np.zeros(len(images), np.int64)
    for rows in members.values():
        numbers[rows] = np.arange(len(rows)) * RUNS // len(rows)
    return numbers


def _fills_all(units: np.ndarray, count: int) -> np.ndarray:
    """Mark the images of the large units, if `count` units hold nearly all of the images."""
    shares = np.bincount(units) / len(units)
    return (shares[units] > 1 - _NEARLY_ALL) & (np.sort(shares)[-count:].sum() > _NEARLY_ALL)


def _fills_class(images: ImageSet, units: np.ndarray) -> np.ndarray:
    """Mark the images whose unit holds nearly all of their class."""
    labels = images.labels + 1
    _, cells = np.unique(labels * len(units) + units, return_inverse=True)
    return np.bincount(cells)[cells] > _NEARLY_ALL * np.bincount(labels)[labels]


def all_group_ids(images: ImageSet) -> np.ndarray:
    """Return int64 (n, k): an id for each group that an image is in, and 0 in the other places.

    An id depends neither on where the files are mounted nor on which other images were given. A
    clip, or a photo with copies, is known by its file's content. A patient, a lot or a `group` is
    known by its name, so two data sets that both count their patients from 1 share ids.
    """
    stated = images.columns.get("group", np.full(len(images), "")).tolist()
    # Without a stated group, a frame's `group` is the path of its file.
    stated = ["" if g == _whole(p) else g for g, p in zip(stated, images.paths, strict=True)]
    relations = [
        _content_keys(images),
        _keys("folder", group_folders(_clue(images, _FOLDER), _clue(images, _CLASS))),
        _keys("group", stated),
        *_column_relations(images).values(),
    ]
    number = cache(lambda key: int.from_bytes(digest(os.fsencode(key))[:8], "big", signed=True))
    return np.array([[number(key) if key else 0 for key in keys] for keys in relations], np.int64).T


def _content_keys(images: ImageSet) -> list[str]:
    """Give each frame its file's key, and each photo that of its clip or its original on disk."""
    originals: dict[str, str] = {}
    for folder in {file.rpartition(os.sep)[0] for file in _clue(images, _PHOTO) if file}:
        names = [name for name in folder_content(folder)[1] if suffix(name) in IMAGE_SUFFIXES]
        # A photo's files are known by its clip, or else by the shortest name: the original's.
        names.sort(key=lambda name: (not is_clip(name), len(name), name))
        files = [folder + os.sep + name for name in names]
        first: dict[str, str] = {}
        for file, photo in zip(files, photo_names(files), strict=True):
            if photo and os.path.isfile(file) and os.access(file, os.R_OK):  # noqa: PTH113
                originals[file] = first.setdefault(photo, file)
    rows = zip(images.paths, _clue(images, _FILE), _clue(images, _PHOTO), strict=True)
    files = [file if _whole(path) != path else originals.get(name, "") for path, file, name in rows]
    content = cache(_content_key)
    return [file and content(file) for file in files]


def _content_key(file: str) -> str:
    try:
        with Path(file).open("rb") as stream:
            start, size = stream.read(_HASHED_BYTES), stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - _HASHED_BYTES))
            return f"file {size} {digest(start + stream.read()).hex()}"
    except OSError as error:
        raise UserError(f"{file}: cannot be read any more ({error.strerror}).") from error
