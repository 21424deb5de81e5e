"""The one decoder, which turns any picture into upright, opaque, square 8-bit RGB."""

import io
import re
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.data import colours
from anyshift.data.formats import dicom, pillow
from anyshift.data.formats.limits import MAX_PIXELS
from anyshift.data.formats.signatures import HEAD_BYTES, identify, may_be_bare_dicom
from anyshift.data.tiles import too_many_tiles


def _parse_bands(value: Any) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not re.fullmatch(r"[1-9][0-9]*(, *[1-9][0-9]*){2}", text):
        raise ValueError("name three bands, numbered from 1, as in 4,3,2")
    return text.replace(" ", "").split(",")


def _parse_region(value: Any) -> list[int]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not re.fullmatch(r"[0-9]+(, *[0-9]+){3}", text):
        raise ValueError("give left, top, right and bottom in whole pixels, as in 0,200,1024,640")
    left, top, right, bottom = edges = [int(part) for part in text.split(",")]
    if left >= right or top >= bottom:
        raise ValueError("the order is left, top, right, bottom, counted from the top left corner")
    return edges


Box = tuple[int, int, int, int]  # left, top, right and bottom
Region = Annotated[Box, BeforeValidator(_parse_region)]
Bands = Annotated[tuple[int, int, int], BeforeValidator(_parse_bands)]
FrameRate = Annotated[float, Field(gt=0, le=1000)]


class Decoding(Settings):
    """How a picture becomes a model's input. These settings are stored with the model."""

    size: int = Field(ge=1, le=4096)
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    resize: Literal["squash"] | tuple[PositiveInt, PositiveInt] = "squash"
    """The picture or its `region` is scaled to a square, or to the height and width of a wrapped
    network, whose pixels are then repeated to fill the square of its longer side."""
    deep_pixels: Literal["stretch"] | tuple[float, float] = "stretch"
    """Which 16-bit or float values become 0 and 255: each picture's extremes, or a fixed pair."""
    bands: Bands | None = None
    """Which bands, numbered from 1, become red, green and blue when there are more than three."""
    frame_rate: FrameRate = 1.0
    """How many frames are taken from each second of a video."""
    region: Region | None = Field(None, exclude_if=lambda region: region is None)
    """The only part of each upright picture that is read, in its own pixels."""
    tile: int | None = Field(None, ge=1, exclude_if=lambda tile: tile is None)
    """For a patch head, the picture is also cut into tiles of about so many of its own pixels."""

    @field_validator("deep_pixels")
    @classmethod
    def _rising(cls, value: Any) -> Any:
        if value != "stretch" and value[0] >= value[1]:
            raise ValueError("the black level must be below the white level")
        return value


class Decoded(NamedTuple):
    pixels: np.ndarray
    """The pixels are uint8 of shape (size, size, 3)."""
    original_size: tuple[int, int]
    """The upright image had this width and height before it was resized."""


class UnreadableImage(UserError):
    """One image cannot be decoded. `cause` is the reason without the image's name."""

    def __init__(self, cause: str, name: str = "image") -> None:
        super().__init__(f"{name}: {cause}.")
        self.cause = cause


def decode(image: Any, decoding: Decoding, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Decode file contents, a path, a PIL image, an array or a tensor to uint8 (size, size, 3).

    A file that would decode to more than `max_pixels` is refused from its header.
    """
    return decode_with_size(image, decoding, max_pixels).pixels


def decode_with_size(image: Any, decoding: Decoding, max_pixels: int = MAX_PIXELS) -> Decoded:
    """Decode as `decode` does, and keep the image's original size."""
    # A large JPEG decodes much faster at a reduced size, but a region needs its pixels in place.
    picture, size = _read(image, decoding, max_pixels, None if decoding.region else decoding.size)
    resampling = Image.Resampling[decoding.interpolation.upper()]
    picture = in_region(picture, decoding)
    if decoding.resize != "squash" and max(decoding.resize) == decoding.size:
        picture = picture.resize(decoding.resize[::-1], resampling)
        resampling = Image.Resampling.NEAREST
    square = picture.resize((decoding.size,) * 2, resampling)
    return Decoded(np.array(square if square.mode == "RGB" else square.convert("RGB")), size)


def decode_original(
    image: Any, decoding: Decoding, max_pixels: int = MAX_PIXELS, side: int | None = None
) -> Image.Image:
    """Decode as `decode` does, but to the whole upright RGB picture at its own size.

    With a `side`, a large JPEG is reduced, which is quicker, to no less than four times that.
    """
    return _read(image, decoding, max_pixels, side)[0].convert("RGB")


def in_region(picture: Image.Image, decoding: Decoding) -> Image.Image:
    return picture.crop(decoding.region) if decoding.region else picture


def _read(
    image: Any, decoding: Decoding, max_pixels: int, side: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    """Return an opaque RGB or grey picture, perhaps reduced towards `side`, and its full size."""
    try:
        if isinstance(image, str | Path | bytes | bytearray | memoryview):
            named = isinstance(image, str | Path)
            with open_file(Path(image)) if named else io.BytesIO(image) as file:  # type: ignore[arg-type]
                picture, size = _read_file(file, decoding, max_pixels, side)
        else:
            if isinstance(image, Image.Image):
                picture = pillow.upright(image, pillow.orientation(image))
            else:
                picture = colours.from_array(as_array(image), decoding.deep_pixels, decoding.bands)
            size = picture.size
        if (region := decoding.region) and (region[2] > size[0] or region[3] > size[1]):
            raise UnreadableImage(
                f"its {size[0]} x {size[1]} pixels do not hold the region "
                + ",".join(map(str, region))
            )
        if decoding.tile and not region and (cause := too_many_tiles(size, decoding.tile)):
            raise UnreadableImage(cause)
        return colours.to_rgb_or_grey(picture, decoding.deep_pixels), size
    except Exception as error:  # damaged files raise nearly every type from inside the codecs
        name = str(image) if isinstance(image, str | Path) else "image"
        raise UnreadableImage(describe_failure(error), name) from error


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "shape"))


def as_array(values: Any) -> np.ndarray:
    """Make an array from an array, a list or a torch tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.asanyarray(values)


def open_file(path: Path) -> BinaryIO:
    """Open a regular file for reading, or raise `UnreadableImage`."""
    if path.is_file():
        return path.open("rb")
    if path.exists():  # opening a pipe would wait for ever
        raise UnreadableImage("not a file")
    raise UnreadableImage("broken link" if path.is_symlink() else "no such file")


def _read_file(
    file: BinaryIO, decoding: Decoding, max_pixels: int, side: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    head, window = file.read(HEAD_BYTES), decoding.deep_pixels
    if not head:
        raise UnreadableImage("empty file")
    kind = identify(head)
    if kind == "video":
        raise UnreadableImage("a video, not a picture; give it as a file such as clip.mp4")
    if kind == "dicom" or may_be_bare_dicom(head):
        first = next(dicom.read_frames(file, [1], window, max_pixels))
        return first, first.size
    if kind == "tiff":
        from anyshift.data.formats import tiff  # tifffile is slow to import

        if (image := tiff.read(file, window, decoding.bands, max_pixels)) is not None:
            return image, image.size
    return pillow.read(file, window, side, max_pixels)


def describe_failure(error: Exception) -> str:
    """Say why a file could not be decoded, in words that follow its name."""
    if isinstance(error, UnreadableImage):
        return error.cause
    if isinstance(error, UserError):
        return str(error).rstrip(".")
    if isinstance(error, Image.DecompressionBombError):  # WebP and GIF check for themselves
        return f"more than Pillow's limit of {(Image.MAX_IMAGE_PIXELS or 0) / 5e5:.0f} megapixels"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if isinstance(error, MemoryError):
        return "too large for the free memory"
    if "truncated" in str(error).lower():
        return "truncated file"
    return f"damaged image ({error})"
