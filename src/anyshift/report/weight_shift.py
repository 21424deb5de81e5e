"""How strongly each branch of an IAI network responds to each set of images."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyshift.data import ImageSet
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.evaluation.activations import branch_activations
from anyshift.model.model import Model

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


def measure_shift(model: Model, sets: Sequence[ImageSet], device: str) -> Shift | None:
    """Return the activations on each set, or None for a model without branches or with tiles."""
    if model.active_site.patches is not None or not isinstance(
        model.classifier, BranchedClassifier
    ):
        return None
    rows = [(images.name, branch_activations(model, images, device) or []) for images in sets]
    return Shift([(TRAINING, model.classifier.w.tolist()), *rows])
