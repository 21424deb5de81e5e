"""Every pixel format to opaque 8-bit colour or grey."""

import io
from typing import BinaryIO, Literal

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

from anyshift.core.errors import UserError

Window = Literal["stretch"] | tuple[float, float]

_CHANNELS = (1, 2, 3, 4)
_FLOAT = 3  # TIFF's code for the sample format


def to_rgb_or_grey(image: Image.Image, window: Window) -> Image.Image:
    """`image` in mode RGB or L, with any transparency laid on white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _to_8_bits(values, window)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _through_profile(image)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def from_array(array: np.ndarray, window: Window) -> Image.Image:
    """An image from (H, W), (H, W, C) or (C, H, W) numbers.

    Floats within 0..1 and other numbers within 0..255 are ordinary pixels. Anything else, and
    uint16 always, follows the deep-pixel rule.
    """
    if array.dtype.kind not in "buif":
        raise UserError("not an image or an array of numbers")
    if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in _CHANNELS or not array.size:
        raise UserError(f"shape {array.shape} is not (H, W), (H, W, C) or (C, H, W) with C up to 4")
    if array.dtype == np.uint8:
        return _as_image(array)
    if array.dtype != np.uint16 and array.min() >= 0 and array.max() <= 255:
        unit = array.dtype.kind in "bf" and array.max() <= 1.001  # resizing may overshoot 1
        return _as_image(_to_8_bits(array, (0, 1 if unit else 255)))
    return _from_deep(array, window)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow would cut this unloaded file's channels to their top 8 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(tiff.BITSPERSAMPLE, (8,))) > 8  # type: ignore[attr-defined]
    return image.format == "PNG" and ";16" in str(image.tile[0][3])  # type: ignore[attr-defined]


def float_tiff_size(file: BinaryIO) -> tuple[int, int] | None:
    """Width and height if this is a float TIFF. Pillow opens only 32-bit grey ones."""
    file.seek(0)
    if (head := file.read(8))[:4] not in (b"II*\0", b"MM\0*"):
        return None
    tags = tiff.ImageFileDirectory_v2(head)
    file.seek(tags.next)
    tags.load(file)
    is_float = _FLOAT in tags.get(tiff.SAMPLEFORMAT, ())
    return (tags[tiff.IMAGEWIDTH], tags[tiff.IMAGELENGTH]) if is_float else None


def read_deep_colour(file: BinaryIO, window: Window) -> Image.Image:
    """A file of 16-bit colour or of floats. Pillow would leave 12-bit colour 16 levels."""
    import cv2

    file.seek(0)
    array = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if array is None:
        raise UserError("damaged image")
    channels = [2, 1, 0, 3][: array.shape[2]] if array.ndim == 3 else None  # OpenCV's order is BGRA
    return _from_deep(array[..., channels], window)


def _from_deep(array: np.ndarray, window: Window) -> Image.Image:
    if array.shape[2] in (1, 3):
        return _as_image(_to_8_bits(array, window))
    colour, alpha = array[..., :-1], array[..., -1:]
    alpha = _to_8_bits(alpha, (0, _nominal_white(alpha)))
    colour = np.where(alpha > 0, colour, np.float32("nan"))  # hidden junk must not set the range
    return _as_image(np.concatenate([_to_8_bits(colour, window), alpha], axis=2))


def _as_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(array[..., 0] if array.shape[2] == 1 else array))


def _nominal_white(values: np.ndarray) -> float:
    return 1 if values.dtype.kind == "f" and not (values > 1).any() else 65535


def _to_8_bits(values: np.ndarray, window: Window) -> np.ndarray:
    if window == "stretch":
        known = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        low, high = (float(known.min()), float(known.max())) if known.size else (0, 0)
        window = (low, high) if low < high else (0, _nominal_white(values))
    scaled = np.subtract(values, window[0], dtype=np.result_type(values, np.float32))
    scaled *= 255 / (window[1] - window[0])
    np.nan_to_num(scaled, copy=False)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        converted = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        converted = None
    return converted or image.convert("RGB")
