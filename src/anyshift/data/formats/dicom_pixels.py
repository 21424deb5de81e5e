"""The stored values of a DICOM file's frames, each read and decompressed on its own."""

import io
import struct
from typing import Any, BinaryIO

import numpy as np

from anyshift.core.errors import UserError

MAX_FRAMES = 100_000

_KEYWORDS = {0x10: "PixelData", 0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData"}
_START_OF_FRAME = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}  # JPEG's markers, and that of JPEG-LS
_END_OF_IMAGE = b"\xff\xd9"


class StoredFrames:
    """The frames of a file that stands at its pixels' element. A cut-off file is refused."""

    def __init__(self, file: BinaryIO, header: Any) -> None:
        from pydicom import uid
        from pydicom.pixels import as_pixel_options

        self._file, self._header, self._syntax = file, header, header.file_meta.TransferSyntaxUID
        self.count = max(int(header.get("NumberOfFrames") or 1), 1)
        if self.count > MAX_FRAMES:
            raise UserError(f"{self.count:,} frames are more than the limit of {MAX_FRAMES:,}")
        jpeg = uid.JPEGTransferSyntaxes + uid.JPEGLSTransferSyntaxes + uid.JPEG2000TransferSyntaxes
        self._is_jpeg = self._syntax in jpeg
        if not (self._is_jpeg or _pydicom_decodes(self._syntax)):
            is_video = self._syntax in uid.MPEGTransferSyntaxes
            advice = "export it as a video, such as MP4" if is_video else "save it uncompressed"
            raise UserError(f"cannot decode its compression ({self._syntax.name}); {advice}")
        self._options: dict[str, Any] = as_pixel_options(header, number_of_frames=self.count)
        self._options |= self._read_element()
        self._start, self._fragments = file.tell(), list[int]()
        if not self._is_whole():
            raise UserError("truncated file; copy it again")

    def read(self, index: int) -> np.ndarray:
        """Return one frame's values, as (H, W) or as RGB (H, W, 3)."""
        from pydicom.encaps import encapsulate
        from pydicom.pixels import get_decoder

        self._file.seek(self._start)
        if not self._fragments:
            return get_decoder(self._syntax).as_array(self._file, index=index, **self._options)[0]
        stream, header = self._read_stream(index), self._header
        # pydicom knows how JPEG's colours are mislabelled, but lacks most codecs and depths.
        usual_colour = header.SamplesPerPixel == 3 and header.BitsAllocated == 8
        if self._is_jpeg and not (usual_colour and _pydicom_decodes(self._syntax)):
            return _decompress(stream, header)
        options: dict[str, Any] = self._options | {"number_of_frames": 1, "extended_offsets": None}
        return get_decoder(self._syntax).as_array(encapsulate([stream]), index=0, **options)[0]

    def _read_element(self) -> dict[str, str]:
        """Move to the element's value. Its own bytes say if it has a VR, which files misstate."""
        if len(head := self._file.read(8)) < 8:
            raise UserError("truncated file, or a DICOM file that holds no image")
        (element,) = struct.unpack_from("<H" if self._syntax.is_little_endian else ">H", head, 2)
        options = {"pixel_keyword": _KEYWORDS[element]}
        if head[4:6] in (b"OB", b"OW", b"OF", b"OD", b"UN") and not self._syntax.is_implicit_VR:
            options["pixel_vr"] = head[4:6].decode()
            self._file.seek(4, io.SEEK_CUR)
        return options

    def _is_whole(self) -> bool:
        from pydicom.encaps import parse_basic_offsets, parse_fragments
        from pydicom.pixels.utils import get_expected_length

        if not self._syntax.is_encapsulated:
            size = self._file.seek(0, io.SEEK_END)
            return self._start + get_expected_length(self._header) <= size
        try:
            parse_basic_offsets(self._file)
            count, self._fragments = parse_fragments(self._file)
        except struct.error:
            return False
        if count < self.count:
            return False
        end = self._seek_fragment(-1) + self._file.tell()
        return end <= self._file.seek(0, io.SEEK_END)

    def _seek_fragment(self, index: int) -> int:
        """Move to a fragment's content, and return its length."""
        self._file.seek(self._fragments[index] + 4)
        return int.from_bytes(self._file.read(4), "little")

    def _read_stream(self, index: int) -> bytes:
        from pydicom.encaps import get_frame

        if len(self._fragments) == self.count:  # pydicom would walk all fragments for each frame
            return self._file.read(self._seek_fragment(index))
        offsets = self._options.get("extended_offsets")
        return get_frame(self._file, index, number_of_frames=self.count, extended_offsets=offsets)


def _pydicom_decodes(syntax: Any) -> bool:
    from pydicom.pixels import get_decoder

    try:
        return bool(get_decoder(syntax).is_available)
    except NotImplementedError:
        return False


def _decompress(stream: bytes, header: Any) -> np.ndarray:
    """Decode a JPEG, JPEG-LS or JPEG 2000 stream, whose depth need not be the header's."""
    import imagecodecs
    from pydicom import uid
    from pydicom.pixels import convert_color_space

    syntax, shape = header.file_meta.TransferSyntaxUID, _shape(stream)
    if shape != (header.Rows, header.Columns, header.SamplesPerPixel):
        raise UserError("damaged image (its pixels have another size than its header gives)")
    if syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(stream)
    elif _END_OF_IMAGE not in stream.rstrip(b"\0\xff")[-16:]:  # libjpeg would fill in the rest
        raise UserError("truncated file")
    elif syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(stream)
    else:
        stored = "RGB" if header.SamplesPerPixel == 3 else None  # so that nothing is converted
        values = imagecodecs.jpeg8_decode(stream, colorspace=stored, outcolorspace=stored)
    if values.ndim == 3 and values.shape != shape:
        values = np.moveaxis(values, 0, 2)
    if header.PhotometricInterpretation.startswith("YBR_FULL"):
        values = convert_color_space(values, "YBR_FULL", "RGB")
    width = max(header.BitsAllocated // 8, values.itemsize)
    values = values.astype(f"{'ui'[header.PixelRepresentation]}{width}")
    unused = 8 * width - header.BitsStored
    return (values << unused) >> unused if header.PixelRepresentation else values  # extend the sign


def _shape(stream: bytes) -> tuple[int, int, int]:
    """Return the height, width and samples that a stream would decode to."""
    if not stream.startswith(b"\xff\xd8"):
        start = stream.index(b"\xff\x4f\xff\x51") + 8  # JPEG 2000's size segment
        right, bottom, left, top, samples = struct.unpack_from(">4I16xH", stream, start)
        return bottom - top, right - left, samples
    at = 2
    while (marker := stream[at + 1]) not in _START_OF_FRAME:
        at += 1 if marker == 0xFF else 2 + int.from_bytes(stream[at + 2 : at + 4], "big")
    return struct.unpack_from(">HHB", stream, at + 5)
