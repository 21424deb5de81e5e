"""Heat maps of the evidence for an answer, by occlusion (Zeiler and Fergus, ECCV 2014).

Occlusion needs only outputs, so it serves every architecture and every adapter alike. Grad-CAM
needs a last feature map, which a ViT lacks and which is 2×2 for a ResNet at 64 px.
"""

from collections.abc import Mapping
from itertools import takewhile

import numpy as np
import torch

from anyshift.core.progress import progress
from anyshift.data import ImageSet
from anyshift.model.predictor import Predictor, split_stream

CELLS, WINDOW = 8, 2  # a map has CELLS² values; each patch covers WINDOW² of them
PLACES = CELLS - WINDOW + 1  # of the patch, along each side


def occlusion_map(predictor: Predictor, batch: np.ndarray, position: int, label: int) -> np.ndarray:
    """Return the fall in `label`'s log-odds when each cell of `batch[position]` is covered.

    The covered copies join the real batch a few at a time, so that an adapter that takes statistics
    from the batch still finds much the same ones. The adapter's state is left as it was.
    """
    state = predictor.learnt()
    total, count = np.zeros((2, CELLS, CELLS))
    for row in range(PLACES):
        pixels = np.concatenate([batch, _covered(batch[position], row)])
        logits = predictor.step(pixels).logits
        predictor.resume(state)
        # Log-odds, because a confident answer's probability hardly moves.
        others = logits[:, torch.arange(logits.shape[1]) != label]
        odds = (logits[:, label] - others.logsumexp(1)).numpy()
        for column, fall in enumerate(odds[position] - odds[len(batch) :]):
            total[row : row + WINDOW, column : column + WINDOW] += fall
            count[row : row + WINDOW, column : column + WINDOW] += 1
    return total / count


def explain_answers(
    predictor: Predictor,
    images: ImageSet,
    order: np.ndarray,
    batch_size: int,
    answers: Mapping[int, int],
) -> dict[int, np.ndarray]:
    """Return a map for each image in `answers`, as of that image's moment in the stream `order`."""
    batches = split_stream(order, batch_size)
    predictor.start(images, batches)
    # `auto` stands still after its survey, so under it too no other image bears on an answer.
    if predictor.adapter.name in ("none", "auto"):
        batches = [np.array([index]) for index in answers]
    maps: dict[int, np.ndarray] = {}
    with progress(f"{images.name}, heat maps", len(answers)) as advance:
        for rows in takewhile(lambda _: len(maps) < len(answers), batches):
            batch = images.pixels(rows)
            for position, index in enumerate(rows.tolist()):
                if index in answers:
                    maps[index] = occlusion_map(predictor, batch, position, answers[index])
                    advance(1)
            predictor.step(batch)
    return maps


def _covered(image: np.ndarray, row: int) -> np.ndarray:
    """Return copies of `image` with a patch of its mean colour at each place along one row."""
    edges = np.linspace(0, len(image), CELLS + 1).round().astype(int)
    copies, colour = np.repeat(image[None], PLACES, axis=0), image.mean((0, 1)).round()
    for column, covered in enumerate(copies):
        covered[edges[row] : edges[row + WINDOW], edges[column] : edges[column + WINDOW]] = colour
    return copies
