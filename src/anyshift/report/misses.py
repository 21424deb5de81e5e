"""The misses of a class against its false alarms, as the threshold on its probability moves."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import auc, roc_curve

from anyshift.report.answered import Answered

FALSE_ALARMS = (0.01, 0.05, 0.1)  # at which the misses are read off
ORDINARY = 2 / 3  # a class with this share of the images is the one that raises no alarm
MOST_CURVES = 6


class MissCurve(NamedTuple):
    name: str  # of what is looked for
    false_alarms: np.ndarray  # rising, as shares of the other images
    misses: np.ndarray  # falling
    now: tuple[float, float]  # the false alarms and the misses of the model's own answers

    @property
    def auroc(self) -> float:
        return float(auc(self.false_alarms, 1 - self.misses))

    def misses_at(self, false_alarms: float) -> float:
        """Return the fewest misses of any threshold that raises no more false alarms than these."""
        return float(self.misses[self.false_alarms <= false_alarms].min())


def miss_curves(found: Answered) -> list[MissCurve]:
    """Return a curve for the classes that are missed most, but none for an ordinary class."""
    truth, answers = found.truth, found.answers
    classes, counts = np.unique(truth[truth >= 0], return_counts=True)
    if counts.max() == len(truth):
        return []

    def curve(name: str, label: int, sign: int) -> MissCurve:
        # Log-odds, because probabilities round to 1 and would tie.
        logs = found.outputs.probabilities.double().clamp_min(1e-300).log().numpy()
        odds = logs[:, label] - np.logaddexp.reduce(np.delete(logs, label, 1), 1)
        members, flagged = ((x == label) == (sign > 0) for x in (truth, answers))
        false_alarms, hits, _ = roc_curve(members, sign * odds)
        now = float(flagged[~members].mean()), float((~flagged[members]).mean())
        return MissCurve(name, false_alarms, 1 - hits, now)

    curves = []
    if counts.max() >= ORDINARY * len(truth):
        ordinary = classes[counts.argmax()]
        classes = classes[classes != ordinary]
        if len(classes) != 1 or (truth < 0).any():
            curves.append(curve(f"anything but {found.classes[ordinary]}", ordinary, -1))
    worst = sorted(classes, key=lambda label: (answers[truth == label] == label).mean())
    return curves + [curve(found.classes[x], x, 1) for x in worst[: MOST_CURVES - len(curves)]]
