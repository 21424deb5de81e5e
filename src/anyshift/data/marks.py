"""Marks: the boxes and points that say where in an image its class can be seen."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import FRAME_FRAGMENT, Mark
from anyshift.data.manifest import Manifest
from anyshift.data.names import folded, format_list
from anyshift.data.readers.boxes import BOX_ADVICE, box_columns
from anyshift.data.readers.locate import locate, spellings
from anyshift.data.readers.manifests import read_grid
from anyshift.data.readers.tables import table_of

log = logging.getLogger(__name__)

# An image's clue lists its marks in JSON, as fractions of its size, so that they outlast resizing.
_CLUE = "marks"
_OVERHANG = 1  # pixels; some tools count from 1, and others round outwards

Frame = tuple[str, float] | None


def marks_of(images: ImageSet) -> list[np.ndarray]:
    """Return each image's marks as a float array of shape (marks, 4), which may be empty.

    A row is left, top, right and bottom, in the pixels of the size that `images.records` gives.
    """
    return [
        (np.reshape(fractions, (-1, 4)) * [width, height, width, height]).round(6)
        for fractions, (_, width, height) in zip(_fractions(images), images.records, strict=True)
    ]


def with_marks(images: ImageSet, file: str | os.PathLike[str]) -> ImageSet:
    """Return `images` with the marks of a marks file, beside any that they have.

    The file has the columns `path`, `left`, `top`, `right` and `bottom`, and a row for each mark.
    It may also mark other images than these.
    """
    manifest = file if isinstance(file, Manifest) else Manifest(Path(file).expanduser())
    grid = read_grid(manifest)
    if not box_columns(grid.header, (), str(manifest)):
        has = f"the columns {format_list(grid.header, 10)}" if grid.header else "no header"
        raise UserError(f"{manifest}: a marks file needs boxes, and it has {has}. {BOX_ADVICE}")
    table = table_of(grid, manifest)
    rows = [(p, mark) for p, mark in zip(table.columns["path"], table.marks, strict=False) if mark]
    if not rows:
        raise UserError(f"{manifest}: holds no marks. {BOX_ADVICE}")
    marks: list[list[Mark]] = [[] for _ in images.paths]
    for (_, mark), indices in zip(rows, _match(images, manifest, rows), strict=True):
        for index in indices:
            marks[index].append(mark)
    if not any(marks):
        raise UserError(
            f"{manifest}: marks none of the images of {images.name}. It names {rows[0][0]} and the "
            "like. Make its paths absolute, or start them from its own folder."
        )
    return _attach(images, marks)


def with_listed_marks(images: ImageSet, listed: Mapping[str, Sequence[Mark]]) -> ImageSet:
    """Return `images` with the marks that their own label file gave to each path."""
    if not listed:
        return images
    marks: dict[tuple[str, Frame], list[Mark]] = defaultdict(list)
    for path, given in listed.items():
        marks[_split(path)] += given
    places = map(_split, images.paths)
    return _attach(images, [marks[file, None] + marks[file, frame] for file, frame in places])


def _split(path: str) -> tuple[str, Frame]:
    """Return a path's file, and its frame if it names one."""
    if frame := FRAME_FRAGMENT.search(path):
        return os.path.normpath(path[: frame.start()]), (frame[1], round(float(frame[2]), 3))
    return os.path.normpath(path), None


def _match(images: ImageSet, manifest: Manifest, rows: list[tuple[str, Mark]]) -> list[list[int]]:
    """Return the images that each row marks. A row that names a video marks all of its frames.

    A path that leads to no file, as one inside an archive, is compared with the ends of the
    images' own paths.
    """
    places = [_split(path) for path in images.paths]
    by_file, by_name = defaultdict(list), defaultdict(list)
    for index, (file, _) in enumerate(places):
        by_file[os.path.realpath(file)].append(index)
        for name in spellings(Path(file).name):
            by_name[name].append(index)
    matched, missing = [], []
    for (written, mark), path in zip(rows, locate(manifest, [p for p, _ in rows]), strict=True):
        file, frame = _split(path)
        indices = by_file[os.path.realpath(file)]
        if not indices and not os.path.lexists(file):
            *folders, name = Path(folded(_split(written.replace("\\", "/"))[0])).parts or [""]
            indices = [at for at in by_name[name] if _lies_in(places[at][0], folders)]
            if len(rivals := sorted({places[at][0] for at in indices})) > 1:
                raise UserError(
                    f"{mark.place}: {written} fits several images ({format_list(rivals, 3)}). "
                    "Add its folders to the path."
                )
            missing += [] if indices else [written]
        matched.append([at for at in indices if frame in (None, places[at][1])])
    if missing and any(matched):
        names = format_list(dict.fromkeys(missing), 3)
        log.warning(f"{manifest}: passed over {len(missing)} marks of missing files: {names}.")
    return matched


def _lies_in(file: str, folders: list[str]) -> bool:
    above = Path(file).absolute().parts[-len(folders) - 1 : -1]
    return list(map(folded, above)) == folders


def _fractions(images: ImageSet) -> Iterable[list[list[float]]]:
    return (json.loads(text or "[]") for text in images.clues.get(_CLUE, [""] * len(images)))


def _attach(images: ImageSet, marks: Sequence[Sequence[Mark]]) -> ImageSet:
    """Add each image's marks to its clues, once each. A mark outside its image is an error."""
    texts = []
    rows = zip(images.paths, images.records.tolist(), _fractions(images), marks, strict=True)
    for path, (_, width, height), fractions, given in rows:
        size = np.array([width, height, width, height])
        for box, place in given:
            if min(box) < -_OVERHANG or (box > size + _OVERHANG).any():
                raise UserError(
                    f"{place}: the mark {', '.join(f'{side:g}' for side in box)} reaches outside "
                    f"{path}, which is {width} pixels wide and {height} high. Give marks in the "
                    "pixels of the upright image, at the size of its file."
                )
            if (scaled := (box / size).clip(0, 1).tolist()) not in fractions:
                fractions.append(scaled)
        texts.append(json.dumps(fractions) if fractions else "")
    return images.replace(clues={**images.clues, _CLUE: texts})
