"""The path from a folder to a mended model, on digits that a second camera sees at an angle."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from anyshift.core.errors import UserError
from anyshift.data import write_csv
from anyshift.demos.digits import SIZE, digits
from anyshift.evaluation.evaluate import evaluate
from anyshift.field.estimate import Estimate, estimate
from anyshift.field.update import update
from anyshift.labelling.label import label
from anyshift.model.model import Model
from anyshift.report import write_report
from anyshift.training.train import train

COUNTS = {"photos": 600, "field": 300, "field-test": 200}
LABELS = 50
ANGLE, LAMP = 35, (255, 220, 150)  # of the second camera: degrees, and the colour of its white
SMALL_NETWORK = {
    "backbone": "test_resnet",
    "weights": "none",
    "size": SIZE,
    "epochs": 12,
    "batch_size": 32,
    "keep_orientation": True,
}


class Tour(NamedTuple):
    """What the tour measured. The accuracies in the field are on images that it never showed."""

    source_accuracy: float
    estimate: Estimate
    before: float
    after: float
    report: Path


def take_tour(out: str | PathLike[str], seed: int, device: str) -> Tour:
    """Train, estimate, label, update and report, all within the folder `out`."""
    folder = Path(out).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder for the demo.")
    truth = _write_images(folder, seed)
    photos, field, test = (folder / name for name in COUNTS)
    model = train(photos, folder / "small", settings=SMALL_NETWORK, seed=seed, device=device)
    expected = estimate(model, field, seed=seed, device=device)

    labels = folder / "small-labels.csv"
    label_from(truth, model, field, labels, [LABELS], seed, device)
    mended = update(model, field, labels=labels, out=folder / "small-updated", device=device)

    before, after = (evaluate(x, test, device=device).accuracy for x in (model, mended))
    report = write_report(folder / "small-updated", folder / "report.html", test, device=device)
    return Tour(model.info["validation"]["accuracy"], expected, before, after, report)


def label_from(
    truth: Mapping[str, str],
    model: Model,
    field: Path,
    labels: Path,
    rounds: Sequence[int],
    seed: int,
    device: str,
) -> list[str]:
    """Simulate a person, by revealing the labels of the chosen files. Return those labels."""
    names: list[str] = []
    for count in rounds:
        new = label(model, field, labels=labels, count=count, page=False, seed=seed, device=device)
        names += [Path(path).name for path in new]
        rows = ([f"{field.name}/{name}", truth[name], "chosen"] for name in names)
        write_csv(labels, ["path", "label", "sampling"], rows)
    return [truth[name] for name in names]


def _write_images(folder: Path, seed: int) -> dict[str, str]:
    """Write the three sets. The field has no class folders, so return its labels by file name."""
    ink, labels = digits(seed)
    parts = np.repeat(list(COUNTS), list(COUNTS.values()))
    truth = {}
    for number, (part, strokes, digit) in enumerate(zip(parts, ink, labels, strict=False)):
        colour, angle = ((255, 255, 255), 0) if part == "photos" else (LAMP, ANGLE)
        image = Image.fromarray((strokes[..., None] * colour).astype(np.uint8))
        path = folder / part / ("" if part == "field" else str(digit)) / f"{number:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.rotate(angle, Image.Resampling.BILINEAR).save(path)
        truth[path.name] = str(digit)
    return truth
