"""Fitting a model's confidence to held-out source images, and remembering those images."""

import copy
import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from anyshift.data import ImageSet
from anyshift.data.sampling import random_order, subsample
from anyshift.encoders.embed import embed, head_logits
from anyshift.evaluation.metrics import true_labels
from anyshift.model.model import Model
from anyshift.model.reference import MAX_IMAGES, Reference

LOG_RANGE = math.log(1000)  # temperatures lie between 1/1000 and 1000
PRIOR_SPREAD = 2.0  # of the temperature's logarithm; it only tells on a handful of images


def calibrated(model: Model, held_out: ImageSet) -> Model:
    """Return `model` with a temperature and a reference, from images that it did not train on.

    Classes are matched by name, and images of any other are left out. The weights are shared.
    """
    classifier, temperature = copy.copy(model.classifier), 1.0
    classifier.reference = None
    if len(held_out):
        truth = true_labels(held_out, model.classes)
        known = np.flatnonzero(truth >= 0)
        rows = known[subsample(random_order(len(known), "reference"), MAX_IMAGES)]
        features, labels = embed(classifier, held_out.subset(rows)), torch.tensor(truth[rows])
        classifier.reference = Reference(features, labels)
        temperature = fit_temperature(head_logits(classifier, features), labels)
    return dataclasses.replace(model, classifier=classifier, temperature=temperature)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit a temperature (Guo et al., ICML 2017), on targets smoothed as Platt (1999) does.

    The true class of each of n images gets (n + 1) / (n + 2), so a perfect score on few images
    does not buy certainty.
    """
    count, classes = logits.shape
    if not count or classes < 2 or not logits.isfinite().all():
        return 1.0
    logits, doubt = logits.double(), 1 / (count + 2)
    targets = torch.full_like(logits, doubt / (classes - 1)).scatter_(1, labels[:, None], 1 - doubt)

    def cost(log_t: float) -> float:
        misfit = F.cross_entropy(logits / math.exp(log_t), targets, reduction="sum").item()
        return misfit + (log_t / PRIOR_SPREAD) ** 2 / 2

    best = minimize_scalar(cost, bounds=(-LOG_RANGE, LOG_RANGE), method="bounded")
    return float(f"{math.exp(best.x):.4g}")
