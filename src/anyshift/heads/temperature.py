"""Fitting a head's confidence to images that it did not learn from."""

import math

import torch.nn.functional as F
from torch import Tensor

LOG_RANGE = math.log(1000)  # temperatures lie between 1/1000 and 1000
PRIOR_SPREAD = 2.0  # of the temperature's logarithm; it only tells on a handful of images


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit a temperature (Guo et al., ICML 2017), on targets smoothed as Platt (1999) does.

    The true class of each of n images gets (n + 1) / (n + 2), so a perfect score on few images
    does not buy certainty. `labels` are classes, or else a row of probabilities for each image.
    """
    from scipy.optimize import minimize_scalar  # here, since it is slow to import

    count, classes = logits.shape
    if not count or classes < 2 or not logits.isfinite().all():
        return 1.0
    logits, doubt = logits.double(), 1 / (count + 2)
    known = (labels if labels.ndim == 2 else F.one_hot(labels, classes)).double()
    targets = known * (1 - doubt) + (1 - known) * (doubt / (classes - 1))

    def cost(log_t: float) -> float:
        misfit = F.cross_entropy(logits / math.exp(log_t), targets, reduction="sum").item()
        return misfit + (log_t / PRIOR_SPREAD) ** 2 / 2

    best = minimize_scalar(cost, bounds=(-LOG_RANGE, LOG_RANGE), method="bounded")
    return float(f"{math.exp(best.x):.4g}")
