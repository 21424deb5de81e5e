"""The label files that lie inside a folder of images: using them, or saying why not."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.data.listing import Listing
from anyshift.data.manifest import Manifest
from anyshift.data.names import folded, format_list, split_within
from anyshift.data.readers.grids import IMAGE_ENDING
from anyshift.data.readers.manifests import LIST_SUFFIXES, TABLE_SUFFIXES, list_table, read_table
from anyshift.data.readers.scan import suffix
from anyshift.data.readers.workbooks import WORKBOOK_SUFFIXES

log = logging.getLogger(__name__)

_CSV = ("csv", "tsv")
_SUFFIXES = TABLE_SUFFIXES | LIST_SUFFIXES | {"xml", "yaml", "yml", "mat", "npy", "pkl"}
_LABEL_NAME = re.compile(r"label|annotation|ground.?truth|manifest|^_?classes$")
_TABLE_NAME = re.compile(r"metadata|train|submission")
_LABEL_HEADER = re.compile(r"(?<![^\s,;|\"])(label|class|category)(?![^\s,;|\"])")
_HEAD_BYTES = 2**16
_MOST_READ = 100


def find_label_files(name: str, others: list[str], images: list[str]) -> list[Path]:
    """Return the files that look like labels, by their name or because they name the images."""
    files = [Path(file) for file in others if suffix(file) in _SUFFIXES]
    files = [file for file in files if not file.name.startswith("~$")]  # Excel's lock files
    if not files:
        return []
    names = {folded(file.rpartition(os.sep)[2]) for file in images}
    stems = {name.rpartition(".")[0] or name for name in names}
    own = {file for file in files if folded(file.stem) in stems or folded(file.stem) in names}
    if len(own) > 1:
        log.warning(
            f"{name}: {len(own)} files that each describe one image, such as {min(own)}, are not "
            "read. If they hold its label, list the labels in one CSV file."
        )
        files = [file for file in files if file not in own]
    return [file for file in files if _looks_like_labels(file, names, stems)]


def _looks_like_labels(file: Path, names: set[str], stems: set[str]) -> bool:
    ending, stem = suffix(file.name), file.stem.lower()
    if ending in WORKBOOK_SUFFIXES or ending == "parquet" or _LABEL_NAME.search(stem):
        return True
    if ending in (*_CSV, "jsonl") and _TABLE_NAME.search(stem):
        return True
    try:
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError:
        return ending in _CSV  # reading it will give the cause
    text = folded(head.decode(json.detect_encoding(head), "ignore"))
    if ending in TABLE_SUFFIXES and len(re.findall(rf"{IMAGE_ENDING}\b", text)) > 1:
        return True  # a tool may have renamed the images, or written them as addresses
    cells = {cell.strip() for cell in re.split(r"[,;|\t\r\n\"'<>/\\=]", text)}
    words = cells | {word for cell in cells for word in (*cell.split(), cell.rpartition(" ")[0])}
    if ending in _CSV:
        return bool(words & names or words & stems or _LABEL_HEADER.search(text[:2000]))
    # In prose and settings, a number or a single word may equal an image's name by chance.
    unusual = [word for word in words & stems if not word.isdecimal()]
    return bool(words & names) or len(unusual) > 1


def apply_label_files(
    files: list[Path], options: Manifest, folder: Listing, hint: Sequence[str] | None
) -> bool:
    """Label `folder` from the files inside it, and warn of each one that is not used.

    CSV files with a known label column come first, and must agree. Other files may then label
    other images. The result says whether any file was used.
    """
    if len(files) > _MOST_READ:
        log.warning(
            f"{folder.name}: its {len(files)} label files, such as {files[0]}, are too many to "
            "read. Name the one to use."
        )
        return False
    present = set(map(os.path.normpath, folder.paths))
    plain: dict[Path, Listing] = {}
    inferred: dict[Path, Listing] = {}
    for file in files:
        try:
            if not (found := _read(replace(options, path=file), hint)):
                continue
        except UserError as error:
            log.warning(f"Passed over {error}")
            continue
        listing, is_plain = found
        if present.isdisjoint(_labels(listing)):
            log.warning(
                f"Passed over {file}: it labels none of this folder's images. Name it as the "
                "source, and say where they are with --images or --path-column."
            )
        else:
            (plain if is_plain else inferred)[file] = listing
    for file, listing in plain.items():
        _apply(listing, file, folder)
    rivals = _disagreeing(inferred, _labels(folder))
    if rivals:
        log.warning(
            f"Passed over {format_list(map(str, rivals), 10)}: another file gives the same images "
            "other labels. Name the one to use as the source."
        )
    for file, listing in inferred.items():
        if file not in rivals:
            _apply(listing, file, folder)
    return any(folder.labels)


def _read(manifest: Manifest, hint: Sequence[str] | None) -> tuple[Listing, bool] | None:
    """Read a file that nobody named, and say whether it is a CSV file with a known label column.

    The result is None if the file has no labels. An error says why its labels are not used.
    """
    ending, advice = suffix(str(manifest)), "To use it, name it as the source."
    if ending in LIST_SUFFIXES:
        raise UserError(f"{manifest}: a list inside a folder is not read. {advice}")
    if ending not in TABLE_SUFFIXES:
        raise UserError(f"{manifest}: .{ending} files are not read. List the labels in a CSV file.")
    table = read_table(manifest)
    if table.why_unlabelled:
        raise UserError(f"{manifest}: {table.why_unlabelled}")
    if not any(table.columns["label"]):
        return None
    if table.doubt:
        raise UserError(
            f"{manifest}: {table.doubt.reason}. If you have checked its labels, name it as the "
            "source, and their column with --label-column."
        )
    if not table.header and not manifest.label_column:
        raise UserError(f"{manifest}: it has no header. {advice}")
    listing = list_table(table, manifest, hint)
    labels = set(listing.labels)
    if split_within(Path(manifest).stem) == "test" and len(listing.labels) > 1 == len(labels):
        log.warning(
            f"{manifest}: every label is '{min(labels)}'. If it is a placeholder, empty it."
        )
    return listing, ending in _CSV and not table.inferred


def _labels(listing: Listing) -> dict[str, str]:
    pairs = zip(listing.paths, listing.labels, strict=True)
    return {os.path.normpath(file): label for file, label in pairs if label}


def _disagreeing(listings: dict[Path, Listing], settled: dict[str, str]) -> list[Path]:
    """Return the files that give an image a label which another row or file contradicts."""
    given = {file: {label} for file, label in settled.items()}
    for listing in listings.values():
        for file, label in zip(listing.paths, listing.labels, strict=True):
            given.setdefault(os.path.normpath(file), set()).update({label} - {""})
    disputed = {file for file, labels in given.items() if len(labels) > 1}
    return [path for path, listing in listings.items() if disputed & _labels(listing).keys()]


def _apply(manifest: Listing, path: Path, folder: Listing) -> None:
    """Copy the manifest's labels and columns to the folder's images. Missing ones are added."""
    places = {os.path.normpath(file): index for index, file in enumerate(folder.paths)}
    files = [os.path.normpath(file) for file in manifest.paths]
    log.info(f"{folder.name}: labels come from {path}")
    if split := split_within(path.stem):
        manifest.columns.setdefault("split", [split] * len(files))
    folder.label_error = folder.label_error or manifest.label_error
    for file, marks in manifest.marks.items():
        folder.marks.setdefault(file, []).extend(marks)
    for key in manifest.columns:
        folder.columns.setdefault(key, [""] * len(folder.paths))
    for row, (file, label) in enumerate(zip(files, manifest.labels, strict=True)):
        index = places.setdefault(file, len(folder.paths))
        if index == len(folder.paths):
            folder.paths.append(file)
            for values in (folder.labels, *folder.columns.values()):
                values.append("")
        if label and folder.labels[index] not in ("", label) and not manifest.label_error:
            raise UserError(
                f"{path}: gives {file} the label '{label}', but it already has the label "
                f"'{folder.labels[index]}'. Name the one manifest to use, and not its folder."
            )
        folder.labels[index] = label or folder.labels[index]
        for key, values in manifest.columns.items():
            folder.columns[key][index] = values[row]
