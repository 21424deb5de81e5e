"""Every mistake of a set under its confusion, and the source's labels that may be wrong."""

from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
from torch import Tensor

from anyshift.data import concatenate
from anyshift.evaluation.metrics import true_labels
from anyshift.model.model import Model
from anyshift.model.rows import image_ids
from anyshift.model.site import SOURCE
from anyshift.report.answered import Answered
from anyshift.report.pictures import Card, card, cards
from anyshift.training.source import training_split

MOST_PICTURES = 300  # of a set's mistakes; the others are listed by their paths

Confusions = dict[tuple[str, str], list[Card]]  # by the label and the answer


class DoubtedLabels(NamedTuple):
    checked: int
    doubted: int
    confusions: Confusions  # empty if the source's images cannot be found


def by_confusion(found: Answered, rows: np.ndarray) -> Confusions:
    """Group these rows in their order, with the commonest confusion first."""
    groups: dict[tuple[str, str], list[int]] = {}
    for row in rows.tolist():
        groups.setdefault((found.label_of(row), found.classes[found.answers[row]]), []).append(row)
    groups = dict(sorted(groups.items(), key=lambda group: -len(group[1])))
    shown = cards(found, in_turns(groups.values())[:MOST_PICTURES])
    return {key: [shown.get(row) or card(found, row) for row in x] for key, x in groups.items()}


def in_turns(groups: Iterable[Sequence[int]]) -> list[int]:
    """Return the first of each group, then the second of each, and so on."""
    return [row for row in chain(*zip_longest(*groups)) if row is not None]


def doubted(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return whether each label is likely wrong, from probabilities that were held out.

    It is if another class is likelier than not, and at least as likely as it is on average for its
    own images. That limit is confident learning's (Northcutt et al., JAIR 2021).
    """
    own = probabilities.gather(1, labels[:, None])[:, 0]
    limits = own.new_ones(probabilities.shape[1])
    limits = limits.scatter_reduce(0, labels, own, "mean", include_self=False)
    confidence, answers = probabilities.max(1)
    return (answers != labels) & (confidence > 0.5) & (confidence >= limits[answers])


def doubted_labels(model: Model) -> DoubtedLabels | None:
    """Check the source's labels, if the model remembers answers of heads that had not seen them."""
    if SOURCE not in model.sites or (site := model.sites[SOURCE]).source_logits is None:
        return None
    outputs = site.without_rule().answer(None, site.source_logits)
    wrong = doubted(outputs.probabilities, site.source.labels).nonzero()[:, 0].tolist()
    if not (wrong and (split := training_split(model))):
        return DoubtedLabels(len(site.source), len(wrong), {})
    images = concatenate(split)
    # Copies of one picture may have different labels, and only the doubted one is wanted.
    keys = zip(image_ids(images).tolist(), true_labels(images, site.classes).tolist(), strict=True)
    places = {key: row for row, key in enumerate(keys)}
    remembered = {row: (int(site.source.ids[row]), int(site.source.labels[row])) for row in wrong}
    if not (rows := {row: places[key] for row, key in remembered.items() if key in places}):
        return DoubtedLabels(len(site.source), len(wrong), {})
    every = np.ones(len(rows), bool)
    shown = images.subset(list(rows.values()))
    found = Answered(shown, site.classes, outputs.rows(list(rows)), every, every)
    return DoubtedLabels(len(site.source), len(wrong), by_confusion(found, found.mistakes))
