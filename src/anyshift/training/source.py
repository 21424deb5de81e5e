"""A run's labelled images: reading and splitting them once, and finding them again later."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet, load_images, split_validation
from anyshift.data.manifest import from_record, to_record
from anyshift.data.preselection import preselect
from anyshift.data.sampling import balanced_rows
from anyshift.data.sources import read_sources
from anyshift.model.model import Model


class Split(NamedTuple):
    training: ImageSet
    validation: ImageSet


class Sample(NamedTuple):
    """How many of a source's images are chosen before any is decoded."""

    limit: int
    seed: int


class TrainingData:
    """Labelled data that is listed once, and decoded once at each size that is asked for.

    Near-duplicates and samples are found from pixels, so they could differ between sizes. With
    `split_size` they are found at that size alone, and every size gets the same images.
    """

    def __init__(
        self,
        data: Any,
        decoding: Decoding,
        strict: bool = False,
        split_size: int | None = None,
        sample: Sample | None = None,
    ) -> None:
        self.decoding, self.strict, self.split_size = decoding, strict, split_size
        self.paths = source_paths(data)
        self._parts, self.sample = list(read_sources(data, None)), sample
        self.infer_groups = True  # False only to find the split of a run that did not
        self.mend_leaks = True  # False only for a published split, and for runs that did not
        self.available = 0  # with a sample, the training images that it was chosen from
        if sample:
            self._parts, self.available = preselect(self._parts, decoding, *sample, by_class=True)
        self._images: dict[int, ImageSet] = {}
        self._splits: dict[tuple[int, float, int], tuple[ImageSet, ImageSet]] = {}

    def images(self, size: int) -> ImageSet:
        if size not in self._images:
            decoding = self.decoding.model_copy(update={"size": size})
            self._images[size] = load_images(
                self._parts, decoding, role="train", strict=self.strict
            )
        return self._images[size]

    def split(self, size: int, settings: Mapping[str, Any]) -> Split:
        """Return the images that a run with these settings trains on, and those it holds out."""
        key = self.split_size or size, settings["validation"], settings["seed"]
        if key not in self._splits:
            images = self.images(key[0])
            numbered = images.replace(columns={**images.columns, _INPUT: images.positions})
            mend = self.mend_leaks and SETTLED not in images.columns
            self._splits[key] = split_validation(
                numbered, *key[1:], infer_groups=self.infer_groups, mend_leaks=mend
            )
        training, validation = (
            self._at(size, part.subset(balanced_rows(part, settings.get(limit), key[2])))
            for part, limit in zip(self._splits[key], ("limit", "validation_limit"), strict=True)
        )
        return Split(training, validation)

    def record(self, size: int, split: Split) -> dict[str, Any]:
        """Describe the data for a model's `info`, by which `training_split` finds it again."""
        images = self.images(size)
        return {
            "name": images.name,
            "sources": self.paths,
            "fingerprint": images.fingerprint,
            "training_images": len(split.training),
            "validation_images": len(split.validation),
            "validation_fingerprint": split.validation.fingerprint,
            "skipped": len(images.skipped),
            "image_size": list(images.typical_size),
            "infer_groups": self.infer_groups,
            "mend_leaks": self.mend_leaks,
        } | {key: value for key in ("split_size", "sample") if (value := getattr(self, key))}

    @classmethod
    def as_recorded(cls, data: Any, model: Model) -> "TrainingData":
        """Read `data` as the model's own source was read."""
        record = model.record.get("data", {})
        sample = Sample(*record["sample"]) if record.get("sample") else None
        source = cls(data, model.decoding, split_size=record.get("split_size"), sample=sample)
        return source.split_like(record)

    def split_like(self, record: Mapping[str, Any]) -> "TrainingData":
        """Keep related images together as the run did whose data `record` describes."""
        self.infer_groups = record.get("infer_groups", True)
        self.mend_leaks = record.get("mend_leaks", False)
        return self

    def _at(self, size: int, part: ImageSet) -> ImageSet:
        images = self.images(size)
        return images.subset(np.isin(images.positions, part.columns[_INPUT].astype(int)))


SETTLED = "(settled)"  # a set with this column was split by a study, and keeps that split
_INPUT = "(input)"  # an image's place among all inputs, which identifies it at every size


def source_paths(data: Any) -> list[Any]:
    """Return where `data` lies on this machine, or nothing unless all of it is on disk."""
    sources = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(source, str | PathLike) and Path(source).exists() for source in sources):
        return [to_record(source) for source in sources]
    return []


def require_classes(images: ImageSet) -> None:
    if len(np.unique(images.labels)) < 2:
        raise UserError(
            f"{images.name}: training needs images of at least two classes, "
            f"and found only '{images.classes[images.labels[0]]}'. Only the default method, with "
            "tiles, learns from good parts alone."
        )


def source_of(model: Model, size: int) -> TrainingData | None:
    """Return what now lies where the model's source was, if it can be read at `size`."""
    record = model.record.get("data", {})
    if not source_paths(paths := [from_record(entry) for entry in record.get("sources", [])]):
        return None
    try:
        source = TrainingData.as_recorded(paths, model)
        source.images(size)
    except UserError:
        return None
    return source


def training_split(model: Model, data: Any = None) -> Split | None:
    """Return the model's split of `data`, or else of its own source, unless the images differ."""
    record, size = model.record.get("data", {}), model.decoding.size
    source = source_of(model, size) if data is None else TrainingData.as_recorded(data, model)
    if source is None or source.images(size).fingerprint != record.get("fingerprint"):
        return None
    if "wrapped" in model.record:  # it was given only held-out images
        return Split(source.images(size).subset([]), source.images(size))
    split = source.split(size, model.record["settings"])
    return split if split.validation.fingerprint == record["validation_fingerprint"] else None
