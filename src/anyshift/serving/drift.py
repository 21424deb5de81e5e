"""How far a stream's recent images lie from the source, in the unadapted model's features."""

import numpy as np

from anyshift.heads.neighbours import SourceNeighbours, unit
from anyshift.model.model import Model
from anyshift.model.predictor import Outputs
from anyshift.serving.schema import Drift

FEWEST_IMAGES = 10  # in the reference and in the stream; fewer measure mostly chance


class DriftMonitor:
    def __init__(self, model: Model) -> None:
        self._neighbours = None
        if (reference := model.classifier.reference) is not None:
            source = np.unique(unit(reference.features.numpy()), axis=0)  # twins have no distance
            if len(source) >= FEWEST_IMAGES:
                self._neighbours = SourceNeighbours(source)

    def read(self, unadapted: Outputs) -> np.ndarray:
        """Return a row for each image: its confidence, and its distance from the source."""
        distances = np.zeros(len(unadapted.logits))
        if self._neighbours and unadapted.features is not None:
            distances = self._neighbours.distances(unadapted.features.numpy())
        return np.stack([unadapted.probabilities.max(1), distances], axis=1)

    def drift(self, readings: np.ndarray) -> Drift:
        confidences, distances = readings.T
        drift = Drift(window=len(readings), confidence=confidences.mean())
        if self._neighbours is None:
            drift.note = (
                "This model keeps too few source images to measure from. Watch the confidence."
            )
        elif len(readings) < FEWEST_IMAGES:
            drift.note = f"Drift needs {FEWEST_IMAGES} images."
        else:
            drift.score = self._neighbours.shift(distances)
            drift.distance = self._neighbours.mean_chord_ratio(distances)
        return drift
