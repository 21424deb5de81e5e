"""Choosing a sample of a source before any image is decoded."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from anyshift.data.decoding import Decoding
from anyshift.data.frames import expand_frames
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import Listing
from anyshift.data.sampling import subsample
from anyshift.data.stores import digest

Part = Listing | ImageSet


def preselect(
    parts: Sequence[Part], decoding: Decoding, limit: int, seed: int, *, by_class: bool
) -> tuple[list[Part], int]:
    """Return the parts with at most `limit` inputs left, and how many they had for training.

    With `by_class`, the sample is even over the parts and their classes, and each split gets a
    `limit` of its own. Otherwise labels and splits play no part. The choice follows the files'
    names, so that adding files or moving the folder leaves most of it as it was.
    """
    whole = [expand_frames(x, decoding) if isinstance(x, Listing) else x for x in parts]
    owners = np.repeat(np.arange(len(whole)), [len(part.paths) for part in whole])
    names = (PurePath(path).name for part in whole for path in part.paths)
    order = np.array([digest(os.fsencode(f"{seed}/{x}")) for x in names], "S16").argsort(
        kind="stable"
    )
    pools, strata = np.full(len(owners), "train"), np.zeros(len(owners), int)
    if by_class:
        labels = np.array([name for part in whole for name in _labels(part)], str)
        splits = np.array([name for part in whole for name in _splits(part)], str)
        pools = np.where(labels == "", "unlabelled", splits)
        strata = np.unique(labels, return_inverse=True)[1] * len(whole) + owners
    kept = np.zeros(len(owners), bool)
    for pool in np.unique(pools):
        members = order[pools[order] == pool]
        count = max(limit, len(np.unique(strata[members])))
        kept[subsample(members, count, strata, balanced=True)] = True
    chosen = [_subset(part, np.flatnonzero(kept[owners == at])) for at, part in enumerate(whole)]
    return [part for part in chosen if len(part.paths)] or whole, int((pools == "train").sum())


def _labels(part: Part) -> Sequence[str]:
    if isinstance(part, Listing):
        return part.labels
    return np.array([*part.classes, ""])[part.labels].tolist()


def _splits(part: Part) -> Sequence[str]:
    column = list(part.columns.get("split", ()))
    return column if any(column) else ["train"] * len(part.paths)


def _subset(part: Part, rows: np.ndarray) -> Part:
    if len(rows) == len(part.paths):
        return part
    if isinstance(part, ImageSet):
        return part.subset(rows)
    kept, file, originals = rows.tolist(), part.file, part.fetch_originals
    return replace(
        part,
        paths=[part.paths[row] for row in kept],
        labels=[part.labels[row] for row in kept],
        columns={key: [values[row] for row in kept] for key, values in part.columns.items()},
        fetch=lambda indices: part.fetch([kept[index] for index in indices]),
        fetch_originals=originals and (lambda indices: originals([kept[x] for x in indices])),
        stamp=lambda index: part.stamp(kept[index]),
        file=file and (lambda index: file(kept[index])),
    )
