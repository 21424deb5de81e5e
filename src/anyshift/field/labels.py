"""Which labels may count as evidence about a field, and which of them are related."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom

from anyshift.core.errors import UserError, suggest
from anyshift.data import ImageSet, concatenate, match_classes
from anyshift.data.class_map import rename_classes
from anyshift.data.names import format_list
from anyshift.evaluation.metrics import BLANK, label_weight, share_interval, true_labels
from anyshift.field.samples import (
    LEARNT_ADVICE,
    draw_numbers,
    drawn_at_random,
    groups_of,
    read_sheet,
    require_labels,
    sampling_marks,
)
from anyshift.field.sheet import CHOSEN, COLLECTED, GIVEN, RANDOM, SAMPLING, SKIPPED
from anyshift.model.model import Model
from anyshift.model.rows import Learnt, image_ids
from anyshift.model.tiled import as_anomalies

log = logging.getLogger(__name__)

SORTED_BY_CHANCE = 8  # rows; more than these are all but never in order unless someone sorted them
IMPLAUSIBLE = 1e-4  # a sample is refused if a random one would be as lopsided with this chance
SMALLEST_BIN = 10  # images, in a folder that is taken for a scrap bin
DRAW_ADVICE = "Draw a random sample with `anyshift label RUN IMAGES --labels NEW.csv --random`."
BIN_ADVICE = (
    "Leave images that were collected by class out of this file and out of IMAGES, and give them "
    "to `calibrate` in a folder for each class, with a second --labels."
)


@dataclass(frozen=True)
class Labels:
    """The labels that count, with an entry for each in every array."""

    rows: np.ndarray  # of the field's images, followed by the collected ones
    truth: np.ndarray  # an index into the model's classes, -1 for a class that it lacks, or `BLANK`
    groups: np.ndarray  # related images share a number
    drawn: np.ndarray  # whether it was drawn at random, or else collected for its class

    def __getitem__(self, which: np.ndarray) -> "Labels":
        return Labels(*(column[which] for column in vars(self).values()))

    @property
    def labelled(self) -> int:
        """The number of labels in the random sample."""
        return int((self.drawn & (self.truth != BLANK)).sum())

    @property
    def commonest(self) -> int:
        """The class that most of the random sample has, such as that of the good parts."""
        return int(np.bincount(self.truth[self.drawn & (self.truth >= 0)]).argmax())

    def effective(self, counted: np.ndarray) -> float:
        """Return how many labels of unrelated images would say as much as the `counted` ones."""
        return float(counted.sum() * label_weight(counted, self.groups))

    def interval(self, right: np.ndarray) -> tuple[float, float]:
        """Return the interval for the field's share that is right, however the blank rows fall."""
        blank = self.truth == BLANK
        low = share_interval(right & ~blank, self.drawn, self.groups)[0]
        return low, share_interval(right | blank, self.drawn, self.groups)[1]


class LabelledField(NamedTuple):
    field: ImageSet  # as it was given, but without any folder of collected images
    collected: ImageSet
    labels: Labels
    pool: np.ndarray  # the field's rows that are unrelated to any that the model has learnt from


def read_labels(
    sources: Sequence[str | PathLike[str]],
    field: ImageSet,
    model: Model,
    names: Mapping[str, str],
    learnt: Learnt,
    strict: bool = False,
) -> LabelledField:
    """Read the labels of a random sample of `field`, and of any images collected by class."""
    if any(len(model.learnt) < step["labelled"] for step in model.active_site.history.updates):
        raise UserError(
            "This model has lost its memory.safetensors, so it cannot tell the labels that it "
            "learnt from a fair sample. Copy that file back, or update the original model again."
        )
    sheets = [read_sheet(source, model, names, field, strict) for source in sources]
    for sheet in sheets:
        require_labels(sheet)
    anomalies = as_anomalies([name for sheet in sheets for name in sheet.classes], model)
    sheets = [rename_classes(x, {k: anomalies.get(k, k) for k in x.classes}) for x in sheets]
    return match_labels(sheets, field, model.classes, learnt)


def match_labels(
    sheets: Sequence[ImageSet], field: ImageSet, classes: Sequence[str], learnt: Learnt
) -> LabelledField:
    """Match labelled images to the field. They are matched by pixels, so files may move.

    Rows that `anyshift label` chose, and images that are related to one in `learnt`, are left out.
    """
    name = " and ".join(sheet.name for sheet in sheets)
    sheet = concatenate(map(_reached, _with_one_sample(sheets, field))).replace(name=name)
    marks, ids = sheet.columns[SAMPLING], image_ids(sheet)
    drawn = np.isin(marks, (RANDOM, GIVEN))
    collected = (marks == COLLECTED) & ~np.isin(ids, ids[drawn])
    field = _without_bins(field, ids[drawn], ids[collected])

    # A label file's own columns may relate images that the field's files do not.
    both = concatenate([field, sheet])
    groups = groups_of(both)
    spent, groups = np.isin(groups, groups[learnt.relates_to(both)]), groups[len(field) :]
    pool, spent = np.flatnonzero(~spent[: len(field)]), spent[len(field) :]
    _report_left_out(sheet, drawn, marks == CHOSEN, spent & (drawn | collected))
    drawn, collected = drawn & ~spent, collected & ~spent

    truth = _truth(sheet, drawn, collected, classes)
    collected &= truth >= 0
    rows = len(field) + collected.cumsum() - 1
    rows[drawn] = _find(sheet.subset(drawn), field)
    labels = Labels(rows, truth, groups, drawn)[drawn | collected]
    _require_plausible(sheet.subset(drawn), truth[drawn], field.subset(pool))
    _report_discounts(name, labels)
    return LabelledField(field, sheet.subset(collected), labels, pool)


def _with_one_sample(sheets: Sequence[ImageSet], field: ImageSet) -> list[ImageSet]:
    """Of several files that do not say how they were made, only one is taken for the sample."""
    unmarked = [x for x in sheets if (sampling_marks(x) == GIVEN).all() and len(sheets) > 1]
    samples = [x for x in unmarked if np.isin(image_ids(x), image_ids(field)).any()]
    if any((sampling_marks(x) == RANDOM).any() for x in sheets):
        samples = []
    if len(samples) > 1:
        raise UserError(
            f"{format_list(x.name for x in samples)}: each could be the random sample. Give each a "
            f"column '{SAMPLING}' that says '{RANDOM}', or '{COLLECTED}' for images that were "
            "gathered because of their class."
        )
    return [
        x.replace(columns={**x.columns, SAMPLING: np.full(len(x), COLLECTED)})
        if x in unmarked and x not in samples
        else x
        for x in sheets
    ]


def _reached(sheet: ImageSet) -> ImageSet:
    """Keep the labelled rows, and those of the draw that the labeller passed over.

    The rest of the draw comes after the last row that was labelled or skipped, in the order of the
    draw and not of the file. A picture that was labelled once has that label in all of its rows.
    """
    filled, drawn, numbers = sheet.labels >= 0, drawn_at_random(sheet), draw_numbers(sheet)
    skipped = np.char.lower(sheet.columns.get(SKIPPED, np.full(len(sheet), ""))) == "yes"
    order = numbers if numbers.any() else np.arange(len(sheet))
    reached = drawn & (order <= order[drawn & (filled | skipped)].max(initial=-1))
    if numbers.any():
        _require_whole(sheet, numbers[reached])
    elif (drawn & ~reached).any() and _looks_sorted(sheet.subset(drawn)):
        log.warning(
            f"{sheet.name}: it may have been sorted, so its labelled rows are no random sample, "
            "and every blank row counts as passed over. Label them all."
        )
        reached = drawn
    ids = image_ids(sheet)
    given = dict(zip(ids[filled].tolist(), sheet.labels[filled].tolist(), strict=True))
    labels = np.where(filled, sheet.labels, [given.get(key, -1) for key in ids.tolist()])
    return sheet.replace(labels=labels).subset(reached | filled)


def _require_whole(sheet: ImageSet, numbers: np.ndarray) -> None:
    numbers = np.unique(numbers)
    if (missing := int((np.diff(numbers) - 1).sum())) > len(sheet.skipped):
        raise UserError(
            f"{sheet.name}: {missing} rows of the random draw are missing, going by its column "
            "'draw_order'. Images that people remove tend to be hard, so the rest is no random "
            f"sample. Put them back, without a label if need be, or start again. {DRAW_ADVICE}"
        )


def _looks_sorted(sheet: ImageSet) -> bool:
    labels, paths = sheet.labels[sheet.labels >= 0], list(sheet.paths)
    by_label = np.count_nonzero(np.diff(labels)) < len(np.unique(labels))
    by_path = len(paths) > SORTED_BY_CHANCE and sorted(paths) in (paths, paths[::-1])
    return bool(by_label or by_path)


def _folders(images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the names of the folders, and the index of each image's."""
    return np.unique([path.rpartition(os.sep)[0] for path in images.paths], return_inverse=True)


def _without_bins(field: ImageSet, drawn: np.ndarray, collected: np.ndarray) -> ImageSet:
    """Take out of the field each folder that mostly holds collected images, and no drawn one."""
    if not (len(drawn) and len(collected)):
        return field
    (names, folders), ids = _folders(field), image_ids(field)
    bins = 2 * np.bincount(folders, np.isin(ids, collected)) > np.bincount(folders)
    bins[folders[np.isin(ids, drawn)]] = False
    if bins.any():
        log.info(f"{format_list(names[bins])}: collected by class, so no part of the field.")
    return field.subset(~bins[folders]) if bins.any() else field


def _report_left_out(
    sheet: ImageSet, drawn: np.ndarray, chosen: np.ndarray, spent: np.ndarray
) -> None:
    filled = sheet.labels >= 0
    learnt = "the model has learnt from, or that are related to those"
    reasons = {"were not drawn at random": chosen, learnt: spent}
    if not (usable := (drawn & filled & ~spent).any()):
        reasons["were collected by class"] = ~(drawn | chosen | spent)
    counts = {reason: int((rows & filled).sum()) for reason, rows in reasons.items()}
    left_out = " and ".join(f"{n} labels that {reason}" for reason, n in counts.items() if n)
    if not usable:
        raise UserError(
            f"{sheet.name}: holds only {left_out}, which would give a biased figure. {DRAW_ADVICE}"
            + f" {LEARNT_ADVICE}" * bool(counts[learnt])
        )
    if left_out:
        log.warning(f"{sheet.name}: left out {left_out}, which would bias the result.")


def _truth(
    sheet: ImageSet, drawn: np.ndarray, collected: np.ndarray, classes: Sequence[str]
) -> np.ndarray:
    true_labels(sheet.subset(drawn), classes)  # which refuses a sample of other classes alone
    truth = np.append(match_classes(sheet.classes, classes), BLANK)[sheet.labels]
    for rows, fate in ((drawn, "count as errors"), (collected, "are left out")):
        for label, count in Counter(sheet.labels[rows & (truth == -1)].tolist()).items():
            name = sheet.classes[label]
            log.warning(
                f"{sheet.name}: {count} labelled '{name}' {fate}, since the model lacks that "
                f"class. {suggest(name, classes)}"
            )
    return truth


def _find(sample: ImageSet, field: ImageSet) -> np.ndarray:
    known = {key: row for row, key in enumerate(image_ids(field).tolist())}
    rows = np.array([known.get(key, -1) for key in image_ids(sample).tolist()], np.int64)
    if strangers := [sample.paths[row] for row in np.flatnonzero(rows < 0).tolist()]:
        raise UserError(
            f"{sample.name}: {len(strangers)} of its images are not among those given: "
            f"{format_list(strangers, 3)}. Name the images that the sample was drawn from. "
            f"{BIN_ADVICE}"
        )
    return rows


def _require_plausible(sample: ImageSet, truth: np.ndarray, field: ImageSet) -> None:
    """Refuse a sample that lacks the field's repeated files, or has a scrap bin pasted into it."""
    _, pictures, copies = np.unique(image_ids(field), return_inverse=True, return_counts=True)
    rows, repeated = _find(sample, field), copies[pictures] > 1
    if hypergeom.cdf(repeated[rows].sum(), len(field), repeated.sum(), len(rows)) < IMPLAUSIBLE:
        raise UserError(
            f"{sample.name}: {repeated.sum()} of the {len(field)} images are copies of each other, "
            f"but only {repeated[rows].sum()} of its {len(rows)} rows, so it does not stand for "
            f"them. Remove the copies from the field, or start again. {DRAW_ADVICE}"
        )
    names, folders = _folders(field)
    single = ~repeated[rows]  # a copy could be from any folder that holds the picture
    at, truth = folders[rows[single]], truth[single]
    if len(set(at)) < 2 or not (truth >= 0).any():
        return
    taken, sizes = (np.bincount(x, minlength=len(names)) for x in (at, folders[~repeated]))
    chance = hypergeom.sf(taken - 1, sizes[taken > 0].sum(), sizes, taken.sum())
    suspect = (taken > 0) & (chance * len(names) < IMPLAUSIBLE)
    # If everything is listed, only the layout tells: one mixed folder, and one of rare classes.
    main = at == taken.argmax()
    if main.mean() > 0.5 and len(set(truth[main])) > 1 and RANDOM not in sample.columns[SAMPLING]:
        suspect |= (taken == sizes) & (taken >= SMALLEST_BIN) & (taken < taken.max())
    suspect[at[truth == np.bincount(truth[main & (truth >= 0)], minlength=1).argmax()]] = False
    if suspect.any():
        raise UserError(
            f"{sample.name}: {taken[suspect].sum()} of its rows are from "
            f"{format_list(names[suspect], 3)}, which seems to have been added for its classes, "
            f"so they are no random sample. {BIN_ADVICE}"
        )


def _report_discounts(name: str, labels: Labels) -> None:
    if blank := int((labels.truth == BLANK).sum()):
        log.warning(
            f"{name}: {blank} rows were skipped or left blank. Images that people pass over tend "
            "to be hard, so the result allows for any answer on them."
        )
    filled = labels.truth != BLANK
    if (worth := round(labels.effective(filled))) < filled.sum():
        log.info(
            f"{name}: its {filled.sum()} labels are from {len(set(labels.groups[filled]))} groups "
            f"of copies, frames or other related images, and count as {worth} independent ones."
        )
