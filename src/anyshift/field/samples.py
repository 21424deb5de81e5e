"""Drawing a random sample of field images, and reading the files and folders that hold labels."""

import io
import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np

from anyshift.core.errors import UserError
from anyshift.core.files import atomic
from anyshift.data import ImageSet, load_images, match_classes, related_units, write_csv
from anyshift.data.archives import ARCHIVE_SUFFIXES
from anyshift.data.class_map import rename_classes
from anyshift.data.picture_ids import PICTURE_ID, REPLACED, follow_pictures, picture_id
from anyshift.data.readers.several_labels import require_one_label
from anyshift.data.sampling import random_order
from anyshift.data.sources import read_sources
from anyshift.data.stores import digest
from anyshift.field.sheet import (
    CHOSEN,
    COLLECTED,
    DRAW_ORDER,
    GIVEN,
    RANDOM,
    SAMPLING,
    Sheet,
    draw_number,
    journal_of,
)
from anyshift.model.model import Model
from anyshift.model.rows import Learnt
from anyshift.training.source import training_split

LONGEST_FILE_NAME = 200  # bytes, of a copy
LEARNT_ADVICE = (
    "Give images of other clips, patients or lots. If these only share their names or numbers with "
    "learnt ones, rename them."
)


def write_sample(path: Path, images: ImageSet, size: int, seed: int, learnt: Learnt) -> None:
    """Write a manifest with empty labels, in random order, so that its first rows are a sample too.

    It shows no prediction, which would sway whoever labels it.
    """
    files = [as_file(images, row, path) for row in sample_order(images, seed, learnt)[:size]]
    cells = ([file, "", RANDOM, number, picture_id(file)] for number, file in enumerate(files, 1))
    write_csv(path, ["path", "label", SAMPLING, DRAW_ORDER, PICTURE_ID], cells)
    journal_of(path).unlink(missing_ok=True)  # of an earlier file of this name


def sample_order(images: ImageSet, seed: int, learnt: Learnt) -> np.ndarray:
    """Return the rows in the order in which a random sample takes them.

    Every file has the same chance, however many copies it has. Images that are related to one in
    `learnt` are left out.
    """
    if (left_out := learnt.relates_to(images)).any():
        groups = groups_of(images)
        left_out = np.isin(groups, groups[left_out])
    if left_out.all():
        raise UserError(
            f"{images.name}: the model has learnt from all of these, or from images of the same "
            f"groups, so they can prove nothing about it. {LEARNT_ADVICE}"
        )
    order = random_order(len(images), seed, "sample")
    return order[~left_out[order]]


def groups_of(images: ImageSet) -> np.ndarray:
    """Number the groups of related images, without a look at any label."""
    return related_units(images.replace(labels=np.full(len(images), -1), classes=()))


def as_file(images: ImageSet, row: int, sheet: Path) -> str:
    """Return the image's own file, or a copy beside `sheet` if it has none that a list can name."""
    own, folder = images.paths[row], sheet.with_name(f"{sheet.stem}-images")
    if os.path.isfile(own) and own.isprintable() and "\\" not in Path(own).as_posix():  # noqa: PTH113
        return str(Path(own).absolute())
    name, content = _copy(images, row)
    if (file := folder / name).exists() and file.read_bytes() != content:
        file = folder / digest(content).hex()[:8] / name
    with atomic(file) as temporary:
        temporary.write_bytes(content)
    return str(file.absolute())


def _copy(images: ImageSet, row: int) -> tuple[str, bytes]:
    """Return a name and the content for a file that holds an image at its own size."""
    name = "".join(x if x.isprintable() else "_" for x in Path(images.paths[row]).name)
    name = re.sub(r'[\\:*?"<>|#]', "_", name)
    name = name.encode()[-LONGEST_FILE_NAME:].decode(errors="ignore")
    source = next(images.undecoded([row]))
    if isinstance(source, str | Path):
        return name, Path(source).read_bytes()
    if isinstance(source, bytes) and source.startswith(b"\xff\xd8"):  # it may decode at half size
        return name.removesuffix(".jpg") + ".jpg", source
    images.original(row).save(file := io.BytesIO(), "PNG", icc_profile=None)
    return name.removesuffix(".png") + ".png", file.getvalue()


def read_sheet(
    source: str | PathLike[str],
    model: Model,
    names: Mapping[str, str],
    field: ImageSet,
    strict: bool = False,
) -> ImageSet:
    """Read one source of labels, with each file once and with its classes renamed by `names`.

    It is a label file, whose images may lie anywhere, or a folder of class folders, or one folder
    that is named for a class. Its `sampling` column holds one of the four marks for every row.
    A picture that is no longer where the label file says is looked for in `field`.
    """
    path = Path(source).expanduser()  # `source` may be a Manifest, whose options a Path would lose
    if path.is_file() and journal_of(path).exists():
        Sheet(source)  # which puts back any answers that an older copy was saved over
    hint = [*model.classes, *names]
    parts = [follow_pictures(part, field) for part in read_sources(source, hint)]
    require_one_label(parts)
    sheet = load_images(parts, model.decoding, strict=strict, classes=hint)
    if (
        any(skip.path.endswith(REPLACED) for skip in sheet.skipped)
        and not (sheet.labels >= 0).any()
    ):
        raise UserError(
            f"{path}: other pictures have replaced the files that it labels. Add the folder that "
            f"now holds the labelled pictures to IMAGES. If they were only edited, empty the "
            f"column '{PICTURE_ID}'."
        )
    if not len(sheet):
        raise UserError(
            f"{path}: none of the images that it lists can be read. If they have moved, give their "
            "folder with --images."
        )
    folder = path.is_dir() or path.name.lower().endswith(ARCHIVE_SUFFIXES)
    if folder and not sheet.classes and match_classes([sheet.name], hint)[0] >= 0:
        sheet = sheet.replace(classes=(sheet.name,), labels=np.zeros(len(sheet)))
    if folder and not (sheet.labels >= 0).any():
        raise UserError(
            f"{path}: its images have no class. Put them in a folder for each class, inside it."
        )
    marks = np.full(len(sheet), COLLECTED) if folder else sampling_marks(sheet)
    sheet = sheet.replace(name=str(path), columns={**sheet.columns, SAMPLING: marks})
    return _without_repeats(path, rename_classes(sheet, names))


def require_labels(sheet: ImageSet) -> None:
    if not (sheet.labels >= 0).any():
        raise UserError(
            f"{sheet.name}: no row has a label yet. Fill in its 'label' column, from the top."
        )


def drawn_at_random(sheet: ImageSet) -> np.ndarray:
    """Return which rows may stand for the field. Without a `sampling` column, all are taken to."""
    return np.isin(sampling_marks(sheet), (RANDOM, GIVEN))


def sampling_marks(sheet: ImageSet) -> np.ndarray:
    """Return how each row came into the file. One that was added by hand counts as collected."""
    marks = np.char.lower(sheet.columns.get(SAMPLING, np.full(len(sheet), "")))
    if not (ours := np.isin(marks, (RANDOM, GIVEN, CHOSEN, COLLECTED))).any():
        marks, ours = np.full(len(sheet), GIVEN), ~ours  # there is no such column of ours
    if (numbers := draw_numbers(sheet)).any():
        ours &= (numbers > 0) | (marks == CHOSEN)
    return np.where(ours, marks, COLLECTED)


def draw_numbers(sheet: ImageSet) -> np.ndarray:
    """Return each row's place in the random draw, from 1, or 0 if the file does not say."""
    cells = sheet.columns.get(DRAW_ORDER, np.full(len(sheet), ""))
    return np.array([draw_number(cell) for cell in cells.tolist()], np.int64)


def learnt_images(model: Model) -> Learnt:
    """Return the images whose labels the site has seen. Unless recorded, they are looked for."""
    if not len(model.trained_on) and (split := training_split(model)):
        return model.learnt | Learnt.of(split.training)
    return model.learnt


def _without_repeats(path: Path, sheet: ImageSet) -> ImageSet:
    """Keep one row for each file and draw: a row pasted twice is no further evidence."""
    kept: dict[tuple[str, int], int] = {}
    given: dict[str, int] = {}
    cells = zip(sheet.paths, draw_numbers(sheet).tolist(), sheet.labels.tolist(), strict=True)
    for row, (file, number, label) in enumerate(cells):
        if sheet.labels[kept.setdefault((file, number), row)] < 0 <= label:
            kept[file, number] = row
        if label >= 0 and given.setdefault(file, label) != label:
            names = f"'{sheet.classes[given[file]]}' and '{sheet.classes[label]}'"
            raise UserError(f"{path}: {file} is labelled both {names}.")
    return sheet.subset(sorted(kept.values())).replace(skipped=sheet.skipped)
