"""How strongly each branch of an IAI network responds to each set of images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from anyshift.data import ImageSet
from anyshift.models.backbone import evaluating
from anyshift.models.branched import BranchedClassifier
from anyshift.models.devices import pick_device, place
from anyshift.report.scoring import Scoring

TRAINING, HELD_OUT = "training images", "source validation"


@dataclass(frozen=True)
class Shift:
    rows: list[tuple[str, list[float]]]  # the training images first; a value for each branch

    @property
    def source(self) -> list[float]:
        return self.rows[0][1]

    @property
    def peak(self) -> float:
        return max(max(weights) for _, weights in self.rows) or 1.0


def measure_shift(
    classifier: BranchedClassifier, sets: Sequence[ImageSet], scoring: Scoring
) -> Shift:
    network = place(copy.deepcopy(classifier), pick_device(scoring.device))

    def activations(images: ImageSet) -> list[float]:
        starts = np.arange(0, len(images), scoring.batch_size)
        batches = (images.pixels(slice(start, start + scoring.batch_size)) for start in starts)
        with evaluating(network):
            means = [network.branch_features(network.prepare(x)).abs().mean(2) for x in batches]
        return torch.cat(means).mean(0).tolist()

    return Shift([(TRAINING, network.w.tolist()), *((s.name, activations(s)) for s in sets)])
