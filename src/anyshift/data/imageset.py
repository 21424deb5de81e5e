"""Decoded images with their labels: what every other package reads."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anyshift.core.errors import UserError, suggest
from anyshift.data.decoding import Decoding, UnreadableImage, decode_original
from anyshift.data.names import common_spellings, natural
from anyshift.data.stores import ArrayStore, JoinedStore, Store


class Skipped(NamedTuple):
    """An input that could not be read, and its place among all the inputs."""

    path: str
    cause: str
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """An immutable set of images of one size. The pixels stay on disk until they are asked for."""

    name: str
    decoding: Decoding
    classes: tuple[str, ...]
    labels: np.ndarray
    """Each label is an index into `classes`, or -1 for an unlabelled image."""
    paths: Sequence[str]
    columns: Mapping[str, np.ndarray]
    """A column such as `domain`, `group` or `split` holds text, which is empty where unknown."""
    skipped: tuple[Skipped, ...]
    positions: np.ndarray
    """These are the images' places among all the inputs, which include the skipped ones."""
    _store: Store
    _rows: np.ndarray
    clues: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """These texts hold marks and what groups are inferred from. They never count as columns."""

    def __post_init__(self) -> None:
        tidy: dict[str, Any] = {
            "classes": tuple(map(str, self.classes)),
            "labels": _read_only(self.labels, np.int64),
            "paths": tuple(self.paths),
            "columns": {key: _read_only(values, str) for key, values in self.columns.items()},
            "clues": {key: _read_only(values, object) for key, values in self.clues.items()},
            "positions": _read_only(self.positions, np.int64),
        }
        for field, value in tidy.items():
            object.__setattr__(self, field, value)
        for field, values in {"labels": self.labels, "paths": self.paths, **self.columns}.items():
            if len(values) != len(self):
                raise UserError(f"{self.name}: {len(self)} images but {len(values)} {field}.")
        if len(self) and not -1 <= self.labels.min() <= self.labels.max() < len(self.classes):
            raise UserError(f"{self.name}: labels must index the {len(self.classes)} classes.")

    @classmethod
    def from_arrays(
        cls,
        pixels: np.ndarray,
        labels: Any = None,
        classes: Sequence[str] | None = None,
        *,
        name: str = "arrays",
        columns: Mapping[str, Any] | None = None,
        paths: Sequence[str] | None = None,
    ) -> "ImageSet":
        """Wrap uint8 (n, size, size, 3) pixels without a copy. Labels index `classes`."""
        shape = pixels.shape
        if pixels.dtype != np.uint8 or len(shape) != 4 or shape[2:] != (shape[1], 3):
            raise UserError(
                f"{name}: expected uint8 (n, size, size, 3), not {pixels.dtype} {shape}. "
                "`load_images` converts other arrays."
            )
        rows = np.arange(len(pixels))
        labels = np.full(len(rows), -1) if labels is None else np.asarray(labels, np.int64)
        if classes is None:
            classes = [str(label) for label in range(labels.max(initial=-1) + 1)]
        if paths is None:
            paths = [f"{name}[{row}]" for row in range(len(rows))]
        decoding, store = Decoding(size=shape[1]), ArrayStore(pixels)
        return cls(
            name, decoding, tuple(classes), labels, paths, columns or {}, (), rows, store, rows
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"ImageSet({self.name!r}, {len(self)} images, {len(self.classes)} classes)"

    def pixels(self, indices: Any) -> np.ndarray:
        """Read the chosen images into a fresh uint8 array of shape (n, size, size, 3)."""
        return self._store.read(self._rows[self._indices(indices)])

    def undecoded(self, indices: Any) -> Iterator[Any]:
        """Yield the chosen images as their source gives them: as paths, bytes or pixels."""
        return self._store.originals(self._rows[self._indices(indices)])

    def originals(self, indices: Any) -> Iterator[Image.Image]:
        """Read the chosen images from their source again, whole, upright and at their own size."""
        indices = self._indices(indices)
        for index, image in zip(indices, self.undecoded(indices), strict=True):
            try:
                if isinstance(image, UnreadableImage):
                    raise image
                yield decode_original(image, self.decoding)
            except UnreadableImage as error:
                cause = f"could be read a moment ago, but no longer ({error.cause})"
                raise UnreadableImage(cause, self.paths[index]) from error

    def original(self, index: int) -> Image.Image:
        return next(self.originals([index]))

    def subset(self, indices: Any) -> "ImageSet":
        """Return the chosen images, with the same classes. They alone count as its inputs."""
        indices = self._indices(indices)
        return self.replace(
            labels=self.labels[indices],
            paths=[self.paths[index] for index in indices.tolist()],
            columns={key: values[indices] for key, values in self.columns.items()},
            clues={key: values[indices] for key, values in self.clues.items()},
            skipped=(),
            positions=self.positions[indices].argsort(kind="stable").argsort(),
            _rows=self._rows[indices],
        )

    def replace(self, **fields: Any) -> "ImageSet":
        return dataclasses.replace(self, **fields)

    def where(self, column: str, value: str) -> "ImageSet":
        if column not in self.columns:
            hint = suggest(column, self.columns) if self.columns else ""
            raise UserError(f"{self.name}: has no '{column}' column. {hint}".rstrip())
        return self.subset(self.columns[column] == value)

    @cached_property
    def records(self) -> np.ndarray:
        """A record has the `digest` of an image's pixels, and its original `width` and `height`."""
        return self._store.records(self._rows)

    @property
    def typical_size(self) -> tuple[int, int]:
        """The width and height of what is read of the image of median area."""
        if region := self.decoding.region:
            return region[2] - region[0], region[3] - region[1]
        sizes = zip(self.records["width"].tolist(), self.records["height"].tolist(), strict=True)
        return sorted(sizes, key=lambda size: (size[0] * size[1], size))[len(self) // 2]

    @cached_property
    def content_key(self) -> str:
        """This key is a hash of the pixels alone, in order."""
        return hashlib.sha256(self.records["digest"].tobytes()).hexdigest()[:32]

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint is a hash of the pixels, labels and class names, and not of the paths."""
        text = json.dumps([self.content_key, self.classes]).encode()
        return hashlib.sha256(text + self.labels.astype("<i8").tobytes()).hexdigest()[:32]

    def _indices(self, indices: Any) -> np.ndarray:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(len(self)))
        indices = np.atleast_1d(np.asarray(indices))
        return np.arange(len(self))[indices] if indices.dtype == bool else indices.astype(np.int64)


def _read_only(values: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(values, object if dtype is object else None).astype(dtype)
    array.flags.writeable = False
    return array


def concatenate(sets: Iterable[ImageSet]) -> ImageSet:
    """Join the sets end to end, with classes matched by name. No pixels are copied."""
    sets = list(sets)
    if len(sets) == 1:
        return sets[0]
    if len(sizes := {part.decoding.size for part in sets}) != 1:
        raise UserError(f"Image sets of one size are needed to join them, not {sorted(sizes)}.")
    classes, labels = _joined_labels(sets)
    starts = np.cumsum([0, *(len(part) + len(part.skipped) for part in sets)]).tolist()
    placed = list(zip(sets, starts, strict=False))
    return ImageSet(
        name="+".join(dict.fromkeys(part.name for part in sets)),
        decoding=sets[0].decoding,
        classes=classes,
        labels=labels,
        paths=[path for part in sets for path in part.paths],
        columns=_joined_columns([(part.columns, len(part)) for part in sets]),
        clues=_joined_columns([(part.clues, len(part)) for part in sets]),
        skipped=tuple(
            skip._replace(position=skip.position + start)
            for part, start in placed
            for skip in part.skipped
        ),
        positions=np.concatenate([part.positions + start for part, start in placed]),
        _store=JoinedStore([(part._store, part._rows) for part in sets], sizes.pop()),
        _rows=np.arange(len(labels)),
    )


def _joined_columns(parts: list[tuple[Mapping[str, Any], int]]) -> dict[str, np.ndarray]:
    return {
        key: np.concatenate([columns.get(key, np.full(count, "")) for columns, count in parts])
        for key in dict.fromkeys(key for columns, _ in parts for key in columns)
    }


def _joined_labels(sets: list[ImageSet]) -> tuple[tuple[str, ...], np.ndarray]:
    spellings = common_spellings(part.classes for part in sets)
    classes = sets[0].classes
    if any(part.classes != classes for part in sets):
        classes = natural(name for spelling in spellings for name in spelling.values())
    index = {name: label for label, name in enumerate(classes)}
    labels = [
        np.array([*(index[spelling[name]] for name in part.classes), -1])[part.labels]
        for part, spelling in zip(sets, spellings, strict=True)
    ]
    return classes, np.concatenate(labels)
