"""What paths say about which files belong together: copies of a photo, and a patient's folder."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import PurePath

from anyshift.data.formats.signatures import VIDEO_SUFFIXES
from anyshift.data.names import folded, split_named
from anyshift.data.readers.layout import CONTAINERS, PERSON_FOLDER
from anyshift.data.readers.scan import Parts, is_junk, suffix

# In each pattern, the first group is the name of the original. These names can only be copies'.
_CERTAIN_COPIES = (
    re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?|heic))?\.rf\.[0-9a-z]{6,}.*"),  # Roboflow
    re.compile(r".*?_original_(.+)\.\w+_[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4}"),  # Augmentor
    re.compile(r"((?:(?:.*[_-])?aug(?:mented)?)?_\d+)_\d{1,7}"),  # Keras, with the photo's index
    re.compile(
        r"(.+)[_ -](?:aug\d{0,3}|augmented(?:[_-]?\d+)?|rot(?:90|180|270)|rotated|mirrored"
        r"|[hv]?flip(?:ped)?(?:[_-]?(?:[hvxy]|lr|ud|tb|horizontal|vertical))?)"
    ),
    # `black_rot_12` and `2024_aug_15` are no copies, so these need a numbered original.
    re.compile(
        r"(?!(?:19|20)\d\d[_ -]aug)(.*\d.*)[_ -](?:aug|flip|rot|rotated?|rotation)[_-]{0,2}\d{1,3}"
    ),
)
# These are copies only if the original is there too.
_POSSIBLE_COPIES = (
    re.compile(
        r"(.+)[_ -](?:aug|flip|mirror|rot|rotated?|rotation|blur(?:red)?|nois[ey]|bright(?:ness)?"
        r"|dark|contrast|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?|crop(?:ped)?)[_-]{0,2}[\d.]*"
    ),
    re.compile(r"(?:aug|augmented|flip|flipped|rotated)\d*[_-](?:\d+[_-])?(?!\d+$)(.+)"),
    re.compile(r"(.+)_0_\d{1,7}"),  # Keras, with the photo's name as the prefix
)
# A folder such as `output` or `train_aug` holds copies of the photos in `.` or in `train`.
_COPIES_FOLDER = re.compile(r"(^|[_ -])(aug|augmented|augmentations?|originals?)$|^output$")
_NOT_A_GROUP = re.compile(r"(cam|camera|view|shard|chunk|fold)[ _-]*\d+|\d+x")
_MANY_FOLDERS = 6  # fewer folders that are named by words are taken for kinds of the class
_PERSON_DEPTH = 3  # patient/study/series/image


def photo_names(files: Sequence[str]) -> list[str]:
    """Name the photo that each file shows. The name is empty if the photo has no copy or clip."""
    home = cache(_home)
    places = []
    for file in files:
        folder, _, name = file.rpartition(os.sep)
        name = folded(name)
        places.append((home(folder, ".rf." in name), name.rpartition(".")[0] or name))
    present = set(places)
    photos = [(folder, _original(folder, stem, present)) for folder, stem in places]
    related = {photo for photo, place in zip(photos, places, strict=True) if photo != place}
    clips = {photo for photo, file in zip(photos, files, strict=True) if is_clip(file)}
    related |= clips & {p for p, file in zip(photos, files, strict=True) if not is_clip(file)}
    return [photo[0] + os.sep + photo[1] if photo in related else "" for photo in photos]


def is_clip(file: str) -> bool:
    return suffix(file) in VIDEO_SUFFIXES


def _home(folder: str, across_splits: bool) -> str:
    """Return the folder in which the originals of the copies in `folder` would lie."""
    parts = (_COPIES_FOLDER.sub("", folded(part)) for part in PurePath(folder).parts)
    return str(PurePath(*(part for part in parts if not (across_splits and split_named(part)))))


def _original(folder: str, stem: str, present: set[tuple[str, str]]) -> str:
    """Remove the marks of augmentation from a file's name, one after another."""
    original, certain = stem, True
    while True:
        for pattern in _CERTAIN_COPIES + _POSSIBLE_COPIES:
            if match := pattern.fullmatch(stem):
                break
        else:
            return original
        stem, certain = match[1], certain and pattern in _CERTAIN_COPIES
        if certain or (folder, stem) in present:
            original, certain = stem, True


def group_folders(files: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Name the folder of a patient, a lot or the like that each file lies in, if there is one.

    `classes` has the name of each file's class folder, or is empty where there is none.
    """
    subfolders = cache(lambda folder: folder_content(folder)[0])

    @cache
    def counts(root: PurePath, below: PurePath) -> list[int]:
        """Count each class's sub-folders on disk, so that any subset of the files agrees."""
        return [len(subfolders(root / name / below)) for name in subfolders(root)] or [0]

    find = cache(lambda folder, name: _group_folder(PurePath(folder).parts, name, counts))
    return [find(f.rpartition(os.sep)[0], name) for f, name in zip(files, classes, strict=True)]


def _group_folder(parts: Parts, name: str, counts: Callable[..., list[int]]) -> str:
    names = [folded(part) for part in parts]
    if person := next(filter(PERSON_FOLDER.fullmatch, names[-_PERSON_DEPTH:]), None):
        return person
    if name not in names:
        return ""
    start = len(names) - names[::-1].index(name)
    start -= names[start - 2 : start] == [name, name]  # the patient 1 of the class 1
    for depth, folder in enumerate(names[start:], start):
        plain = folder in CONTAINERS or split_named(folder) or _COPIES_FOLDER.search(folder)
        if plain or _NOT_A_GROUP.fullmatch(folder):
            continue
        beside = counts(PurePath(*parts[: start - 1]), PurePath(*parts[start:depth]))
        if any(map(str.isdigit, folder)):
            if max(beside) > 1:
                return folder
        elif min(beside) > 0 and max(beside) >= _MANY_FOLDERS:
            return folder
    return ""


def folder_content(folder: str | PurePath) -> tuple[list[str], list[str]]:
    """Return the names of a folder's sub-folders and of its files, or none if it is unreadable."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return [n for n in folders if not is_junk(n)], [n for n in files if not is_junk(n)]
