"""The everyday formats, which Pillow reads, and the turn that a camera's EXIF tag asks for."""

import struct
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image, ImageOps

from anyshift.core.errors import UserError, import_extra
from anyshift.data import colours
from anyshift.data.formats.limits import MAX_PIXELS, check_size

# Named, because some of Pillow's other plug-ins (EPS) hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def read(
    file: BinaryIO, window: colours.Window, side: int | None, max_pixels: int
) -> tuple[Image.Image, tuple[int, int]]:
    """Return the upright image and its full size. A large JPEG comes back nearer to any `side`."""
    image = _open(file)
    size: tuple[int, int] = image.size
    if image.format in ("JPEG", "MPO"):  # large photos decode many times faster at 1/2 to 1/8
        # A progressive file is held at full size even so.
        check_size(*size, max_pixels if image.info.get("progressive") else MAX_PIXELS)
        if side:
            image.draft(None, (max(4 * side, 512),) * 2)
        check_size(image.width, image.height, max_pixels)
        turn = orientation(image)
        return upright(image, turn), size[::-1] if turn > 4 else size
    check_size(*size, max_pixels)
    if image.format == "TIFF":  # it applies Pillow's limit again, unless it has its memory already
        stored = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        image.im = Image.new(image.mode, stored).im
    deep = image.format == "PNG" and image.mode[:3] == "RGB" and ";16" in str(image.tile[0][3])
    turn = orientation(image)
    image = upright(_read_deep_png(file, window) if deep else image, turn)
    return image, image.size


def orientation(image: Image.Image) -> int:
    """Load the image, and return its EXIF orientation from 1 to 8."""
    image.load()  # TIFF turns itself upright while it loads, and drops the tag
    with suppress(Exception):  # damaged metadata does not spoil the pixels
        if (turn := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(turn)
    return 1


def upright(image: Image.Image, turn: int) -> Image.Image:
    """Return the image turned as the EXIF orientation `turn` asks."""
    if turn == 1:
        return image
    # Pillow rewrites the metadata as it turns, and would fail on a damaged block.
    turned = image.copy()
    turned.info = {}
    turned.getexif()[ExifTags.Base.Orientation] = turn
    ImageOps.exif_transpose(turned, in_place=True)
    turned.info = image.info
    return turned


def _open(file: BinaryIO) -> Any:
    """Read the header through Pillow's plug-ins.

    `Image.open` would warn about a 108-megapixel photo and refuse a 200-megapixel one, by a limit
    that can only be changed for the whole process.
    """
    file.seek(0)
    head = file.read(16)
    Image.init()
    for name in _FORMATS:
        plugin, accepts = Image.OPEN[name]
        if accepts and accepts(head) is True:
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # "not my format"
                file.seek(0)
                return plugin(file, "")
    if head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS:
        file.seek(0)
        return import_extra("pillow_heif", "heic", "Reading HEIC").HeifImageFile(file)
    raise UserError("not an image in a supported format")


def _read_deep_png(file: BinaryIO, window: colours.Window) -> Image.Image:
    """Read 16-bit colour, of which Pillow keeps the top byte: 16 levels of a 12-bit camera."""
    import imagecodecs

    file.seek(0)
    values = imagecodecs.png_decode(file.read())  # (H, W, C), with any alpha last
    if values.shape[2] == 3:
        return colours.compose(values, window)
    return colours.compose(values[..., :-1], window, alpha=colours.opacity(values[..., -1]))
