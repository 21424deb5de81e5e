"""How far a stream's recent images lie from the source, in the unadapted model's features."""

import numpy as np

from anyshift.heads.neighbours import SourceNeighbours, shift_level, unit
from anyshift.model.site import Answers, Site
from anyshift.serving.schema import Drift

FEWEST_IMAGES = 10  # at the source and in the stream; fewer measure mostly chance


class DriftMonitor:
    def __init__(self, site: Site) -> None:
        self._site, self._neighbours = site, None
        source = np.unique(unit(site.source.features.numpy()), axis=0)  # copies have no distance
        if len(source) >= FEWEST_IMAGES:
            self._neighbours = SourceNeighbours(source)

    def read(self, answers: Answers) -> np.ndarray:
        """Return each image's unadapted confidence and its distance from the source, as a row."""
        assert answers.features is not None, "a stream asks for them"
        unadapted = self._site.answer(None, self._site.head(answers.features))
        distances = np.zeros(len(answers.features))
        if self._neighbours:
            distances = self._neighbours.distances(answers.features.numpy())
        return np.stack([unadapted.probabilities.amax(1).numpy(), distances], axis=1)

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
            drift.level = shift_level(drift.score, len(readings))
            drift.distance = float(np.median(self._neighbours.relative_to_median(distances)))
        return drift
