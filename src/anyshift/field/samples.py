"""A random sample of field images to label, and the accuracy that those labels prove."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from anyshift.core.errors import UserError, suggest
from anyshift.core.files import atomic
from anyshift.data import ImageSet, load_images, match_classes, write_csv
from anyshift.data.archives import ARCHIVE_SUFFIXES
from anyshift.data.class_map import rename_classes
from anyshift.data.names import format_list
from anyshift.data.sampling import random_order
from anyshift.evaluation.metrics import true_labels
from anyshift.model.model import Model
from anyshift.model.rows import Learnt, image_ids
from anyshift.training.source import training_split

log = logging.getLogger(__name__)

# A label file's `sampling` column says how each row came there. `GIVEN` rows were there before the
# column was, and count as the random sample that a file without it is taken for. `COLLECTED` rows
# were gathered because of their class, as from a scrap bin.
SAMPLING, RANDOM, CHOSEN, GIVEN, COLLECTED = "sampling", "random", "chosen", "given", "collected"
SORTED_BY_CHANCE = 8  # rows; more than these are all but never in order unless someone sorted them


@dataclass(frozen=True)
class Labels:
    """The filled rows of a sample."""

    rows: np.ndarray  # of the field images
    truth: np.ndarray  # indices into the model's classes, or -1 for a class that it lacks
    passed_over: np.ndarray  # the field images in blank rows between filled ones


def write_sample(path: Path, images: ImageSet, size: int, seed: int, learnt: Learnt) -> None:
    """Write a manifest with empty labels, in random order, so that its first rows are a sample too.

    It shows no prediction, which would sway whoever labels it, and no image in `learnt`.
    """
    if not len(rows := sample_order(images, seed, learnt)[:size]):
        raise UserError(f"{images.name}: the model has learnt from all of these. Name others.")
    write_csv(path, ["path", "label"], ([as_file(images, row, path), ""] for row in rows.tolist()))


def sample_order(images: ImageSet, seed: int, left_out: Learnt) -> np.ndarray:
    """Return the rows in the order in which a random sample takes them, without some images."""
    order = random_order(len(images), seed, "sample")
    return order[~left_out.includes(images)[order]]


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
    marks = np.full(len(sheet), COLLECTED) if folder else _marks(sheet)
    sheet = sheet.replace(name=str(path), columns={**sheet.columns, SAMPLING: marks})
    return _without_repeats(path, rename_classes(sheet, names))


def drawn_at_random(sheet: ImageSet) -> np.ndarray:
    """Return which rows may stand for the field. Without a `sampling` column, all are taken to."""
    return np.isin(_marks(sheet), (RANDOM, GIVEN))


def collected_by_class(sheet: ImageSet) -> np.ndarray:
    """Return which rows stand for their own class alone, and say nothing of how common it is."""
    return _marks(sheet) == COLLECTED


def _marks(sheet: ImageSet) -> np.ndarray:
    """Return how each row came into the file. One that was added by hand counts as collected."""
    marks = np.char.lower(sheet.columns.get(SAMPLING, np.full(len(sheet), "")))
    if not (ours := np.isin(marks, (RANDOM, GIVEN, CHOSEN, COLLECTED))).any():
        return np.full(len(sheet), GIVEN)  # there is no such column, or it is the user's own
    return np.where(ours, marks, COLLECTED)


def learnt_images(model: Model) -> Learnt:
    """Return the images whose labels the site has seen. Unless recorded, they are looked for."""
    if not len(model.trained_on) and (split := training_split(model)):
        return model.learnt | Learnt.of(split.training)
    return model.learnt


def read_labels(
    file: str | PathLike[str],
    images: ImageSet,
    model: Model,
    names: Mapping[str, str],
    learnt: Learnt,
) -> Labels:
    """Read the labels of a sample of `images`. Rows are matched by pixels, so files may move.

    Rows that `anyshift label` chose, and the images in `learnt`, are left out.
    """
    path = Path(file)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the file that --sample wrote, with its labels.")
    if model.active_site.history.updates and not len(model.active_site.learnt):
        raise UserError(
            "This model has lost its memory.safetensors, so it cannot tell the labels that it "
            "learnt from a fair sample. Copy that file back, or run `anyshift update` again."
        )
    sheet = _unbiased(read_sheet(file, model, names), learnt)
    filled = np.flatnonzero(sheet.labels >= 0)
    labelled = sheet.subset(filled)
    rows, truth = _find(labelled, images), true_labels(labelled, model.classes)
    for label, count in Counter(labelled.labels[truth < 0].tolist()).items():
        name = labelled.classes[label]
        log.warning(
            f"{path}: {count} labelled '{name}' count as errors, since the model lacks that class. "
            f"{suggest(name, model.classes)}"
        )
    blank = sheet.subset(np.setdiff1d(np.arange(filled[0], filled[-1]), filled))
    if len(blank):
        log.warning(
            f"{path}: {len(blank)} rows between labelled ones are blank. Images that people pass "
            "over tend to be hard, so the result allows for any answer on them."
        )
    in_order = len(sheet) > SORTED_BY_CHANCE and list(sheet.paths) == sorted(sheet.paths)
    if in_order and len(filled) < len(sheet):
        log.warning(f"{path}: it is sorted, so its labelled rows are no random sample. Label all.")
    return Labels(rows, truth, _find(blank, images))


def _unbiased(sheet: ImageSet, known: Learnt) -> ImageSet:
    random, learnt = drawn_at_random(sheet), known.includes(sheet)
    reasons = {"were not drawn at random": ~random, "the model has learnt from": random & learnt}
    counts = {reason: int((sheet.labels[rows] >= 0).sum()) for reason, rows in reasons.items()}
    left_out = " and ".join(f"{n} labels that {reason}" for reason, n in counts.items() if n)
    kept = sheet.subset(random & ~learnt)
    if not (kept.labels >= 0).any():
        raise UserError(
            f"{sheet.name}: holds only {left_out}, which would give a biased figure. Draw a random "
            "sample with `anyshift estimate RUN IMAGES --sample FILE.csv`, and label that."
        )
    if left_out:
        log.warning(f"{sheet.name}: left out {left_out}, which would bias the result.")
    return kept


def _without_repeats(path: Path, sheet: ImageSet) -> ImageSet:
    """Keep one row for each file: a row pasted twice is no further evidence."""
    kept: dict[str, int] = {}
    for row, (file, label) in enumerate(zip(sheet.paths, sheet.labels, strict=True)):
        earlier = sheet.labels[kept.setdefault(file, row)]
        if earlier < 0 <= label:
            kept[file] = row
        elif label not in (-1, earlier):
            names = f"'{sheet.classes[earlier]}' and '{sheet.classes[label]}'"
            raise UserError(f"{path}: {file} is labelled both {names}.")
    return sheet.subset(sorted(kept.values()))


def _find(labelled: ImageSet, images: ImageSet) -> np.ndarray:
    known = {key: row for row, key in enumerate(image_ids(images).tolist())}
    rows = np.array([known.get(key, -1) for key in image_ids(labelled).tolist()], np.int64)
    if strangers := [labelled.paths[row] for row in np.flatnonzero(rows < 0).tolist()]:
        raise UserError(
            f"{labelled.name}: {len(strangers)} of its images are not among those given: "
            f"{format_list(strangers, 3)}. Name the images that the sample was drawn from."
        )
    return rows
