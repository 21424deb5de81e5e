"""Reading another site's labels as a model's classes."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import UserError, suggest
from anyshift.data.imageset import ImageSet
from anyshift.data.names import composed, match_classes, natural
from anyshift.data.readers.pairs import read_pairs

log = logging.getLogger(__name__)

ClassMap = Mapping[Any, Any] | str | PathLike[str] | Iterable[str | PathLike[str]] | None
MAP_ADVICE = "If they are the same classes under other names, say so with --map OLD=NEW."


def read_class_map(given: ClassMap) -> dict[str, str]:
    """Return the new name of each old one, from a mapping, `OLD=NEW` texts, or files of pairs."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        entries = [given] if isinstance(given, str | PathLike) else given or ()
        pairs = [pair for entry in entries for pair in _pairs(entry)]
    names: dict[str, str] = {}
    for pair in pairs:
        old, new = (composed(str(name).strip()) for name in pair)
        if not (old and new):
            raise UserError(f"--map '{old}={new}' lacks a name. Write it as OLD=NEW.")
        if names.setdefault(old, new) != new:
            raise UserError(f"--map gives '{old}' two names, '{names[old]}' and '{new}'. Keep one.")
    return names


def _pairs(entry: str | PathLike[str]) -> Iterator[tuple[Any, Any]]:
    path = Path(entry).expanduser()
    if isinstance(entry, str) and "=" in entry and not path.is_file():
        yield entry.rpartition("=")[::2]
    elif not path.is_file():
        raise UserError(f"--map '{entry}' is neither OLD=NEW nor a file of such pairs.")
    else:
        yield from read_pairs(path)


def rename_classes(images: ImageSet, names: Mapping[str, str]) -> ImageSet:
    """Return the images under their new class names. Classes that get one name become one."""
    if not names or not images.classes:
        return images
    old = list(names)
    matched = match_classes(images.classes, old)
    for index in set(range(len(old))) - set(matched.tolist()):
        if (hint := suggest(old[index], set(images.classes) - set(old))).startswith("Did"):
            log.warning(f"{images.name}: has no class '{old[index]}' to map. {hint}")
    renamed = [
        names[old[index]] if index >= 0 else name
        for name, index in zip(images.classes, matched, strict=True)
    ]
    classes = natural(renamed)
    labels = np.array([*map(classes.index, renamed), -1])[images.labels]
    return images.replace(classes=classes, labels=labels)
