"""Accuracy, overall and broken down, and how well confidence matches it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import betaincinv
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, match_classes
from anyshift.data.class_map import MAP_ADVICE
from anyshift.data.names import format_list

LEVEL = 0.9  # of every interval and guarantee
BINS = 10  # of confidence
BLANK = -2  # in place of a class, for an image that the labeller passed over
UNEVEN = 3  # classes are uneven if the commonest has this many times the images of the rarest
_NO_BREAKDOWN = ("split", "draw_order", "skipped")


@dataclass(frozen=True)
class Recall:
    """How many images of one class got that answer. Without any, the recall is unmeasured."""

    images: int
    found: int
    recall: float | None
    low: float  # of the exact interval
    high: float


@dataclass(frozen=True)
class ClassReport:
    """Each class's recall, beside the accuracy of a constant answer."""

    recall: dict[str, Recall]  # for every class of the model
    commonest: str
    constant_accuracy: float  # of always answering `commonest`
    uneven: bool  # if so, an accuracy hides the rare classes, and the recalls should come first

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class TargetScore:
    """How a model did on one target. Accuracies are fractions."""

    name: str
    images: int  # those scored
    accuracy: float  # an image of a class that the model lacks is an error
    known_class_accuracy: float  # on the images whose class the model has
    balanced_accuracy: float  # the mean of `recall`
    recall: dict[str, float]  # for each of the model's classes that the target has
    by_class: ClassReport  # the same recalls with their intervals, and a constant answer's score
    by: dict[str, dict[str, float]]  # column, such as `domain`, to value to accuracy
    worst_group_accuracy: float | None
    unknown_classes: dict[str, int]  # the images of each class that the model lacks
    skipped: list[dict[str, str]]  # unreadable files
    decision: str = ""  # the adapter's, at the end of the stream
    abstained: int = 0  # images that the rule leaves to a person; `accuracy` scores their guess
    answered_accuracy: float | None = None  # on the other images, if there are both kinds
    # Images that the model learnt from, or that share a group with one, are not scored.
    left_out: int = 0
    learnt: int = 0  # such images that are scored, since the target is the model's training data

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def true_labels(images: ImageSet, classes: Sequence[str]) -> np.ndarray:
    """Return each image's label as an index into a model's `classes`, or −1 if it is not one."""
    labels = np.append(match_classes(images.classes, classes), -1)[images.labels]
    if not (labels >= 0).any():
        raise UserError(
            f"{images.name}: none of its classes ({format_list(images.classes, 8)}) "
            f"is one of the model's ({format_list(classes, 8)}). {MAP_ADVICE}"
        )
    return labels


def balanced_accuracy(predicted: Any, labels: Any) -> float:
    """Return the mean recall over the classes that occur in `labels`."""
    predicted, labels = np.asarray(predicted), np.asarray(labels)
    return float(np.mean(list(_means(predicted == labels, labels).values())))


def exact_interval(right: float, wrong: float) -> tuple[float, float]:
    """Return Clopper and Pearson's interval for the share that is right."""
    tail = (1 - LEVEL) / 2
    low = betaincinv(right, wrong + 1, tail) if right else 0.0
    high = betaincinv(right + 1, wrong, 1 - tail) if wrong else 1.0
    return float(low), float(high)


def label_weight(counted: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return what each `counted` label is worth, if a group's images may all be right or all wrong.

    `counted` marks labels along its last axis. The weight is 1 for unrelated images, and 1/k for
    groups of k. It turns their number into Kish's effective sample size, with which a binomial
    interval allows for groups (Korn and Graubard, 1998). Every image keeps an equal say in the
    share itself, so a long clip counts for as much there as it does in the field.
    """
    order = groups.argsort()
    starts = np.unique(groups[order], return_index=True)[1]
    sizes = np.add.reduceat(counted[..., order].astype(np.int64), starts, axis=-1)
    return sizes.sum(-1) / np.maximum((sizes**2).sum(-1), 1)


def share_interval(
    hits: np.ndarray, counted: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    """Return the interval for the share of `hits` among the `counted` images."""
    hits = hits[counted]
    weight = float(label_weight(np.ones_like(hits), groups[counted]))
    return exact_interval(weight * hits.sum(), weight * (~hits).sum())


def class_report(
    classes: Sequence[str],
    truth: np.ndarray,
    answers: np.ndarray,
    field: np.ndarray | None = None,
    *,
    groups: np.ndarray | None = None,
    withheld: np.ndarray | None = None,
) -> ClassReport:
    """Compare `answers` with `truth`. Both index `classes`, with −1 for any other class.

    `field` has the classes of a random sample, or the model's answers for the whole field. It says
    how common each class is, where the images in `truth` were not drawn at random. Related images
    share a number in `groups`. A `withheld` image goes to a person, and so is not missed. The
    intervals hold whichever classes the `BLANK` images have.
    """
    groups = np.arange(len(truth)) if groups is None else groups
    recall, blank = {}, truth == BLANK
    for label, name in enumerate(classes):
        members = truth == label
        found = answers == label if withheld is None else (answers == label) | withheld
        count, hits = int(members.sum()), int((members & found).sum())
        low = share_interval(found, members | (blank & ~found), groups)[0] if count else 0.0
        high = share_interval(found, members | (blank & found), groups)[1] if count else 1.0
        recall[name] = Recall(count, hits, hits / count if count else None, low, high)
    field = truth if field is None else field
    counts = np.bincount(field[field >= 0], minlength=len(classes))
    most, labelled = int(counts.max()), int((field != BLANK).sum())
    uneven = most >= UNEVEN * max(int(counts.min()), 1)
    return ClassReport(recall, classes[int(counts.argmax())], most / labelled, uneven)


def summarise(logits: Tensor, labels: Any) -> dict[str, float]:
    """Return the cross-entropy, accuracy and balanced accuracy that a run records."""
    predicted = logits.argmax(1).numpy()
    return {
        "loss": F.cross_entropy(logits, torch.tensor(labels)).item(),
        "accuracy": float(np.mean(predicted == labels)),
        "balanced_accuracy": balanced_accuracy(predicted, labels),
    }


def score(
    images: ImageSet,
    classes: Sequence[str],
    predicted: np.ndarray,
    withheld: np.ndarray | None = None,
    related: np.ndarray | None = None,
) -> TargetScore:
    """Score `predicted`, which indexes the model's `classes`. `related` numbers the groups."""
    labels = true_labels(images, classes)
    known, right = labels >= 0, predicted == labels
    answered = right if withheld is None else right[~withheld]
    recall = {classes[int(label)]: v for label, v in _means(right[known], labels[known]).items()}
    by = {
        column: _means(right, x)
        for column, x in images.columns.items()
        if column not in _NO_BREAKDOWN
    }
    by = {column: means for column, means in by.items() if len(means) > 1}
    groups = next((by[column] for column in ("subgroup", "group", "domain") if column in by), None)
    unknown = Counter(images.classes[i] if i >= 0 else "" for i in images.labels[~known])
    return TargetScore(
        name=images.name,
        images=len(right),
        accuracy=float(right.mean()),
        known_class_accuracy=float(right[known].mean()),
        balanced_accuracy=balanced_accuracy(predicted[known], labels[known]),
        recall=recall,
        by_class=class_report(classes, labels, predicted, groups=related),
        by=by,
        worst_group_accuracy=min(groups.values()) if groups else None,
        unknown_classes=dict(unknown),
        skipped=[{"path": entry.path, "cause": entry.cause} for entry in images.skipped],
        abstained=len(right) - len(answered),
        answered_accuracy=float(answered.mean()) if 0 < len(answered) < len(right) else None,
    )


def _means(right: np.ndarray, keys: np.ndarray) -> dict[Any, float]:
    values, index = np.unique(keys, return_inverse=True)
    means = np.bincount(index, right) / np.bincount(index)
    # An empty cell of a manifest is no group.
    return {k: v for k, v in zip(values.tolist(), means.tolist(), strict=True) if k != ""}


@dataclass(frozen=True)
class Calibration:
    """One entry for each bin of confidence that holds any image."""

    confidence: np.ndarray
    accuracy: np.ndarray
    share: np.ndarray  # of all images

    @property
    def error(self) -> float:
        """The expected calibration error (Guo et al., ICML 2017)."""
        return float(self.share @ np.abs(self.accuracy - self.confidence))


def calibration(confidence: np.ndarray, right: np.ndarray, bins: int = BINS) -> Calibration:
    """Group answers into `bins` equal intervals of confidence, each closed at the top."""
    index = np.searchsorted(np.arange(1, bins) / bins, confidence)
    counts = np.bincount(index)
    used = counts > 0
    return Calibration(
        confidence=np.bincount(index, confidence)[used] / counts[used],
        accuracy=np.bincount(index, right)[used] / counts[used],
        share=counts[used] / len(index),
    )
