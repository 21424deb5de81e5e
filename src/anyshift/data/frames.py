"""Listing each frame of a video or of a multi-frame DICOM file as an image of its own.

A frame is named like a link into its file: `clip.mp4#t=2.5` in seconds, or `scan.dcm#frame=3`.
A manifest may name single frames in the same way.
"""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from anyshift.core.errors import UserError
from anyshift.data.decoding import (
    Decoding,
    UnreadableImage,
    decode_original,
    decode_with_size,
    describe_failure,
    open_file,
)
from anyshift.data.formats import dicom, video
from anyshift.data.formats.limits import MAX_PIXELS
from anyshift.data.formats.signatures import (
    DICOM_SUFFIXES,
    HEAD_BYTES,
    VIDEO_SUFFIXES,
    identify,
    may_be_bare_dicom,
)
from anyshift.data.listing import FRAME_FRAGMENT, Listing, file_stamp
from anyshift.data.readers.scan import IMAGE_SUFFIXES, suffix

log = logging.getLogger(__name__)

Finish = Callable[[Image.Image, Decoding], Any]

_STILL_SUFFIXES = IMAGE_SUFFIXES - VIDEO_SUFFIXES - DICOM_SUFFIXES
_LONGEST_GAP = 30  # seconds of video that are decoded to reach the next frame, and not skipped


class Frame(NamedTuple):
    file: str
    unit: str
    """The unit is `t` for the seconds of a video, or `frame` for a DICOM file's numbers."""
    position: float

    @property
    def fragment(self) -> str:
        return f"#{self.unit}={self.position:.3f}".rstrip("0").rstrip(".")


def expand_frames(listing: Listing, decoding: Decoding) -> Listing:
    """Return a listing with a row for each frame, which has its file's label and columns.

    The frames of a file form one `group` unless they have one already. `listing` is not changed.
    """
    found: dict[int, Sequence[Frame | UnreadableImage]] = {}
    videos = []
    for index, file in _candidates(listing):
        kind = None
        try:
            kind = _kind(file)
            frames: Sequence[Frame | UnreadableImage] = _list_frames(
                file, kind, decoding.frame_rate
            )
        except Exception as error:  # as in the decoder
            frames = [UnreadableImage(describe_failure(error), listing.paths[index])]
        # A torch data set may name its files, and yet decode them itself.
        if frames and isinstance(next(listing.fetch([index])), str | os.PathLike):
            found[index] = frames
            if kind == "video":
                videos.append(frames)
    if not found:
        return listing
    _report_videos(listing, videos, decoding.frame_rate)
    rows = [(index, row) for index in range(len(listing.paths)) for row in found.get(index, [None])]
    columns = {key: [values[index] for index, _ in rows] for key, values in listing.columns.items()}
    groups, paths = columns.setdefault("group", [""] * len(rows)), []
    for number, (index, frame) in enumerate(rows):
        path = listing.paths[index]
        if isinstance(frame, Frame):
            whole = FRAME_FRAGMENT.sub("", path)
            groups[number], path = groups[number] or whole, whole + frame.fragment
        paths.append(path)

    def fetch(numbers: Sequence[int], finish: Finish = decode_with_size) -> Iterator[Any]:
        wanted = [rows[number] for number in numbers]
        stills = listing.fetch([index for index, frame in wanted if frame is None])
        moving = [row for _, row in wanted if isinstance(row, Frame)]
        frames = _decode_frames(moving, decoding, finish)
        for _, row in wanted:
            yield next(frames) if isinstance(row, Frame) else row or next(stills)

    def stamp(number: int) -> str:
        index, frame = rows[number]
        if isinstance(frame, Frame):
            return f"{file_stamp(frame.file)}:{Path(frame.file).name}{frame.fragment}"
        return listing.stamp(index)

    labels = [listing.labels[index] for index, _ in rows]
    return replace(
        listing,
        paths=paths,
        labels=labels,
        columns=columns,
        fetch=fetch,
        fetch_originals=partial(fetch, finish=decode_original),
        stamp=stamp,
        file=None,
    )


def _candidates(listing: Listing) -> Iterator[tuple[int, str]]:
    """Yield the index and file of each input whose name does not rule out several frames."""
    if listing.file or listing.origin is None:  # what is given from Python may include paths
        for index, path in enumerate(listing.paths):
            if suffix(path) not in _STILL_SUFFIXES:
                yield index, listing.file(index) if listing.file else path


def _kind(path: str) -> str | None:
    """Return the file's format if it can hold frames, or `missing` if there is no such file."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
        return "missing"
    with Path(path).open("rb") as file:
        head = file.read(HEAD_BYTES)
    by_name = "video" if suffix(path) in VIDEO_SUFFIXES else None
    return identify(head) or ("dicom" if may_be_bare_dicom(head) else by_name)


def _list_frames(path: str, kind: str | None, rate: float) -> Sequence[Frame]:
    """Return the frames that `path` stands for, or none if it is a single image."""
    if kind == "missing" and (named := FRAME_FRAGMENT.search(path)):
        return [Frame(path[: named.start()], named[1], float(named[2]))]
    return _probe(path, file_stamp(path), kind, rate) if kind in ("video", "dicom") else []


@lru_cache(2**14)  # a source is loaded once for each image size; the stamp notices a change
def _probe(path: str, stamp: str, kind: str, rate: float) -> Sequence[Frame]:
    with Path(path).open("rb") as file:
        if kind == "video":
            return [Frame(path, "t", time) for time in video.frame_times(file, rate)]
        count = dicom.count_frames(file)
    return [Frame(path, "frame", number) for number in range(1, count + 1)] if count > 1 else []


def _report_videos(
    listing: Listing, videos: list[Sequence[Frame | UnreadableImage]], rate: float
) -> None:
    """Log how the videos are sampled. Refuse a source that has only videos, and none readable."""
    readable = [frames for frames in videos if isinstance(frames[0], Frame)]
    others = len(listing.paths) - len(videos)
    if readable:
        log.log(
            logging.WARNING if others else logging.INFO,  # a stray clip can outnumber the photos
            f"{listing.name}: took {sum(map(len, readable))} frames from {len(readable)} "
            f"video{'s' * (len(readable) > 1)}, {rate:g} a second"
            + (f", beside {others} other images" if others else "")
            + ". To change the rate, train with --set frame_rate=N.",
        )
    elif not others:
        raise UserError(str(videos[0][0]))


def _decode_frames(frames: list[Frame], decoding: Decoding, finish: Finish) -> Iterator[Any]:
    """Decode frames in order, opening a file once for each run of frames that follow each other.

    `finish` may resize each frame here, so that full-size frames never queue up.
    """
    done = end = 0
    while done < len(frames):
        end = max(end, done + 1)
        while end < len(frames) and _follows(frames[end - 1], frames[end]):
            end += 1
        try:
            positions = (frames[at].position for at in range(done, end))
            with closing(_read_run(frames[done], positions, decoding)) as images:
                for image in images:
                    yield finish(image, decoding)
                    done += 1
        except Exception as error:  # the rest of the run gets a fresh start after a damaged frame
            yield UnreadableImage(describe_failure(error))
            done += 1


def _follows(earlier: Frame, later: Frame) -> bool:
    same_file = (earlier.file, earlier.unit) == (later.file, later.unit)
    return same_file and 0 <= later.position - earlier.position <= _LONGEST_GAP


def _read_run(
    first: Frame, positions: Iterator[float], decoding: Decoding
) -> Generator[Image.Image, None, None]:
    with open_file(Path(first.file)) as file:
        if first.unit == "t":
            yield from video.read_frames(file, positions)
        else:
            yield from dicom.read_frames(file, positions, decoding.deep_pixels, MAX_PIXELS)
