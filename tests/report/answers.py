"""Answers that are made up, so that a test decides how good the model is."""

import numpy as np
import torch

from anyshift.data import ImageSet
from anyshift.heads.head import Head
from anyshift.model.rows import Rows
from anyshift.model.site import Site
from anyshift.report.answered import Answered


def answered(classes, labels, logits, learnt=False, drawn=True):
    """`logits` may also be the answers themselves."""
    count, logits = len(labels), torch.tensor(np.array(logits))
    logits = logits.float() if logits.ndim == 2 else 3 * torch.eye(len(classes))[logits]
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    images = ImageSet.from_arrays(pixels, labels, classes, name="field")
    head = Head(torch.eye(len(classes)), torch.zeros(len(classes)))
    site = Site(tuple(classes), head, *[Rows.empty(len(classes))] * 2)
    marks = (np.broadcast_to(mark, count) for mark in (learnt, drawn))
    return Answered(images, classes, site.answer(logits), *marks)
