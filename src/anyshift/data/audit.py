"""What is in a data set, and what in it would mislead training or a score."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from anyshift.core.settings import validate
from anyshift.core.tables import Tabular
from anyshift.data.decoding import Decoding
from anyshift.data.duplicates import find_duplicates
from anyshift.data.groups import divisible, inferred_relations, join, stated_groups
from anyshift.data.imageset import ImageSet, Skipped, concatenate
from anyshift.data.loading import load_parts
from anyshift.data.names import natural

_SIZE = 64


@dataclass(frozen=True)
class Copies:
    """Images that show the same picture."""

    paths: list[str]
    labels: list[str]
    exact: bool
    """Whether they are all identical once decoded, and of one size."""


@dataclass(frozen=True)
class Inspection(Tabular):
    """What an audit found. The table has a row for each class."""

    name: str
    images: int
    classes: dict[str, int]
    unlabelled: int
    imbalance: float | None
    """The largest class's images for each of the smallest's."""
    skipped: tuple[Skipped, ...]
    sizes: dict[str, list[int]]
    """The `smallest`, `median` and `largest` image by area, as width and height."""
    splits: dict[str, int]
    domains: dict[str, int]
    groups: int
    """The number of groups, stated or inferred. Those that share an image count as one."""
    grouped_by: list[str]
    """What groups were inferred from."""
    duplicates: list[Copies]
    conflicts: list[Copies]
    """Duplicates under more than one label."""
    leaks: list[Copies]
    """Duplicates in more than one split or source."""
    leaked_groups: list[str]
    """The groups in more than one split or source."""

    def to_dict(self) -> dict[str, Any]:
        skipped = [{"path": skip.path, "cause": skip.cause} for skip in self.skipped]
        return asdict(self) | {"skipped": skipped}

    def _rows(self) -> Iterator[dict[str, Any]]:
        for name, count in self.classes.items():
            yield {"class": name, "images": count, "share": count / self.images}


def inspect(source: Any, *, strict: bool = False, bands: Any = None) -> Inspection:
    """Count a source's images, and find unreadable files, duplicates and leaks.

    Parameters
    ----------
    source
        Any source. Give a list, such as training and test data, to find what they share.
    strict
        Whether an unreadable image is an error.
    bands
        Which three to use of an image's bands, numbered from 1, if it has more.

    Returns
    -------
    Inspection
        The counts and the findings, under the keys that `anyshift inspect --json` prints.

    Examples
    --------
    >>> anyshift.inspect(["photos", "field"]).leaks
    []
    """
    decoding = validate(Decoding, {"size": _SIZE, "bands": bands})
    parts = load_parts(source, decoding, "all", None, strict)
    images = concatenate(parts)
    splits, domains = (
        images.columns.get(key, np.full(len(images), "")).tolist() for key in ("split", "domain")
    )
    owners = [number for number, part in enumerate(parts) for _ in range(len(part))]
    sides = list(zip(owners, splits, strict=True))
    counts = np.bincount(images.labels + 1, minlength=len(images.classes) + 1).tolist()
    same, stated = find_duplicates(images), stated_groups(images)
    clusters = _clusters(same)
    duplicates = [_copies(images, cluster) for cluster in clusters]
    inferred = divisible(images, join(same, stated), inferred_relations(images), 3)
    relations = [*stated, *inferred.values()]
    placed = {pair for keys in relations for pair in zip(keys, sides, strict=True)}
    sides_of_group = Counter(group for group, _ in placed if group)
    grouped = [row for keys in relations for row, key in enumerate(keys) if key]
    return Inspection(
        name=images.name,
        images=len(images),
        classes=dict(zip(images.classes, counts[1:], strict=True)),
        unlabelled=counts[0],
        imbalance=max(counts[1:]) / min(filter(None, counts[1:])) if any(counts[1:]) else None,
        skipped=images.skipped,
        sizes=_sizes(images),
        splits=_tally(splits),
        domains=_tally(domains),
        groups=len(set(join(np.arange(len(images)), relations)[grouped].tolist())),
        grouped_by=list(inferred),
        duplicates=duplicates,
        conflicts=[copies for copies in duplicates if len(set(copies.labels) - {""}) > 1],
        leaks=[
            copies
            for copies, cluster in zip(duplicates, clusters, strict=True)
            if len({sides[index] for index in cluster}) > 1
        ],
        leaked_groups=list(natural(group for group, n in sides_of_group.items() if n > 1)),
    )


def _clusters(numbers: np.ndarray) -> list[list[int]]:
    clusters: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.bincount(numbers)[numbers] > 1).tolist():
        clusters.setdefault(numbers[index], []).append(index)
    return list(clusters.values())


def _copies(images: ImageSet, cluster: list[int]) -> Copies:
    return Copies(
        paths=[images.paths[index] for index in cluster],
        labels=[images.classes[label] if label >= 0 else "" for label in images.labels[cluster]],
        exact=len(set(images.records[cluster].tolist())) == 1,
    )


def _sizes(images: ImageSet) -> dict[str, list[int]]:
    if not len(images):
        return {}
    sizes = np.stack([images.records["width"], images.records["height"]], axis=1)
    order = sizes.prod(1, dtype=np.int64).argsort(kind="stable")
    places = {"smallest": 0, "median": len(order) // 2, "largest": -1}
    return {word: sizes[order[place]].tolist() for word, place in places.items()}


def _tally(values: list[str]) -> dict[str, int]:
    counts = Counter(filter(None, values))
    return {value: counts[value] for value in natural(counts)}
