"""Video through PyAV. A clip is streamed, so only a few of its frames are ever in memory."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from PIL import Image

from anyshift.core.errors import UserError, import_extra
from anyshift.data.formats import hdr
from anyshift.data.formats.limits import MAX_PIXELS, check_size

# Named, because FFmpeg's playlist formats would open other files and addresses.
_CONTAINERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,mpegvideo"
_ROUNDING = 0.000_501  # frames are named to the millisecond
_SLACK_SECONDS = 1.0


def frame_times(file: BinaryIO, rate: float) -> list[float]:
    """Return the time in seconds of the first frame in each 1/`rate` s. Nothing is decoded.

    If the clip ends before its header says, a last time stands for the part that is missing.
    """
    with _open(file) as (container, stream):
        times, end = [], 0.0
        for packet in container.demux():
            if packet.pts is None or packet.is_discard:
                continue
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == stream.index:
                times.append(_seconds(packet.pts, stream))
        promised = (container.duration or 0) / 1e6
    if not times:
        raise UserError("a video that holds no frames")
    firsts: dict[int, float] = {}
    for time in sorted(times):  # packets come in the order of decoding
        firsts.setdefault(math.floor((time + _ROUNDING) * rate), round(max(time, 0), 3))
    cut_off = promised > end + _SLACK_SECONDS
    return [*firsts.values(), *([round(promised, 3)] if cut_off else [])]


def read_frames(file: BinaryIO, times: Iterator[float]) -> Iterator[Image.Image]:
    """Yield the first frame at or after each of the rising `times`, upright."""
    with _open(file) as (container, stream):
        # Frame threads stay off: closing them can deadlock once a library hooks into av's log.
        # MPEG streams have no index, and a seek in them may land too late.
        if (time := next(times)) > _SLACK_SECONDS and not container.format.name.startswith("mpeg"):
            offset = int((time - _SLACK_SECONDS) / stream.time_base)
            container.seek((stream.start_time or 0) + offset, stream=stream)
        for frame in container.decode(stream):
            while frame.pts is not None and _seconds(frame.pts, stream) > time - _ROUNDING:
                yield _upright(_to_srgb(frame), frame)
                if (time := next(times, math.inf)) == math.inf:
                    return
    raise UserError("the video ends before this time, and may be truncated")


def _to_srgb(frame: Any) -> Image.Image:
    if frame.color_trc not in (hdr.PQ, hdr.HLG) and frame.color_primaries != hdr.BT2020:
        return frame.to_image()
    signal = frame.to_ndarray(format="rgb48le")
    return Image.fromarray(hdr.to_srgb(signal, frame.color_trc, frame.color_primaries))


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    """Apply the frame's display matrix, which may mirror as well as turn."""
    from av.sidedata.sidedata import SideDataContainer  # `frame.side_data` keeps frames in memory

    try:
        matrix = SideDataContainer(frame)["DISPLAYMATRIX"]  # type: ignore[call-arg]
    except (KeyError, ValueError):  # there is none, or PyAV does not know some other side data
        return image.rotate(frame.rotation, expand=True)
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if a * d < b * c:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


@contextmanager
def _open(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its main video stream."""
    av = import_extra("av", "video", "Reading video")
    allowed = {"format_whitelist": _CONTAINERS}
    file.seek(0)
    try:
        with av.open(file, "r", container_options=allowed, metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UserError("holds no video in a supported codec")
            check_size(stream.codec_context.width, stream.codec_context.height, MAX_PIXELS)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # frames may grow
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"damaged or unsupported video ({error.strerror})") from error


def _seconds(timestamp: int, stream: Any) -> float:
    return float((timestamp - (stream.start_time or 0)) * stream.time_base)
