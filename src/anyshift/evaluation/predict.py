"""Labelling images."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data import load_images, write_csv
from anyshift.evaluation.inference import BATCH_SIZE, Run, open_adapter, open_model, run_stream
from anyshift.shifts.streams import stream_order


@dataclass(frozen=True, slots=True)
class Prediction:
    """One input's answer. An unreadable input has no label or confidence, and an `error`."""

    path: str
    label: str | None
    confidence: float | None
    error: str | None = None


def predict(
    run: Run,
    *images: Any,
    out: str | PathLike[str] | None = None,
    adapt: str | None = None,
    adapter_settings: Mapping[str, Any] | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
) -> list[Prediction]:
    """A prediction for every input, in input order, also written to the CSV file `out` if given.

    All inputs reach the adapter as one shuffled stream.
    """
    if not images:
        raise UserError("Name at least one image, or a source of images.")
    if out is not None:
        _check_output(Path(out), images)
    model = open_model(run)
    adapter = open_adapter(model, adapt, adapter_settings, device)
    source = images[0] if len(images) == 1 else list(images)
    inputs = load_images(source, model.decoding, strict=strict, classes=model.classes)
    order = stream_order("shuffled", inputs.labels, seed)
    probabilities = run_stream(adapter, inputs, order, batch_size)

    rows = {skip.position: Prediction(skip.path, None, None, skip.cause) for skip in inputs.skipped}
    for position, path, row in zip(inputs.positions, inputs.paths, probabilities, strict=True):
        rows[int(position)] = Prediction(path, model.classes[row.argmax()], float(row.max()))
    predictions = [rows[position] for position in sorted(rows)]
    if out is not None:
        _write(Path(out), predictions)
    return predictions


def _check_output(out: Path, inputs: tuple[Any, ...]) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file, such as {out / 'predictions.csv'}.")
    if any(isinstance(x, str | PathLike) and Path(x).resolve() == out.resolve() for x in inputs):
        raise UserError(f"{out} is also an input, and would be lost. Name another file.")


def _write(out: Path, predictions: list[Prediction]) -> None:
    columns = 4 if any(p.error for p in predictions) else 3
    rows = (
        [
            p.path,
            p.label or "",
            "" if p.confidence is None else f"{p.confidence:.6f}",
            p.error or "",
        ]
        for p in predictions
    )
    header = ["path", "label", "confidence", "error"]
    write_csv(out, header[:columns], (row[:columns] for row in rows))
