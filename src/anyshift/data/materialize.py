"""Decoding a listing's images, once, into a store."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.files import cache_root
from anyshift.core.progress import progress
from anyshift.data.cache import cache_error, locked_entry, trim_cache
from anyshift.data.decoding import Decoded, Decoding, UnreadableImage, decode_with_size
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import Listing
from anyshift.data.pixel_cache import Keyed, PixelCache
from anyshift.data.stores import RECORD, ArrayStore, FileStore, Store, batches, digest

Row = tuple[int, np.ndarray, tuple[int, int]]

_IN_MEMORY_BYTES = 16 * 2**20
_MOST_THREADS = 8  # each may hold one full-size photo
_READ_AHEAD = 32  # inputs for each thread


def materialize(
    listing: Listing, indices: np.ndarray, decoding: Decoding
) -> tuple[Store, np.ndarray, dict[int, str]]:
    """Decode the inputs at `indices`, unless they are cached.

    Return a store, each input's row in it (-1 if it is unreadable), and the causes by index.
    """
    causes: dict[int, str] = {}
    if listing.origin is None:
        images = _decode_all(listing, indices, decoding, causes)
        store = _temporary_store(images, len(indices), decoding.size)
        readable = ~np.isin(indices, list(causes))
        return store, np.where(readable, readable.cumsum() - 1, -1), causes

    keys = np.zeros(len(listing.paths), "S16")
    keys[indices] = [digest(os.fsencode(listing.stamp(index))) for index in indices.tolist()]
    splits = listing.columns.get("split")
    part = sorted({splits[index] for index in indices}) if splits else []
    key = [listing.origin, part, decoding.model_dump()]

    def remake(damaged: np.ndarray) -> Iterator[np.ndarray]:
        again = _decode_all(listing, indices[np.isin(rows, damaged)], decoding, {})
        return (pixels for _, pixels, _ in again)

    with locked_entry("images", key, listing.origin, decoding.size, listing.origin) as folder:
        cache = PixelCache(folder, decoding.size)
        if len(cache) > 2 * np.count_nonzero(cache.find(keys[indices]) >= 0):
            cache.reset()  # most of it is of files that have since changed or gone
        missing = indices[cache.find(keys[indices]) < 0]
        images = _decode_all(listing, missing, decoding, causes)
        cache.extend((keys[index], pixels, size) for index, pixels, size in images)
        store, rows = cache.store(remake), cache.find(keys[indices])
    trim_cache()
    return store, rows, causes


def derive(
    images: ImageSet,
    key: str,
    transform: Callable[[np.ndarray, np.ndarray], np.ndarray],
    decoding: Decoding | None = None,
) -> ImageSet:
    """Return a copy of `images` after `transform(pixels, indices)`, resized to any `decoding`.

    It is cached under the images' content and `key`, which must name all else that the result
    depends on. The batches are the same on every call.
    """
    decoding = decoding or images.decoding
    size = decoding.size
    resizing = decoding.model_copy(update={"deep_pixels": "stretch"})  # a range was already applied
    keys = np.char.mod("%d", np.arange(len(images))).astype("S16")

    def transformed(rows: np.ndarray) -> Iterator[Keyed]:
        wanted = np.isin(np.arange(len(images)), rows)
        with progress(f"Preparing {key}", len(images), len(images) - len(rows)) as advance:
            for batch in batches(len(images), images.decoding.size):
                if not wanted[batch].any():
                    continue
                for index, image in zip(batch, transform(images.pixels(batch), batch), strict=True):
                    if not wanted[index]:
                        continue
                    if image.shape == (size, size, 3) and image.dtype == np.uint8:
                        yield keys[index], np.ascontiguousarray(image), (size, size)
                    else:
                        yield keys[index], *decode_with_size(image, resizing)
                advance(len(batch))

    entry, origin = [images.content_key, key, decoding.model_dump()], first_file(images)
    with locked_entry("images", entry, f"{images.name} ({key})", size, origin) as folder:
        cache = PixelCache(folder, size)
        cache.extend(transformed(np.arange(len(cache), len(images))))
        store = cache.store(lambda damaged: (pixels for _, pixels, _ in transformed(damaged)))
    trim_cache()
    return images.replace(decoding=decoding, _store=store, _rows=np.arange(len(images)))


def first_file(images: ImageSet) -> str | None:
    """Return the file that holds the set's first image, if there is one."""
    path = Path(images.paths[0] if len(images) else "")
    return next((str(x.resolve()) for x in (path, *path.parents) if os.path.isfile(x)), None)  # noqa: PTH113


def _decode_all(
    listing: Listing, indices: np.ndarray, decoding: Decoding, causes: dict[int, str]
) -> Iterator[Row]:
    """Yield the readable images in order. The others' causes go into `causes`."""

    def attempt(image: Any) -> Any:
        try:
            if isinstance(image, UnreadableImage):
                return image.cause
            return image if isinstance(image, Decoded) else decode_with_size(image, decoding)
        except UnreadableImage as error:
            return error.cause

    if not len(indices):
        return
    wanted = indices.tolist()
    with progress(f"Reading {listing.name}", len(wanted)) as advance:
        # Objects from memory may share state, such as one lazily loaded PIL image given twice.
        run = _threaded_map if listing.origin else map
        for index, result in zip(wanted, run(attempt, listing.fetch(wanted)), strict=True):
            if isinstance(result, str):
                causes[index] = result
            else:
                yield index, *result
            advance()


def _threaded_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Map on several threads, a chunk at a time, because a pool would read all items at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads, items = min(cores or 1, _MOST_THREADS), iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(items, _READ_AHEAD * threads)):
            yield from pool.map(function, chunk)


def _temporary_store(images: Iterator[Row], most: int, size: int) -> Store:
    if most * size * size * 3 <= _IN_MEMORY_BYTES:
        decoded = list(images)
        array = np.array([pixels for _, pixels, _ in decoded], np.uint8).reshape(-1, size, size, 3)
        records = [(digest(pixels), *original) for _, pixels, original in decoded]
        return ArrayStore(array, np.array(records, RECORD))
    records = []
    try:
        cache_root().mkdir(0o700, parents=True, exist_ok=True)  # the system's is often in memory
        file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115 (the store closes it)
        for _, pixels, original in images:
            file.write(pixels.data)
            records.append((digest(pixels), *original))
        file.flush()
    except OSError as error:
        raise cache_error(error) from error
    return FileStore(file, size, np.array(records, RECORD), None)
