"""Folders of images: flat, by class, by domain or by split."""

from collections.abc import Sequence
from pathlib import Path

from anyshift.data.listing import Listing, list_files
from anyshift.data.names import composed
from anyshift.data.readers.layout import read_layout
from anyshift.data.readers.scan import Tree


def read_folder(root: Path, name: str, tree: Tree, hint: Sequence[str] | None) -> Listing:
    places = read_layout(name, {parts: len(files) for parts, files in tree.images.items()}, hint)
    files = [file for files in tree.images.values() for file in files]
    rows = [places[parts] for parts, files in tree.images.items() for _ in files]
    listing = list_files(name, files, [row.label for row in rows], root)
    if any(place.split for place in places.values()):
        listing.columns["split"] = [row.split for row in rows]
    if any(place.domain for place in places.values()):
        listing.columns["domain"] = [row.domain for row in rows]
    parents = {
        parts[:-1]
        for parts, place in places.items()
        if parts and composed(parts[-1]) == place.label
    }
    listing.declared = [composed(parts[-1]) for parts in tree.empty if parts[:-1] in parents]
    return listing
