"""The bias with which a head's answers on unlabelled images have stated class shares."""

import torch
from torch import Tensor

# `experiments/adapting.py` compares other values of these three, on a grid.
SPREAD = 8.0  # the logits' standard deviation while they are matched
TOLERANCE = 0.025  # by which a stated share may be off, since people round to about 5%
POWER = 2.0  # the answers' shares may be as uneven as the stated ones raised to this power

MOST_STEPS = 500


def share_bias(
    logits: Tensor,
    shares: Tensor,
    spread: float = SPREAD,
    tolerance: float = TOLERANCE,
    power: float = POWER,
) -> Tensor:
    """Return what to add to `(image, class)` logits so that their answers fit the stated shares.

    The bias is on the logits' own scale. It is zero if the answers fit already, or if all images
    have the same logits.
    """
    deviation = _deviation(logits)
    if deviation <= 1e-4 * float(logits.abs().max()):
        return torch.zeros_like(logits[0])
    scale, bounds = spread / deviation, share_bounds(shares, len(logits), tolerance, power)
    return (bounded_bias(logits.double() * scale, *bounds) / scale).to(logits)


def share_bounds(
    shares: Tensor, images: int, tolerance: float = TOLERANCE, power: float = POWER
) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest share of the answers that each class may get.

    The range allows for rounding, or for one standard error of chance if that is more. It also
    lets the answers lean towards common classes, as those of the most accurate classifier do
    wherever classes overlap. A rare class still keeps half of its stated share, unless chance
    could leave it less.
    """
    shares = shares.double()
    chance = (shares * (1 - shares) / images).sqrt()
    margin, leaning = chance.clamp_min(tolerance), shares**power / (shares**power).sum()
    floor = torch.minimum(shares / 2, shares - chance).clamp_min(0)
    least = torch.maximum(torch.minimum(shares, leaning) - margin, floor)
    return least, (torch.maximum(shares, leaning) + margin).clamp_max(1)


def bounded_bias(logits: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """Return the bias that brings the mean softmax within bounds with the least KL divergence.

    This is Sinkhorn's iteration with a range for each class. A class is raised only as far as its
    lower bound, lowered only as far as its upper bound, and otherwise gets no bias.
    """
    bounds = torch.stack([least, most]).logit()
    bias = zero = torch.zeros_like(logits[0])
    for _ in range(MOST_STEPS):
        present = (logits + bias).softmax(1).mean(0).logit(eps=1e-12)
        # Half steps, because all classes move at once.
        bias, previous = zero.clamp(*(bias + (bounds - present) / 2)), bias
        if (bias - previous).abs().max() < 1e-4:
            break
    return bias


def separation(logits: Tensor, answers: Tensor) -> float:
    """Return how far the logits of these answers stand out, in standard deviations of all."""
    chosen = _centred(logits).gather(1, answers[:, None])
    return float(chosen.mean()) / max(_deviation(logits), 1e-12)


def share_overlap(shares: Tensor, source: Tensor) -> float:
    """Return 1 if two mixes of classes are equal, falling to 0 if `shares` has one class only."""
    if shares.max() >= 1:
        return 0.0
    alone = float(source[shares.argmax()])  # the overlap if the commonest class filled the field
    return max(0.0, float(torch.minimum(shares, source).sum()) - alone) / max(1 - alone, 1e-12)


def _centred(logits: Tensor) -> Tensor:
    """Remove each image's mean and each class's mean."""
    logits = logits - logits.mean(1, keepdim=True)
    return logits - logits.mean(0)


def _deviation(logits: Tensor) -> float:
    return float(_centred(logits).square().mean().sqrt())
