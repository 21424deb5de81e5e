"""Fitting a linear head on fixed features, pulled towards the class names where they hold."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.heads.head import Head

PENALTIES = (0.1, 0.01, 0.001, 0.0001)  # strongest first
ANCHORED_PENALTIES = (1.0, 0.1, 0.01, 0.003)
ANCHOR_MARGIN = 0.02  # of source accuracy, given up to stay nearer to the names
RIDGE_PENALTY = 0.005
FOLDS = 5
MOST_TUNING_IMAGES = 4000
# Of the way from chance to perfect: for names to count, and for names that are mostly misplaced.
GOOD_RECALL = (0.4, 0.8)


def balanced_weights(labels: Tensor) -> Tensor:
    """Return weights for the images that sum to 1, with an equal share for each class."""
    weights = 1 / labels.bincount()[labels]
    return weights / weights.sum()


def fit_head(
    features: Tensor, labels: Tensor, classes: int, penalty: float, anchors: Tensor | None = None
) -> Head:
    """Minimise the class-balanced cross-entropy + penalty/2 · ‖departure from `anchors`‖².

    The departure acts on centred features of unit spread, so one penalty suits every encoder.
    """
    weights = balanced_weights(labels)
    centre = weights @ features
    spread = (weights @ (features - centre).square().sum(1)).sqrt().clamp_min(1e-8)
    z = F.pad((features - centre) / spread, (0, 1), value=1.0)  # the last column is the bias's
    start = features.new_zeros(classes, features.shape[1]) if anchors is None else anchors
    fixed = features @ start.T
    with torch.inference_mode(False), torch.enable_grad():
        change = z.new_zeros(classes, z.shape[1], requires_grad=True)
        solver = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            solver.zero_grad()
            misfit = weights @ F.cross_entropy(fixed + z @ change.T, labels, reduction="none")
            total = misfit + penalty / 2 * change.square().sum()
            total.backward()
            return total

        solver.step(loss)
    step = change.detach()[:, :-1] / spread
    return Head(start + step, change.detach()[:, -1] - step @ centre)


def ridge(
    features: Tensor, targets: Tensor, weights: Tensor, penalty: float = RIDGE_PENALTY
) -> tuple[Tensor, Tensor]:
    """Regress centred `targets` on features, and return the slopes and the features' centre.

    The `weights` sum to 1. The penalty is relative to the features' spread.
    """
    centre, root = weights @ features, weights.sqrt()[:, None]
    x, y = root * (features - centre), root * targets
    dual = len(x) < x.shape[1]  # the smaller of two equivalent systems is solved
    gram = x @ x.T if dual else x.T @ x
    gram.diagonal().add_(penalty * gram.trace() + 1e-12)
    slopes = x.T @ torch.linalg.solve(gram, y) if dual else torch.linalg.solve(gram, x.T @ y)
    return slopes.T, centre


def ridge_head(features: Tensor, labels: Tensor, classes: int) -> Head:
    """Fit one-hot labels by class-balanced ridge regression."""
    weights, targets = balanced_weights(labels), F.one_hot(labels, classes).float()
    shares = weights @ targets
    slopes, centre = ridge(features, targets - shares, weights)
    return Head(slopes, shares - slopes @ centre)


def trusted_anchors(
    features: Tensor, labels: Tensor, texts: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Return rows to anchor a head to and, for each class, the name that describes it; or None.

    Names are matched to classes by what they predict on the labelled images, so swapped names are
    put right. They count only if they then classify those images well.
    """
    from scipy.optimize import linear_sum_assignment  # here, since it is slow to import

    classes, present = len(texts), labels.unique()
    votes = F.one_hot((features @ texts.T).argmax(1), classes).float()
    shares = F.normalize(F.one_hot(labels, classes).float().T @ votes, p=1, dim=1)
    own = 1e-3 * torch.eye(classes)  # in a tie, a class keeps its own name
    match = torch.from_numpy(linear_sum_assignment((shares + own).numpy(), maximize=True)[1])
    recall = shares[present, match[present]].mean().item()
    chance = 1 / len(present)
    # The best of many matchings looks good by luck on few images.
    noise = 2 * math.sqrt(chance * (1 - chance) / len(labels))
    straight = (match == torch.arange(classes)).float().mean() > 0.5
    needed = chance + GOOD_RECALL[0 if straight else 1] * (1 - chance)
    return (texts[match], match) if recall >= max(needed, min(chance + noise, 1)) else None


def out_of_fold(
    features: Tensor,
    labels: Tensor,
    classes: int,
    solve: Callable[[Tensor, Tensor], Head],
    folds: Tensor,
) -> Tensor:
    """Return logits for each image from a head that `solve` fitted without the image's fold."""
    logits = features.new_zeros(len(labels), classes)
    for fold in folds.unique():
        out = folds == fold
        if not out.all():
            logits[out] = solve(features[~out], labels[~out])(features[out])
    return logits


def choose_penalty(
    features: Tensor, labels: Tensor, classes: int, anchors: Tensor | None, folds: Tensor
) -> float:
    """Return the strongest penalty that cross-validation cannot tell from the best one.

    Strong regularisation is preferred, because it transfers better.
    """
    keep = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    features, labels, folds = (x[keep[:MOST_TUNING_IMAGES]] for x in (features, labels, folds))
    penalties, right = PENALTIES if anchors is None else ANCHORED_PENALTIES, []
    for penalty in penalties:
        solve = partial(fit_head, classes=classes, penalty=penalty, anchors=anchors)
        logits = out_of_fold(features, labels, classes, solve, folds)
        right.append((logits.argmax(1) == labels).float())
    weights = balanced_weights(labels)
    best = max(right, key=lambda row: float(weights @ row))
    margin = 0 if anchors is None else ANCHOR_MARGIN
    return next(
        p for p, row in zip(penalties, right, strict=True) if _ties(row, best, weights, margin)
    )


def _ties(ours: Tensor, best: Tensor, weights: Tensor, margin: float) -> bool:
    """Return whether `ours` is within `margin` and one standard error of `best`."""
    gaps = weights * (best - ours)
    return bool(gaps.sum() <= margin + gaps.norm() + 1e-6)
