"""What `predict` and `embed` return: a row for every input, in input order."""

import csv
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshift.core.files import atomic
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet, write_csv
from anyshift.model.site import Answers

if TYPE_CHECKING:
    import pandas

_OPTIONAL_COLUMN = re.compile("error|abstained|guess|map|novelty|x|y|p_.*", re.S)


@dataclass(frozen=True, slots=True)
class Prediction:
    """One input's answer.

    Attributes
    ----------
    path
        The input's file or, for one without a name, its place, such as `images[3]`.
    label
        The class. An unreadable input has none.
    confidence
        The calibrated probability of that class.
    error
        Why the input could not be read.
    guess
        The class that was withheld, if the model `abstained`. The label is then None.
    probabilities
        With `details`, the probability of each class.
    novelty
        How unlike every image that the model remembers this one is, from 0 to 1. A model that
        remembers none gives no novelty. Under an adapter that changes the encoders, it takes a
        second pass, and is given only with `details` or `max_novelty`.
    x
        For a model with a patch head, how far from the left the strongest evidence of a defect
        lies, in the pixels of the upright original.
    y
        How far from the top it lies.
    map
        With `maps`, the file that shows the image under its heat map.
    """

    path: str
    label: str | None
    confidence: float | None
    error: str | None = None
    guess: str | None = None
    probabilities: dict[str, float] | None = field(default=None, hash=False)
    novelty: float | None = None
    x: int | None = None
    y: int | None = None
    map: str | None = None

    @property
    def abstained(self) -> bool:
        return self.guess is not None


class Predictions(list[Prediction], Tabular):
    """A list of predictions, whose table has the columns of the CSV file."""

    def __init__(
        self,
        predictions: Iterable[Prediction] = (),
        *,
        may_abstain: bool = False,
        detailed_classes: Sequence[str] = (),
        index: Any = None,
    ) -> None:
        super().__init__(predictions)
        self._may_abstain, self._classes, self._index = may_abstain, detailed_classes, index
        self._inputs = tuple(self)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each prediction. If the input was from pandas, it has the same index."""
        frame = super().to_pandas()
        # A video gives a row for each frame, and the list may have been sorted since.
        aligned = self._index is not None and len(self._index) == len(self)
        aligned = aligned and tuple(self) == self._inputs
        return frame.set_axis(self._index) if aligned else frame

    def _rows(self) -> Iterator[dict[str, Any]]:
        columns = ["path", "label", "confidence"]
        columns += ["error"] * any(p.error for p in self)
        columns += ["abstained", "guess"] * self._may_abstain
        columns += ["map"] * any(p.map for p in self)
        placed = any(p.x is not None for p in self)
        for p in self:
            row = {column: getattr(p, column) for column in columns}
            if self._classes:
                row |= {f"p_{name}": (p.probabilities or {}).get(name) for name in self._classes}
                row |= {"novelty": p.novelty} | ({"x": p.x, "y": p.y} if placed else {})
            yield row


@dataclass(frozen=True, eq=False)
class Embeddings(Tabular):
    """The features of images. `numpy.asarray` gives the array.

    Attributes
    ----------
    paths
        The name of each input.
    embeddings
        A float32 array `(inputs, width)`. An unreadable input's row is NaN.
    """

    paths: list[str]
    embeddings: np.ndarray

    def __len__(self) -> int:
        return len(self.paths)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.embeddings.astype(dtype or np.float32, copy=bool(copy))

    def _rows(self) -> Iterator[dict[str, Any]]:
        for path, row in zip(self.paths, self.embeddings, strict=True):
            yield {"path": path} | {
                f"e{column}": value for column, value in enumerate(row.tolist())
            }


def predictions_of(
    answers: Answers, paths: Sequence[str], classes: Sequence[str], details: bool
) -> Iterator[Prediction]:
    """Yield a prediction for each of a site's answers."""
    table, labels = answers.probabilities.numpy(), answers.labels.tolist()
    scores = [None] * len(table) if answers.novelty is None else answers.novelty.tolist()
    places = (
        [(None, None)] * len(table) if answers.places is None else answers.places.int().tolist()
    )
    rows = zip(paths, table, labels, answers.withheld.tolist(), scores, places, strict=True)
    for path, row, index, abstains, novelty, (x, y) in rows:
        label, guess = (None, classes[index]) if abstains else (classes[index], None)
        every = dict(zip(classes, row.tolist(), strict=True)) if details else None
        yield Prediction(path, label, float(row[index]), None, guess, every, novelty, x, y)


def input_names(images: ImageSet) -> list[str]:
    """Return the name of every input in input order, the unreadable ones included."""
    names = dict(zip(images.positions.tolist(), images.paths, strict=True))
    names |= {skip.position: skip.path for skip in images.skipped}
    return [names[position] for position in range(len(names))]


def in_input_order(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    """Spread a row for each image over all inputs, with NaN for the unreadable ones."""
    spread = np.full((len(images) + len(images.skipped), *rows.shape[1:]), np.nan, rows.dtype)
    spread[images.positions] = rows
    return spread


def write_predictions(path: Path, predictions: Predictions) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:.6f}" if isinstance(value, float) else "" if value is None else str(value)

    header = list(next(predictions._rows()))
    write_csv(
        path, header, ([cell(value) for value in row.values()] for row in predictions._rows())
    )


def holds_predictions(path: Path) -> bool:
    """Return whether a file is as `write_predictions` left it, and not saved by a spreadsheet."""
    with suppress(UnicodeError, csv.Error), path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        return (
            header[:3] == ["path", "label", "confidence"]
            and all(_OPTIONAL_COLUMN.fullmatch(x) for x in header[3:])
            and all(len(r) == len(header) and re.fullmatch(r"(\d\.\d{6})?", r[2]) for r in rows)
        )
    return False


def holds_embeddings(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as arrays:
        return arrays.namelist() == ["paths.npy", "embeddings.npy"]
    return False


def write_embeddings(path: Path, result: Embeddings) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, paths=np.array(result.paths, str), embeddings=result.embeddings)
