"""Recognising the files that Pillow does not read, without importing their libraries."""

import re
from typing import Literal

VIDEO_SUFFIXES = frozenset(
    {"mp4", "m4v", "mov", "3gp", "mkv", "webm", "avi", "wmv", "flv", "mpg", "mpeg", "mts", "m2ts"}
)
DICOM_SUFFIXES = frozenset({"dcm", "dicom"})
HEAD_BYTES = 132  # DICOM's mark follows a preamble of 128 bytes

Format = Literal["dicom", "tiff", "video"]

_SIGNATURES: dict[Format, bytes] = {
    "dicom": rb".{128}DICM",  # first, because the preamble may imitate another format
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "video": rb"....ftyp(iso|mp4|avc1|qt  |M4V|3gp)|\x1aE\xdf\xa3|RIFF....AVI ",
}
# Old DICOM files have no preamble, and start with an element of group 2 or 8.
_BARE_DICOM = re.compile(rb"[\x02\x08]\0[\0-\x20]\0|\0\x08\0[\0-\x20]")


def identify(head: bytes) -> Format | None:
    """Return the format that a file's first `HEAD_BYTES` show, if it is one of these three."""
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, head, re.S)), None)


def may_be_bare_dicom(head: bytes) -> bool:
    """Tell whether a file starts as DICOM without a preamble does. Other binary files may too."""
    return bool(_BARE_DICOM.match(head))
