"""Labelled image files, which can be split and subsampled before any is decoded."""

import csv
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import UserError
from anyshift.core.files import write_text
from anyshift.data import Decoding, ImageSet, load_images
from anyshift.data.cache import locked_entry
from anyshift.data.readers.folders import read_folder
from anyshift.data.readers.scan import scan
from anyshift.datasets.sampling import choose


@dataclass(frozen=True, eq=False)
class Files:
    name: str
    paths: np.ndarray
    labels: np.ndarray  # class names
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, paths: Sequence[Any], labels: Any, **columns: Any) -> "Files":
        files = cls(name, np.array(list(map(str, paths)), object), np.array(labels, str))
        return files.with_columns(**columns)

    @classmethod
    def in_class_folders(cls, name: str, folder: Path) -> "Files":
        listing = read_folder(folder, name, scan(folder), None)
        if not any(listing.labels):
            raise UserError(f"{folder}: expected a folder of images for each class.")
        splits = {"split": listing.columns["split"]} if "split" in listing.columns else {}
        files = cls.of(name, listing.paths, listing.labels, **splits)
        return files.take(files.labels != "")

    @classmethod
    def joined(cls, name: str, parts: Sequence["Files"]) -> "Files":
        """Concatenate the parts, with the columns that all of them have."""
        keys = [key for key in parts[0].columns if all(key in part.columns for part in parts)]
        return cls(
            name,
            np.concatenate([part.paths for part in parts]),
            np.concatenate([part.labels for part in parts]),
            {key: np.concatenate([part.columns[key] for part in parts]) for key in keys},
        )

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray, name: str | None = None) -> "Files":
        columns = {key: values[rows] for key, values in self.columns.items()}
        return Files(name or self.name, self.paths[rows], self.labels[rows], columns)

    def with_columns(self, **columns: Any) -> "Files":
        """Return a copy with more columns, each given as one text for all rows or one for each."""
        full = {key: np.broadcast_to(np.array(v, str), len(self)) for key, v in columns.items()}
        return replace(self, columns={**self.columns, **full})

    def without_duplicates(self) -> "Files":
        """Keep only the first of any files that have the same bytes."""
        first: dict[bytes | int, int] = {}
        for row, path in enumerate(self.paths):
            try:
                first.setdefault(hashlib.sha256(Path(path).read_bytes()).digest(), row)
            except OSError:  # kept, so that loading names it
                first[row] = row
        return self.take(np.array(list(first.values()), int))

    def hold_out(self, share: float) -> tuple["Files", "Files"]:
        """Split into training and test files, with no file's bytes on both sides."""
        files = self.without_duplicates()
        held = choose(files.labels, files.columns, max(round(share * len(files)), 1), "held out")
        return files.take(np.delete(np.arange(len(files)), held)), files.take(held, "test")

    @cached_property
    def identity(self) -> dict[str, Any]:
        """A digest of the files' names, sizes and labels, which does not depend on their folder."""
        paths = [Path(path) for path in self.paths]
        sizes = [path.stat().st_size if path.is_file() else None for path in paths]
        columns = [self.columns[key].tolist() for key in sorted(self.columns)]
        rows = [[path.name for path in paths], sizes, self.labels.tolist(), columns]
        return {"images": len(self), "digest": _digest(json.dumps(rows))}

    def load(self, decoding: Decoding, limit: int | None) -> ImageSet:
        if not len(self):
            raise UserError(f"{self.name}: this part of the benchmark has no images.")
        chosen = self.take(choose(self.labels, self.columns, limit))
        images = load_images(chosen._manifest(), decoding, role="test")
        columns = dict(images.columns)  # the frames of one file have a `group`
        rows = columns.pop("domain").astype(int)
        columns |= {key: values[rows] for key, values in chosen.columns.items()}
        return images.replace(name=self.name, columns=columns)

    def _manifest(self) -> Path:
        """Write a manifest of these files. Decoded pixels are cached under its path."""
        table = io.StringIO()
        # `domain` carries each file's row through loading, where one file may give many frames.
        numbered = zip(self.paths, self.labels, range(len(self)), strict=True)
        rows = [("path", "label", "domain"), *numbered]
        csv.writer(table, quoting=csv.QUOTE_ALL).writerows(rows)
        with locked_entry("archives", _digest(table.getvalue()), f"list of {self.name}") as folder:
            path, content = folder / "images.csv", table.getvalue()
            if not path.exists() or path.read_bytes() != content.encode(errors="backslashreplace"):
                write_text(path, content)
        return path


def images_under(folder: Path) -> list[Path]:
    return [Path(file) for files in scan(folder).images.values() for file in files]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
