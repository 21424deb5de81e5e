"""Correcting a head so that its answers on unlabelled images have stated class shares."""

import torch
from torch import Tensor

from anyshift.heads.head import Head

SPREAD = 8.0  # of the logits while they are matched, so that nearly every answer is certain
STEPS = 500
LEAST_SHARE = 0.005  # a class that is stated at 0% gets this much, so that it stays possible


def matching_bias(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the bias with which the mean softmax of `logits` equals `shares`.

    This is Sinkhorn's iteration. The shares must be positive, and sum to 1.
    """
    bias = torch.zeros_like(logits[0])
    for _ in range(STEPS):
        bias += shares.log() - (logits + bias).log_softmax(1).logsumexp(0).log_softmax(0)
    return bias - bias.mean()


def match_shares(head: Head, features: Tensor, shares: Tensor) -> Head:
    """Return `head` with the bias at which its answers on `features` have these shares."""
    logits = head(features)
    logits = logits - logits.mean(1, keepdim=True)
    spread = float((logits - logits.mean(0)).square().mean().sqrt())
    if spread < 1e-6:
        return head
    shares = shares.clamp_min(LEAST_SHARE)
    bias = matching_bias(logits * (SPREAD / spread), shares / shares.sum())
    return Head(head.weight, head.bias + bias * (spread / SPREAD))


def share_overlap(shares: Tensor, source: Tensor) -> float:
    """Return 1 if two mixes of classes are equal, falling to 0 if `shares` has one class only."""
    common = float(torch.minimum(shares, source).sum())
    least = float(source[shares.argmax()])
    return max(0.0, (common - least) / (1 - least)) if least < 1 else 0.0
