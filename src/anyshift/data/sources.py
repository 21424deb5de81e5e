"""Telling what kind of source something is, and handing it to its reader."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data.archives import ARCHIVE_SUFFIXES
from anyshift.data.decoding import is_array
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import Listing
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, format_list
from anyshift.data.readers import arrays, hub, memory
from anyshift.data.readers.dataframes import read_frame
from anyshift.data.readers.folders import read_folder
from anyshift.data.readers.manifests import read_manifest
from anyshift.data.readers.scan import is_image, scan, suffix
from anyshift.data.readers.snapshots import snapshot
from anyshift.data.unpacking import read_unpacked

Hint = Sequence[str] | None

_ADVICE = {
    **dict.fromkeys(("numbers",), "Save the sheet as CSV or .xlsx."),
    **dict.fromkeys(("rar", "7z", "gz", "zst"), "Unpack it first."),
    **dict.fromkeys(("pkl", "pickle", "pt", "pth"), "Pickles can run code; save arrays as .npz."),
    **dict.fromkeys(("xml", "h5", "mat"), "List the images in a CSV file."),
}


def read_sources(source: Any, hint: Hint) -> Iterator[Listing | ImageSet]:
    """Yield each part of `source` in order. Single images that follow each other make one part."""
    if _is_pair(source):
        yield memory.read_sequence("arrays", source[0], source[1], hint=hint)
        return
    if _is_stream(source):
        source = [snapshot(item) for item in source]
    if isinstance(source, list) and source and all(map(_is_sample, source)):
        yield memory.read_dataset(source, hint)
        return
    for loose, run in groupby(source if isinstance(source, list | tuple) else [source], _is_loose):
        if loose:
            yield memory.read_sequence("images", list(run))
            continue
        for item in run:
            if isinstance(item, list | tuple) or _is_stream(item):
                yield from read_sources(item, hint)
            else:
                yield _read_one(item, hint)


def _is_pair(source: Any) -> bool:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    images, labels = source
    many = is_array(images) or memory.is_series(images) or isinstance(images, list | tuple)
    if not (many and memory.is_labels(labels)):
        return False
    return isinstance(source, tuple) or not any(map(_is_file_or_image, labels))  # two of images


def _is_stream(source: Any) -> bool:
    """Return whether `source` can only be iterated over, as a generator or a `DataLoader` can."""
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return isinstance(source, Iterable) and not indexed and not memory.is_one_image(source)


def _is_file_or_image(item: Any) -> bool:
    return _is_file(item) or memory.is_one_image(item)


def _is_sample(item: Any) -> bool:
    """Return whether `item` is one image with its label."""
    if isinstance(item, Mapping):
        return any(key in item for key in memory.IMAGE_KEYS)
    is_two = isinstance(item, tuple) and len(item) == 2
    return is_two and memory.is_labels([item[1]]) and _is_loose(item[0])


def _is_file(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and is_image(os.fspath(item))


def _is_loose(item: Any) -> bool:
    return not Path(item).is_dir() if _is_file(item) else memory.is_one_image(item)


def _read_one(item: Any, hint: Hint) -> Listing | ImageSet:
    if isinstance(item, ImageSet | Listing):
        return item
    if isinstance(item, str | os.PathLike):
        listing = _read_path(item, hint)
        listing.group_column = item.group_column if isinstance(item, Manifest) else None
        return listing
    if memory.is_series(item):
        return memory.read_sequence("images", item)
    if memory.pandas_index(item) is not None:
        return read_frame(item, hint)
    if is_array(item):
        return memory.read_sequence("arrays", item)
    if hasattr(item, "__len__") and hasattr(item, "__getitem__") and not isinstance(item, Mapping):
        return memory.read_dataset(item, hint)
    raise UserError(
        f"Cannot read images from a {type(item).__name__}. Give a path, images, an "
        "(images, labels) pair, or a data set that has a length and can be indexed."
    )


def _read_path(source: str | os.PathLike[str], hint: Hint) -> Listing:
    manifest = source if isinstance(source, Manifest) else Manifest(source)
    text = os.fspath(manifest)
    if hub.is_hub_name(text):
        listing = _read_path(replace(manifest, path=hub.download(text)), hint)
        return replace(listing, name=hub.short_name(text))
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for `~$book.csv`)
    if not text or not os.path.exists(path):  # noqa: PTH110 (Path's raises on a closed folder)
        raise UserError(f"{text or repr(text)}: no such file or folder.")
    manifest = replace(manifest, path=path)
    if path.is_dir():
        return _read_directory(manifest, composed(path.resolve().name), str(path), hint)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return _read_archive(manifest, hint)
    match suffix(path.name):
        case "parquet":
            return _read_parquet(manifest, path.stem, [path], hint)
        case "npy":
            return arrays.read_npy(path, hint)
        case "npz":
            return read_unpacked(path, lambda folder: arrays.read_npz(path, folder, hint))
        case ending if ending in _ADVICE:
            raise UserError(f"{path}: .{ending} files are not read. {_ADVICE[ending]}")
    return read_manifest(manifest, hint)


def _read_directory(folder: Manifest, name: str, shown: str, hint: Hint) -> Listing:
    tree = scan(Path(folder))
    shards = [Path(file) for file in tree.others if suffix(file) == "parquet"]
    if tree.images:
        return read_folder(folder, name, tree, hint)
    if shards:
        return _read_parquet(folder, name, shards, hint)
    others = format_list(Path(file).name for file in tree.others)
    advice = f" To read one of its files ({others}), name that file." if others else ""
    raise UserError(f"{shown}: contains no images.{advice}")


def _read_parquet(source: Manifest, name: str, files: list[Path], hint: Hint) -> Listing:
    from anyshift.data.readers import parquet  # pyarrow is slow to import

    if files == [Path(source)] and not parquet.holds_images(files[0]):
        return read_manifest(source, hint)
    return parquet.read_parquet(source, name, files, hint)


def _read_archive(archive: Manifest, hint: Hint) -> Listing:
    path = Path(archive)

    def read(folder: Path) -> Listing:
        name = composed(Path(path.stem).stem)
        listing = _read_directory(replace(archive, path=folder), name, str(path), hint)
        paths = [file.replace(str(folder), str(path), 1) for file in listing.paths]
        marks = {file.replace(str(folder), str(path), 1): x for file, x in listing.marks.items()}
        return replace(listing, paths=paths, marks=marks, origin=str(path.resolve()))

    return read_unpacked(path, read)
