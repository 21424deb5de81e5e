"""Drawing a random sample of field images, and reading the files and folders that hold labels."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from anyshift.core.errors import UserError
from anyshift.core.files import atomic
from anyshift.data import ImageSet, load_images, match_classes, related_units, write_csv
from anyshift.data.archives import ARCHIVE_SUFFIXES
from anyshift.data.class_map import rename_classes
from anyshift.data.readers.cells import whole_number
from anyshift.data.sampling import random_order
from anyshift.model.model import Model
from anyshift.model.rows import Learnt
from anyshift.training.source import training_split

# A label file's `sampling` column says how each row came there. `GIVEN` rows were there before the
# column was, and count as the random sample that a file without it is taken for. `COLLECTED` rows
# were gathered because of their class, as from a scrap bin.
SAMPLING, RANDOM, CHOSEN, GIVEN, COLLECTED = "sampling", "random", "chosen", "given", "collected"
DRAW_ORDER, SKIPPED = "draw_order", "skipped"  # the columns that say how far the labeller came
LEARNT_ADVICE = (
    "Give images of other clips, patients or lots. If these only share their names or numbers with "
    "learnt ones, rename them."
)


def write_sample(path: Path, images: ImageSet, size: int, seed: int, learnt: Learnt) -> None:
    """Write a manifest with empty labels, in random order, so that its first rows are a sample too.

    It shows no prediction, which would sway whoever labels it.
    """
    rows = enumerate(sample_order(images, seed, learnt)[:size].tolist(), 1)
    cells = ([as_file(images, row, path), "", RANDOM, str(number)] for number, row in rows)
    write_csv(path, ["path", "label", SAMPLING, DRAW_ORDER], cells)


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
    if Path(own).is_file() and own.isprintable() and "\\" not in Path(own).as_posix():
        return str(Path(own).absolute())
    file = folder / f"{images.records['digest'][row].tobytes().hex()[:16]}.png"
    with atomic(file) as temporary:
        Image.fromarray(images.pixels(row)[0]).save(temporary, "PNG")
    return str(file.absolute())


def read_sheet(
    source: str | PathLike[str], model: Model, names: Mapping[str, str], strict: bool = False
) -> ImageSet:
    """Read one source of labels, with each file once and with its classes renamed by `names`.

    It is a label file, whose images may lie anywhere, or a folder of class folders, or one folder
    that is named for a class. Its `sampling` column holds one of the four marks for every row.
    """
    path = Path(source).expanduser()  # `source` may be a Manifest, whose options a Path would lose
    hint = [*model.classes, *names]
    sheet = load_images(source, model.decoding, strict=strict, classes=hint)
    if not len(sheet):
        raise UserError(f"{path}: none of the images that it lists can be read.")
    folder = path.is_dir() or path.name.lower().endswith(ARCHIVE_SUFFIXES)
    if folder and not sheet.classes and match_classes([sheet.name], hint)[0] >= 0:
        sheet = sheet.replace(classes=(sheet.name,), labels=np.zeros(len(sheet)))
    if not (sheet.labels >= 0).any():
        raise UserError(
            f"{path}: its images have no class. Put them in a folder for each class, inside it."
            if folder
            else f"{path}: no row has a label yet. Fill in its 'label' column, from the top."
        )
    marks = np.full(len(sheet), COLLECTED) if folder else sampling_marks(sheet)
    sheet = sheet.replace(name=str(path), columns={**sheet.columns, SAMPLING: marks})
    return _without_repeats(path, rename_classes(sheet, names))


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


def draw_number(cell: str) -> int:
    return max(0, int(whole_number(cell[:12]) or 0))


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
