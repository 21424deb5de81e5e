"""DICOM through pydicom, shown as a viewer shows it: rescaled, windowed and the right way round."""

import io
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from anyshift.core.errors import UserError, import_extra
from anyshift.data import colours
from anyshift.data.formats.dicom_pixels import StoredFrames
from anyshift.data.formats.limits import MAX_PIXELS, check_size

_FEW_LEVELS = 16  # a window or table that leaves no more grey levels may not suit its pixels


def count_frames(file: BinaryIO) -> int:
    """Return the number of frames. None of them is decoded."""
    return _open(file, MAX_PIXELS)[1].count


def read_frames(
    file: BinaryIO, numbers: Iterable[float], window: colours.Window, max_pixels: int
) -> Iterator[Image.Image]:
    """Yield the frames with these numbers, which start at 1. Only those frames are read."""
    header, frames = _open(file, max_pixels)
    for number in map(int, numbers):
        if not 1 <= number <= frames.count:
            raise UserError(f"the file's frames are numbered from 1 to {frames.count}")
        yield _to_image(frames.read(number - 1), header, number - 1, window)


def _open(file: BinaryIO, max_pixels: int) -> tuple[Any, StoredFrames]:
    """Return the elements before the pixels, and the frames."""
    pydicom = import_extra("pydicom", "dicom", "Reading DICOM")
    uid = pydicom.uid
    file.seek(0)
    pydicom.filereader.read_preamble(file, force=True)
    meta = pydicom.filereader.read_dataset(
        file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != 2
    )
    syntax = meta.get("TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom inflates without a limit
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), 4 * max_pixels)
        file, syntax = io.BytesIO(inflated), None
    file.seek(0)
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if not syntax:
        implicit, little_endian = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    if not header.get("Rows"):
        raise UserError("a DICOM file that holds no image")
    check_size(header.Columns, header.Rows, max_pixels, header.get("SamplesPerPixel") or 1)
    return header, StoredFrames(file, header)


def _to_image(values: np.ndarray, header: Any, index: int, window: colours.Window) -> Image.Image:
    from pydicom.pixels import apply_color_lut

    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, header)[..., :3]
        return colours.compose(values, (0, 255 if values.max() <= 255 else 65535))
    byte_range = (0, 2 ** min(header.get("BitsStored") or 8, 8) - 1)
    if values.ndim == 3:
        return colours.compose(values, byte_range if values.dtype == np.uint8 else window)
    missing = _padding(values, header)
    invert = (
        header.PhotometricInterpretation == "MONOCHROME1"
        or header.get("PresentationLUTShape") == "INVERSE"
    )

    def show(values: np.ndarray, window: colours.Window) -> Image.Image:
        return colours.compose(values[..., None], window, missing=missing, invert=invert)

    rescale = _for_frame(header, index, "PixelValueTransformationSequence")
    slope, intercept = rescale.get("RescaleSlope"), rescale.get("RescaleIntercept")
    if tables := rescale.get("ModalityLUTSequence"):
        values, byte_range = _look_up(values, tables[0])[0], (0, 255)
    elif slope not in (None, 1) or intercept:
        values = values * float(slope or 1) + float(intercept or 0)
    if values.dtype != np.uint8 and window != "stretch":  # a fixed range overrides the file's own
        return show(values, window)
    plain = show(values, byte_range if values.dtype == np.uint8 else window)
    for display in _displays(values, _for_frame(header, index, "FrameVOILUTSequence")):
        levels = _levels(image := show(*display))
        if levels > _FEW_LEVELS or 2 * levels > _levels(plain):
            return image
    return plain


def _levels(image: Image.Image) -> int:
    return int(np.count_nonzero(image.histogram()))


def _padding(values: np.ndarray, header: Any) -> np.ndarray | None:
    """Mark the values that are no part of the picture, as outside a CT scanner's circle."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(values.dtype.str[1:], "")
    ends = [header.get(f"{prefix}PixelPadding{end}") for end in ("Value", "RangeLimit")]
    if not (ends := [end for end in ends if isinstance(end, int | float)]):
        return None
    if values.dtype.kind == "i":
        ends = list(map(_signed, ends))
    return ((values >= min(ends)) & (values <= max(ends)))[..., None]


def _signed(number: Any) -> Any:
    """Return the negative number that a file has stored as an unsigned one of 16 bits."""
    return number - 2**16 if number >= 2**15 else number


def _for_frame(header: Any, index: int, sequence: str) -> Any:
    """Return the elements that apply to a frame. Enhanced files keep them in functional groups."""
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    for group in (*own, *(header.get("SharedFunctionalGroupsSequence") or [])):
        if group.get(sequence):
            return group.get(sequence)[0]
    return header


def _displays(values: np.ndarray, elements: Any) -> Iterator[tuple[np.ndarray, colours.Window]]:
    """Yield the values after the file's first table, then after its first window, with a range."""
    from pydicom import Dataset
    from pydicom.pixels import apply_windowing

    if tables := elements.get("VOILUTSequence"):
        yield _look_up(values, tables[0])
    centre, width = (np.ravel(elements.get(key))[0] for key in ("WindowCenter", "WindowWidth"))
    if centre is None or not width or width < 0:
        return
    # pydicom windows onto the range of the stored values, so it is shown an 8-bit file.
    display = Dataset()
    display.PhotometricInterpretation = "MONOCHROME2"
    display.BitsStored, display.PixelRepresentation = 8, 0
    display.WindowCenter, display.WindowWidth = float(centre), float(width)
    usual = "LINEAR" if width > 1 else "LINEAR_EXACT"
    display.VOILUTFunction = elements.get("VOILUTFunction") or usual
    yield apply_windowing(values, display), (0, 255)


def _look_up(values: np.ndarray, table: Any) -> tuple[np.ndarray, colours.Window]:
    """Apply a look-up table, and return its range. pydicom's own index overflows at 8 bits."""
    count, first, bits = table.LUTDescriptor
    count, entries = count % 2**16 or 2**16, table.LUTData
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, ">u2" if table.original_encoding[1] is False else "<u2")
    entries = np.ravel(entries).astype("<u2")
    if len(entries) < count and bits <= 8:  # two entries share a word
        entries = entries.view(np.uint8)
    entries, bits = entries[:count], max(bits, int(entries.max()).bit_length())
    places = values.astype(np.int64) - (_signed(first) if values.min() < 0 else first)
    return entries.astype("u1" if bits <= 8 else "u2").take(places, mode="clip"), (0, 2**bits - 1)
