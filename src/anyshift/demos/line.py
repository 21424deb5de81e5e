"""A rare defect on a production line: generated plates, of which one in twenty is scratched."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from anyshift.demos.digits import SIZE
from anyshift.demos.tour import LABELS, SMALL_NETWORK, label_from
from anyshift.evaluation.evaluate import evaluate
from anyshift.evaluation.metrics import ClassReport
from anyshift.field.update import update
from anyshift.training.train import train

GOOD, SCRATCHED = "good", "scratched"
# Each set's number of plates, and how many of those are scratched.
SETS = {"photos": (400, 200), "field": (300, 15), "field-test": (600, 30)}
ROUNDS = (20, 10, 10, LABELS - 40)  # `label` learns from each round's answers where to look next
LAMP = (1.0, 0.8, 0.55)  # of the line's camera, which also sees a brushed surface


class Line(NamedTuple):
    """What the demo measured. Both reports are on plates that no model has seen."""

    found: int  # the scratched plates among those that `label` chose
    before: ClassReport
    after: ClassReport


def inspect_line(folder: Path, seed: int, device: str) -> Line:
    """Train on even classes, and mend the model for a line where the defect is rare."""
    truth = _write_plates(folder, seed)
    photos, field, test = (folder / name for name in SETS)
    model = train(photos, folder / "model", settings=SMALL_NETWORK, seed=seed, device=device)
    labels = folder / "labels.csv"
    given = label_from(truth, model, field, labels, ROUNDS, seed, device)
    mended = update(model, field, labels=labels, out=folder / "updated", device=device)
    before, after = (evaluate(x, test, device=device).targets[0].by_class for x in (model, mended))
    return Line(given.count(SCRATCHED), before, after)


def _write_plates(folder: Path, seed: int) -> dict[str, str]:
    """Write the three sets. The field has no class folders, so return the labels by file name."""
    rng, truth = np.random.default_rng(seed), {}
    for part, (count, scratched) in SETS.items():
        for number, rank in enumerate(rng.permutation(count)):
            name = SCRATCHED if rank < scratched else GOOD
            path = folder / part / ("" if part == "field" else name) / f"{part}-{number:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            _plate(rng, name == SCRATCHED, on_line=part != "photos").save(path)
            truth[path.name] = name
    return truth


def _plate(rng: np.random.Generator, scratched: bool, on_line: bool) -> Image.Image:
    surface = rng.uniform(140, 190) + rng.normal(0, 6, (SIZE, SIZE))
    if on_line:
        surface += rng.normal(0, 16, (SIZE, 1))
    plate = Image.fromarray(surface.clip(0, 255).astype(np.uint8))
    if scratched:
        centre, angle = rng.uniform(8, SIZE - 8, 2), rng.uniform(0, np.pi)
        reach = rng.uniform(5, 9) * np.array([np.cos(angle), np.sin(angle)])
        ImageDraw.Draw(plate).line([*(centre - reach), *(centre + reach)], int(rng.uniform(30, 80)))
    tinted = np.asarray(plate)[..., None] * np.array(LAMP if on_line else (1, 1, 1))
    return Image.fromarray(tinted.astype(np.uint8))
