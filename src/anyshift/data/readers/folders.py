"""Folders of images: flat, by class, by domain or by split, or labelled by files inside them."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from anyshift.data.listing import Listing, list_files
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, format_list, natural
from anyshift.data.readers.label_files import apply_label_files, find_label_files
from anyshift.data.readers.layout import doubt_classes, read_layout
from anyshift.data.readers.masks import without_masks
from anyshift.data.readers.scan import Tree

log = logging.getLogger(__name__)

_HUB_METADATA = ("metadata.jsonl", "metadata.parquet")


def read_folder(
    source: os.PathLike[str], name: str, tree: Tree, hint: Sequence[str] | None
) -> Listing:
    """List a folder's images. Class folders give the labels, or else the label files inside."""
    manifest = source if isinstance(source, Manifest) else Manifest(source)
    images = without_masks(name, tree.images)
    places = read_layout(name, {parts: len(files) for parts, files in images.items()}, hint)
    files = [file for files in images.values() for file in files]
    rows = [places[parts] for parts, files in images.items() for _ in files]
    listing = list_files(name, files, [""] * len(files), Path(source))
    if any(place.split for place in places.values()):
        listing.columns["split"] = [row.split for row in rows]
    if any(place.domain for place in places.values()):
        listing.columns["domain"] = [row.domain for row in rows]

    classes = natural(place.label for place in places.values() if place.label)
    doubt = doubt_classes(classes, hint)
    label_files = find_label_files(name, tree.others, files)
    # Hugging Face cuts a large folder into `000`, `001` and so on, beside its metadata.
    sharded = all(label.isdecimal() and len(label) > 2 for label in classes) and any(
        file.name in _HUB_METADATA for file in label_files
    )
    chosen = ["label"] * bool(manifest.label_column) + list(manifest.optional_columns)
    if len(classes) < 2 or doubt or sharded or chosen:
        if apply_label_files(label_files, manifest, listing, hint):
            if len(classes) > 1 and not chosen:
                log.warning(
                    f"{name}: its label files are used, and the folders {format_list(classes)} "
                    "are not read as classes. To read them so, move the label files out."
                )
            return listing
    elif label_files:
        log.warning(
            f"{name}: labels come from folder names, and not from "
            f"{format_list(map(str, label_files), 10)}. To use such a file, name it as the "
            "source, or name its column of labels with --label-column."
        )
    for role in chosen:
        log.warning(f"{name}: no label file in it was used, so --{role}-column has no effect.")
    if doubt:
        log.warning(f"{name}: {doubt}")
    listing.labels = [row.label for row in rows]
    class_folders = [parts for parts, place in places.items() if parts and place.label]
    parents = {parts[:-1] for parts in class_folders if composed(parts[-1]) == places[parts].label}
    listing.declared = [composed(parts[-1]) for parts in tree.empty if parts[:-1] in parents]
    return listing
