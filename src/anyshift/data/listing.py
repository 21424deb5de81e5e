"""What a reader knows of a source before any image is decoded."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Fetch = Callable[[Sequence[int]], Iterator[Any]]

# The end of a path that names one frame of a file, as `clip.mp4#t=2.5` or `scan.dcm#frame=3`.
FRAME_FRAGMENT = re.compile(r"#(t|frame)=([0-9]{1,9}(?:\.[0-9]+)?)$")


class Mark(NamedTuple):
    """A box in an image. A point is a box of no size."""

    box: tuple[float, float, float, float]
    """Left, top, right and bottom are in the pixels of the upright original."""
    place: str
    """Messages name the mark by its file and line."""


@dataclass
class Listing:
    name: str
    paths: list[str]
    labels: list[str]
    """Each input has a class name, which is empty if it is unlabelled."""
    fetch: Fetch
    """For each rising index, this yields what `decode` takes, its result, or its error."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    declared: Sequence[str] = ()
    """The source names these classes, whether or not they have images."""
    origin: str | None = None
    """This identifies the source in the cache. Without it, nothing is kept."""
    stamp: Callable[[int], str] = str
    """This gives text that identifies an input, and changes when the input does."""
    file: Callable[[int], str] | None = None
    """If the inputs are files, this gives each one's place on disk, which `paths` may not."""
    group_column: str | None = None
    """This is the user's choice, as in `Manifest`."""
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    """These are the marks of each path that has any."""
    label_error: str = ""
    """This says why the labels can be neither learnt nor scored. Predicting needs no labels."""
    fetch_originals: Fetch | None = None
    """If `fetch` yields images that it has already resized, this yields them whole."""


def file_stamp(path: str | Path) -> str:
    """Return text that changes whenever the file does."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of 200,000 files takes seconds)
    except (OSError, ValueError):
        return f"{path}:missing"
    # The change time catches a file that was replaced by a copy that kept its dates.
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def list_files(name: str, files: list[str], labels: list[str], origin: Path | None) -> Listing:
    """Make a listing of image files."""

    def stamp(index: int) -> str:
        return f"{os.path.basename(files[index])}:{file_stamp(files[index])}"  # noqa: PTH119

    return Listing(
        name,
        paths=files,
        labels=labels,
        fetch=lambda indices: (files[index] for index in indices),
        origin=str(origin.resolve()) if origin else None,
        stamp=stamp,
        file=files.__getitem__,
    )
