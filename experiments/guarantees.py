"""Do the guarantees hold as often as they say? `python experiments/guarantees.py`.

This is a simulation. Each draw makes a new field and a new sample, which go through the code of
`calibrate` and `estimate`. The rule is then scored on a large number of images from new groups.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from anyshift.core.errors import UserError
from anyshift.core.files import write_json
from anyshift.data import ImageSet, concatenate
from anyshift.field.guarantees import Field, fit_rule
from anyshift.field.labels import Labels, match_labels
from anyshift.field.samples import sample_order
from anyshift.field.sheet import COLLECTED, DRAW_ORDER, RANDOM, SAMPLING
from anyshift.heads.rule import Rule
from anyshift.model.rows import Learnt, image_ids

RESULTS = Path(__file__).parent / "results" / "guarantees.json"
CLASSES, DRAWS, NEW_IMAGES = ("good", "defect"), 200, 40_000
SHARED = 0.9  # the part of a score's variance that the images of one group have in common


@dataclass(frozen=True)
class Situation:
    max_error: float | None = None
    min_recall: float | None = None  # of the defects
    defects: float = 0.5  # their share
    separation: float = 0.8  # of each class from the boundary, so that 21% of the answers are wrong
    images: int = 400
    labels: int = 200
    group_size: int = 1
    unequal: bool = False  # sizes are then log-normal, and larger groups are harder
    copies: bool = False  # a group's images are then one picture, and no column names the group
    learnt: float = 0.0  # the share of the groups that the model has seen, and so gets right
    skipped: float = 0.0  # the share of the model's errors that the labeller leaves blank
    scrap: int = 0  # defects that are collected by class
    pasted: bool = False  # into the sample's file, with their folder among the field's images


# Without a rule, the model would break each promise, though not by much.
SITUATIONS = {
    "even classes": Situation(max_error=0.2),
    "5% defects": Situation(min_recall=0.8, defects=0.05, images=600, labels=500),
    "5% defects and a scrap bin": Situation(min_recall=0.9, defects=0.05, labels=100, scrap=40),
    "the bin pasted into the sample": Situation(0.2, 0.8, defects=0.05, scrap=40, pasted=True),
    "clips of 10 frames": Situation(max_error=0.2, group_size=10, images=600),
    "clips of unequal length": Situation(max_error=0.2, group_size=4, unequal=True, images=800),
    "copies in unequal numbers": Situation(
        max_error=0.2, group_size=4, unequal=True, copies=True, images=800
    ),
    "5 photos of each scrapped part": Situation(
        min_recall=0.85, defects=0.05, group_size=5, labels=100, scrap=150
    ),
    "half of the clips were learnt": Situation(max_error=0.2, group_size=3, learnt=0.5),
    "hard rows skipped and sorted last": Situation(max_error=0.2, skipped=0.7),
}


class Images(NamedTuple):
    truth: np.ndarray
    scores: np.ndarray  # the logit of a defect
    groups: np.ndarray

    @property
    def probabilities(self) -> np.ndarray:
        return expit(np.stack([-self.scores, self.scores], 1)).astype(np.float32)


def make(s: Situation, count: int, defects: float, rng: np.random.Generator) -> Images:
    length = rng.normal(size=count) * s.unequal
    sizes = np.ceil(s.group_size * np.exp(length - s.unequal / 2)).astype(int)
    groups = np.repeat(np.arange(count), sizes)[:count]
    truth = (rng.random(count) < defects).astype(int)[groups]
    shared = 1.0 if s.copies else SHARED
    own = np.sqrt(1 - shared) * rng.normal(size=count)
    margin = (s.separation - 0.2 * length + np.sqrt(shared) * rng.normal(size=count))[groups] + own
    return Images(truth, 2 * margin * (2 * truth - 1), groups)


def image_set(s: Situation, made: Images, folder: str, first: int) -> ImageSet:
    """Return images of one pixel, which spells a number that is `first` or more."""
    rows = np.arange(len(made.truth))
    numbers = first + (made.groups if s.copies else rows)
    pixels = numbers.astype("<u4").view(np.uint8).reshape(-1, 1, 1, 4)[..., :3].copy()
    columns = {} if s.copies or s.group_size == 1 else {"group": first + made.groups}
    paths = [f"{folder}/{row}.png" for row in rows.tolist()]
    return ImageSet.from_arrays(pixels, made.truth, CLASSES, paths=paths, columns=columns)


def labelled_field(s: Situation, seed: int) -> Field:
    """Make a field, label a sample of it, and read those labels as `calibrate` does."""
    rng = np.random.default_rng(seed)
    made, binned = make(s, s.images, s.defects, rng), make(s, s.scrap, 1, rng)
    field, scrap = image_set(s, made, "line", 0), image_set(s, binned, "scrap", s.images)
    seen = made.groups < s.learnt * made.groups.max()
    made.scores[seen] = 5 * (2 * made.truth[seen] - 1)
    first_frames = np.unique(made.groups[seen], return_index=True)[1]
    learnt = Learnt.of(field.subset(first_frames)) if s.learnt else Learnt()

    rows = sample_order(field, seed, Learnt())[: s.labels]
    wrong = (made.scores[rows] > 0) != made.truth[rows]
    labels = np.where(wrong & (rng.random(len(rows)) < s.skipped), -1, made.truth[rows])
    sample = field.subset(rows)
    columns = {SAMPLING: [RANDOM] * len(rows), DRAW_ORDER: 1 + np.arange(len(rows))}
    sample = sample.replace(labels=labels, columns={**sample.columns, **columns})
    sheets = [sample.subset(np.argsort(-labels, kind="stable"))]  # as a spreadsheet sorts them
    if s.pasted:
        sheets, field = [concatenate([*sheets, scrap])], concatenate([field, scrap])
    elif s.scrap:
        sheets.append(scrap.replace(columns={**scrap.columns, SAMPLING: [COLLECTED] * s.scrap}))
    kept, collected, known, pool = match_labels(sheets, field, CLASSES, learnt)

    ids = np.concatenate([image_ids(field)[: s.images], image_ids(scrap)])
    places = dict(zip(ids.tolist(), range(len(ids)), strict=True))
    order = [places[key] for part in (kept, collected) for key in image_ids(part).tolist()]
    probabilities = np.concatenate([made.probabilities, binned.probabilities])[order]
    return Field(CLASSES, probabilities, known, pool)


def breaks_promise(s: Situation, rule: Rule, new: Images, probabilities: torch.Tensor) -> bool:
    answers, withheld = (x.numpy() for x in rule.apply(CLASSES, probabilities, None))
    wrong = (answers != new.truth) & ~withheld
    errs = s.max_error is not None and wrong.sum() > s.max_error * (~withheld).sum()
    return errs or (s.min_recall is not None and wrong[new.truth == 1].mean() > 1 - s.min_recall)


def simulate(s: Situation, *, ignore_groups: bool = False) -> dict[str, int]:
    """Count the draws that give a rule, a rule that fails, and an interval that misses."""
    rng = np.random.default_rng(DRAWS)
    # Only the recall is at stake without a limit on the error, so defects alone are scored.
    new = make(s, NEW_IMAGES * s.group_size, s.defects if s.max_error else 1, rng)
    probabilities, accuracy = torch.from_numpy(new.probabilities), _accuracy(new)
    recalls = {} if s.min_recall is None else {"defect": s.min_recall}
    counts = {"draws": DRAWS, "rules": 0, "broken": 0, "missed": 0}
    for seed in range(DRAWS):
        field = labelled_field(s, seed)
        if ignore_groups:
            apart = replace(field.labels, groups=np.arange(len(field.labels.rows)))
            field = replace(field, labels=apart)
        low, high = _interval(field.labels, field.probabilities)
        counts["missed"] += not low <= accuracy <= high
        try:
            rule = fit_rule(field, s.max_error, recalls)
        except UserError:
            continue
        counts["rules"] += 1
        counts["broken"] += bool(breaks_promise(s, rule, new, probabilities))
    return counts


def _accuracy(made: Images) -> float:
    return float(np.mean((made.scores > 0) == made.truth))


def _interval(labels: Labels, probabilities: np.ndarray) -> tuple[float, float]:
    return labels.interval(probabilities[labels.rows].argmax(1) == labels.truth)


def main() -> None:
    logging.disable(logging.WARNING)
    results = {}
    for name, s in SITUATIONS.items():
        asked = {"max_error": s.max_error, "min_recall": s.min_recall, "labels": s.labels}
        results[name] = asked | {"scrap": s.scrap} | simulate(s)
        if s.group_size > 1:
            results[name]["groups ignored"] = simulate(s, ignore_groups=True)
        print(name, results[name], flush=True)
    write_json(RESULTS, results)


if __name__ == "__main__":
    main()
