"""The one decoder: any picture to upright, opaque, square 8-bit RGB."""

import io
import warnings
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import Image, UnidentifiedImageError
from pydantic import Field, field_validator

from anyshift.core.errors import UserError, import_extra
from anyshift.core.settings import Settings
from anyshift.data import colours

MAX_PIXELS = 300_000_000

# Pillow's own limit warns about a 108-megapixel photo and refuses a 200-megapixel one.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Named, because some of Pillow's other plug-ins (EPS) hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} megapixels"
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Decoding(Settings):
    """How a picture becomes a model's input. Stored with the model."""

    size: int = Field(ge=1, le=4096)
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    resize: Literal["squash"] = "squash"
    """The whole picture is scaled to a square. Nothing is cropped."""
    deep_pixels: Literal["stretch"] | tuple[float, float] = "stretch"
    """Which 16-bit or float values become 0 and 255: each picture's extremes, or a fixed pair."""

    @field_validator("deep_pixels")
    @classmethod
    def _rising(cls, value: Any) -> Any:
        if value != "stretch" and value[0] >= value[1]:
            raise ValueError("the black level must be below the white level")
        return value


class UnreadableImage(UserError):
    """One image cannot be decoded. `cause` is the reason without the image's name."""

    def __init__(self, cause: str, name: str = "image") -> None:
        super().__init__(f"{name}: {cause}.")
        self.cause = cause


def decode(image: Any, decoding: Decoding) -> np.ndarray:
    """File contents, a path, a PIL image, an array or a tensor as uint8 (size, size, 3)."""
    return decode_with_size(image, decoding)[0]


def decode_with_size(image: Any, decoding: Decoding) -> tuple[np.ndarray, tuple[int, int]]:
    """As `decode`, with the upright width and height before resizing."""
    try:
        if isinstance(image, str | Path):
            with _open_file(Path(image)) as file:
                return _decode_file(file, decoding)
        if isinstance(image, bytes | bytearray | memoryview):
            return _decode_file(io.BytesIO(image), decoding)
        if not isinstance(image, Image.Image):
            image = colours.from_array(as_array(image), decoding.deep_pixels)
        return _finish(image, _orientation(image), image.size, decoding)
    except Exception as error:  # damaged files raise nearly every type from inside the codecs
        name = str(image) if isinstance(image, str | Path) else "image"
        raise UnreadableImage(_cause(error), name) from error


def as_array(values: Any) -> np.ndarray:
    """An array from an array, a list or a torch tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.asanyarray(values)


def _open_file(path: Path) -> BinaryIO:
    if path.is_file():
        return path.open("rb")
    if path.exists():  # opening a pipe would wait for ever
        raise UnreadableImage("not a file")
    raise UnreadableImage("broken link" if path.is_symlink() else "no such file")


def _decode_file(file: BinaryIO, decoding: Decoding) -> tuple[np.ndarray, tuple[int, int]]:
    head = file.read(12)
    if not head:
        raise UnreadableImage("empty file")
    heic = head[4:8] == b"ftyp" and head[8:] in _HEIC_BRANDS
    image: Image.Image
    try:
        image = Image.open(file, formats=_heic_formats() if heic else _FORMATS)
    except UnidentifiedImageError:
        if not (size_of_tiff := colours.float_tiff_size(file)):
            raise
        _check_size(*size_of_tiff)
        image = colours.read_deep_colour(file, decoding.deep_pixels)
    size = image.size
    _check_size(*size)
    if colours.is_deep_colour(image):
        orientation = 1 if image.format == "TIFF" else _orientation(image)
        image = colours.read_deep_colour(file, decoding.deep_pixels)
        return _finish(image, orientation, image.size, decoding)
    if image.format in ("JPEG", "MPO"):  # large photos decode many times faster at 1/2 to 1/8
        image.draft(None, (max(4 * decoding.size, 512),) * 2)
        return _finish(image, _orientation(image), size, decoding)
    orientation = _orientation(image)
    return _finish(image, orientation, image.size, decoding)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{width}x{height} is {_TOO_LARGE}")


@cache
def _heic_formats() -> tuple[str, ...]:
    import_extra("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
    return ("AVIF", "HEIF")


def _orientation(image: Image.Image) -> int:
    image.load()  # TIFF turns itself upright while it loads, and drops the tag
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except Exception:  # damaged metadata does not spoil the pixels
        return 1


def _finish(
    image: Image.Image, orientation: int, size: tuple[int, int], decoding: Decoding
) -> tuple[np.ndarray, tuple[int, int]]:
    image = colours.to_rgb_or_grey(image, decoding.deep_pixels)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
        size = size[::-1] if orientation > 4 else size
    image = image.resize((decoding.size,) * 2, Image.Resampling[decoding.interpolation.upper()])
    return np.array(image if image.mode == "RGB" else image.convert("RGB")), size


def _cause(error: Exception) -> str:
    if isinstance(error, UnreadableImage):
        return error.cause
    if isinstance(error, UserError):
        return str(error).rstrip(".")
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a supported format"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, MemoryError):
        return "too large for the free memory"
    if "truncated" in str(error).lower():
        return "truncated file"
    return f"damaged image ({error})"
