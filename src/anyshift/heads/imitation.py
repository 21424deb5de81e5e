"""Fitting a head to another model's probabilities, and to its operating point."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyshift.heads.fitting import ridge
from anyshift.heads.head import Head
from anyshift.heads.temperature import fit_temperature

PENALTY = 0.001
SWEEPS = 10  # over the classes, since each one's threshold moves the others' counts


class Imitation(NamedTuple):
    head: Head
    held_out: Tensor  # each row's logits, from a head that had not seen the row's fold


def imitate(
    features: Tensor, targets: Tensor, weights: Tensor, folds: Tensor, judged: Tensor
) -> Imitation:
    """Fit a head to probabilities by ridge regression, and scale its scores into logits.

    Parameters
    ----------
    features
        `(rows, width)`.
    targets
        `(rows, classes)` probabilities.
    weights
        How much each row counts.
    folds
        Each row's fold, which it shares with related rows.
    judged
        Which rows set the scale. Their features must not have been trained on their targets.
    """

    def solve(rows: Tensor) -> Head:
        shares = weights[rows] / weights[rows].sum()
        mean = shares @ targets[rows]
        slopes, centre = ridge(features[rows], targets[rows] - mean, shares, PENALTY)
        return Head(slopes, mean - slopes @ centre)

    head = solve(torch.ones_like(judged))
    held_out = head(features)  # which stays if there is only one fold
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        held_out[folds == fold] = solve(folds != fold)(features[folds == fold])
    scale = 1 / fit_temperature(held_out[judged], targets[judged])
    return Imitation(head.scaled(scale), held_out * scale)


def matching_offsets(logits: Tensor, answers: Tensor) -> Tensor:
    """Return offsets to the logits with which each class is given as often as in `answers`.

    A class whose count is already right is not moved, so one that never occurs stays within reach.
    """
    count, classes = logits.shape
    offsets, wanted = logits.new_zeros(classes), answers.bincount(minlength=classes).tolist()
    for label in list(range(classes)) * SWEEPS if classes > 1 else ():
        moved = logits + offsets
        rivals = moved.index_fill(1, torch.tensor(label), -torch.inf).amax(1)
        leads = (moved[:, label] - rivals).sort(descending=True).values
        if (leads > 0).sum() != (k := wanted[label]):
            above = leads[k - 1] if k else leads[0] + 1e-3
            below = leads[k] if k < count else leads[-1] - 1e-3
            offsets[label] -= (above + below) / 2
    return offsets
