"""Fitting a model's confidence to held-out source images, and remembering those images."""

import dataclasses

import numpy as np
import torch

from anyshift.data import ImageSet
from anyshift.data.sampling import random_order, subsample
from anyshift.encoders.embed import Embedder
from anyshift.evaluation.metrics import true_labels
from anyshift.heads.temperature import fit_temperature
from anyshift.model.model import Model, with_site
from anyshift.model.rows import MOST_SOURCE_ROWS, Rows


def calibrated(model: Model, held_out: ImageSet) -> Model:
    """Return `model` with a temperature and source rows, from images that it did not train on.

    Classes are matched by name, and images of any other are left out.
    """
    if not len(held_out):
        return model
    truth, site = true_labels(held_out, model.classes), model.active_site
    known = np.flatnonzero(truth >= 0)
    rows = known[subsample(random_order(len(known), "reference"), MOST_SOURCE_ROWS)]
    images = held_out.subset(rows)
    source = Rows.of(images, Embedder(model.classifier)(images), torch.tensor(truth[rows]))
    logits = site.head(source.features)
    temperature = fit_temperature(logits, source.labels)
    site = dataclasses.replace(site, source=source, source_logits=logits, temperature=temperature)
    return with_site(model, site)
