"""Telling what kind of source something is, and handing it to its reader."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import Listing
from anyshift.data.readers import memory
from anyshift.data.readers.folders import read_folder
from anyshift.data.readers.scan import is_image, scan


def read_sources(source: Any, hint: Sequence[str] | None) -> Iterator[Listing | ImageSet]:
    """Each part of `source` in order. Single images that follow each other make one part."""
    if _is_pair(source):
        yield memory.read_sequence("arrays", *source, hint=hint)
        return
    for loose, run in groupby(source if isinstance(source, list | tuple) else [source], _is_loose):
        if loose:
            yield memory.read_sequence("images", list(run))
            continue
        for item in run:
            if isinstance(item, list | tuple):
                yield from read_sources(item, hint)
            else:
                yield _read_one(item, hint)


def _is_pair(source: Any) -> bool:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    images, labels = source
    many = memory.is_array(images) or isinstance(images, list | tuple)
    return many and memory.is_labels(labels)


def _is_loose(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        return is_image(os.fspath(item)) and not Path(item).is_dir()
    return memory.is_one_image(item)


def _read_one(item: Any, hint: Sequence[str] | None) -> Listing | ImageSet:
    if isinstance(item, ImageSet):
        return item
    if isinstance(item, str | os.PathLike):
        path = Path(item)
        if not path.is_dir():
            raise UserError(f"{path}: no such folder.")
        return read_folder(path, path.resolve().name, scan(path), hint)
    if memory.is_array(item):
        return memory.read_sequence("arrays", item)
    return memory.read_dataset(item, hint)
