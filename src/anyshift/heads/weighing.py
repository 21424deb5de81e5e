"""One linear head from two: that on the whole image, and the evidence of its patches."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from anyshift.heads.fitting import fit_head, out_of_fold, ridge_head
from anyshift.heads.head import Head

PENALTY = 0.001  # of the logistic regression that weighs them


def weighed_heads(
    features: Tensor, labels: Tensor, classes: int, folds: Tensor, scores: int
) -> tuple[Callable[[Tensor, Tensor], Head], Tensor]:
    """Weigh a ridge head on the whole image against the patches' evidence, both out of fold.

    The evidence is the last `scores` columns. Return what fits the joint head, and held-out logits.
    """
    ridge = partial(ridge_head, classes=classes)
    whole = out_of_fold(features[:, :-scores], labels, classes, ridge, folds)
    # Each class's lead is counted twice among the logits, and once in the evidence.
    inputs = torch.cat([whole, features[:, -scores:]], 1)
    gains = 1 / inputs.std(0).nan_to_num().clamp_min(1e-6) * (inputs != inputs[0]).any(0)
    gains[:classes] /= math.sqrt(2)
    weigh = partial(fit_head, classes=classes, penalty=PENALTY)
    top = weigh(inputs * gains, labels)
    on_whole, on_evidence = (top.weight * gains).split([classes, scores], 1)

    def solve(features: Tensor, labels: Tensor) -> Head:
        below = ridge(features[:, :-scores], labels)
        weight = torch.cat([on_whole @ below.weight, on_evidence], 1)
        return Head(weight, top.bias + on_whole @ below.bias)

    return solve, out_of_fold(inputs * gains, labels, classes, weigh, folds)
