"""Heat maps of the evidence for an answer, by occlusion (Zeiler and Fergus, ECCV 2014).

Occlusion needs only the network's outputs, so it serves every architecture alike. Grad-CAM needs a
last feature map, which a ViT lacks and which is 2×2 for a ResNet at 64 px.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from anyshift.adapters import Adapter
from anyshift.data import ImageSet
from anyshift.models.backbone import evaluating
from anyshift.models.classifier import Classifier
from anyshift.models.devices import place

CELLS, WINDOW = 8, 2  # a map has CELLS² values; each patch covers WINDOW² of them


def occlusion_map(
    classifier: Classifier, pixels: np.ndarray, label: int, batch_size: int = 32
) -> np.ndarray:
    """For each cell of one image, the mean fall in the log-odds of `label` when it is covered."""
    edges = np.linspace(0, len(pixels), CELLS + 1).round().astype(int)
    corners = list(product(range(CELLS - WINDOW + 1), repeat=2))
    copies = np.repeat(pixels[None], len(corners) + 1, axis=0)  # the last stays whole
    colour = pixels.mean((0, 1)).round()
    for covered, (row, column) in zip(copies, corners, strict=False):
        covered[edges[row] : edges[row + WINDOW], edges[column] : edges[column + WINDOW]] = colour

    logits = _logits(classifier, copies, batch_size)
    # Log-odds, because a confident answer's probability hardly moves.
    others = logits[:, torch.arange(logits.shape[1]) != label]
    odds = (logits[:, label] - others.logsumexp(1)).numpy()
    total, count = np.zeros((2, CELLS, CELLS))
    for fall, (row, column) in zip(odds[-1] - odds[:-1], corners, strict=True):
        total[row : row + WINDOW, column : column + WINDOW] += fall
        count[row : row + WINDOW, column : column + WINDOW] += 1
    return total / count


def explain_answers(
    classifier: Classifier,
    adapter: Adapter,
    images: ImageSet,
    order: np.ndarray,
    batch_size: int,
    answers: dict[int, int],
) -> dict[int, np.ndarray]:
    """A map for each image index in `answers`, which `adapter` gave in the stream `order`.

    `classifier` is the one that the adapter was made from. Each map uses the weights and statistics
    that the adapter held just after that image's batch. An answer that those alone do not repeat
    gets no map.
    """
    # Without the adapter's hooks, so that the covered copies are not adapted to.
    still = place(copy.deepcopy(classifier), adapter.classifier.head.weight.device)
    maps = {}
    for index in _replay(adapter, images, order, batch_size, list(answers)):
        still.load_state_dict(adapter.classifier.state_dict())
        pixels = images.pixels([index])
        if _logits(still, pixels, 1).argmax() == answers[index]:
            maps[index] = occlusion_map(still, pixels[0], answers[index], batch_size)
    return maps


def _replay(
    adapter: Adapter, images: ImageSet, order: np.ndarray, batch_size: int, wanted: Sequence[int]
) -> Iterator[int]:
    """Feed the stream again, and pause at each wanted image."""
    adapter.reset()
    if adapter.name == "none":
        yield from wanted
        return
    end = np.flatnonzero(np.isin(order, wanted)).max(initial=-1) + 1
    for start in range(0, end, batch_size):
        indices = order[start : start + batch_size]
        adapter.predict(adapter.classifier.prepare(images.pixels(indices)))
        yield from indices[np.isin(indices, wanted)].tolist()


def _logits(classifier: Classifier, pixels: np.ndarray, batch_size: int) -> Tensor:
    with evaluating(classifier):
        batches = (pixels[i : i + batch_size] for i in range(0, len(pixels), batch_size))
        return torch.cat([classifier(classifier.prepare(batch)).cpu() for batch in batches])
