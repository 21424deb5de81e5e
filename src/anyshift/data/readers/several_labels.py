"""Noticing a table that gives an image more than one label, which a classifier cannot learn."""

import os
import re
from collections.abc import Sequence

from anyshift.core.errors import UserError
from anyshift.data.imageset import ImageSet
from anyshift.data.listing import Listing
from anyshift.data.names import folded, format_list, unpadded

_LIST = re.compile(r"[^;|]\s*[;|]\s*[^;|]|^[\[({].*(,|['\"\d] +['\"\d]).*[\])}]$")
_JOINED = re.compile(r"\s*[,+&/]\s*|\s+and\s+")


def require_one_label(sources: Sequence[Listing | ImageSet]) -> None:
    """Refuse sources that give an image several labels, in one table or between them."""
    listings = [source for source in sources if isinstance(source, Listing)]
    if error := next((listing.label_error for listing in listings if listing.label_error), ""):
        raise UserError(error)
    given: dict[str, tuple[str, str]] = {}
    for listing in (listing for listing in listings if listing.file and len(listings) > 1):
        for path, label in zip(listing.paths, listing.labels, strict=True):
            file = os.path.abspath(path)  # noqa: PTH100 (a Path for each file is slow)
            first, name = given.setdefault(file, (label, listing.name)) if label else ("", "")
            if unpadded(folded(first)) != unpadded(folded(label)) and os.path.lexists(file):
                raise UserError(
                    f"{path} is labelled '{first}' in {name} and '{label}' in {listing.name}. "
                    "Keep one label for each image."
                )


def several_labels(
    name: str,
    paths: Sequence[str],
    labels: Sequence[str],
    classes: Sequence[str] | None,
    lines: Sequence[int] = (),
) -> str:
    """Return the message that refuses such a table, or nothing if each image has one label.

    Rows are named by their `lines`, or else counted from 0. A model's `classes` are single labels,
    whatever they look like.
    """

    def named(rows: Sequence[int]) -> str:
        numbers = format_list((str(lines[row] if lines else row) for row in rows), 10)
        return f"{name}, {'line' if lines else 'row'}{'s' * (len(rows) > 1)} {numbers}"

    lists = _lists(set(labels)) - set(classes or ())
    if rows := [row for row, label in enumerate(labels) if label in lists]:
        return (
            f"{named(rows)}: several labels in one cell, as in '{labels[rows[0]]}', and an image "
            "has one. Keep one. If that is one class, join its words with underscores."
        )
    by_file: dict[str, dict[str, int]] = {}
    for row, (path, label) in enumerate(zip(paths, labels, strict=True)):
        if path and label:
            by_file.setdefault(os.path.normpath(path), {}).setdefault(label, row)
    if not (disputed := {file: given for file, given in by_file.items() if len(given) > 1}):
        return ""
    file, (one, other, *_) = next(iter(disputed.items()))
    rows = [row for given in disputed.values() for row in given.values()]
    return (
        f"{named(rows)}: different labels for one image. {file} is labelled both '{one}' and "
        f"'{other}'. Keep one label for each image."
    )


def _lists(labels: set[str]) -> set[str]:
    """Return the labels that are lists of labels.

    Commas and spaces also stand within names, such as `tench, Tinca tinca`, so they separate
    labels only if each part is a label by itself.
    """
    single = set(map(folded, labels))
    found = {x for x in labels if _LIST.search(x) or _all_labels(_JOINED.split(folded(x)), single)}
    phrases = [label for label in labels if " " in label]
    spaced = {label for label in phrases if _all_labels(folded(label).split(), single)}
    # One such phrase may be chance, as `baseball bat` is beside `baseball` and `bat`.
    return found | spaced if len(spaced) > max(1, len(phrases) / 2) else found


def _all_labels(parts: list[str], labels: set[str]) -> bool:
    return len(parts) > 1 and all(parts) and labels.issuperset(parts)
