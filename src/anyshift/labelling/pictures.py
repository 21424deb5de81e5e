"""Pictures for the page, from any format that anyshift reads."""

import io
from typing import Literal

from PIL import Image

from anyshift.data import ImageSet, UnreadableImage
from anyshift.data.decoding import decode_original
from anyshift.data.sampling import content_order
from anyshift.model.model import Model
from anyshift.training.source import source_of

Size = Literal["small", "screen", "full"]

LONGEST_SIDES = {"small": 512, "screen": 2048}  # pixels
DECODED_SIDES = {"small": 128, "screen": 350, "full": None}  # as `decode_original` takes them
LOSSLESS_SIDE = 640  # a larger picture is sent as JPEG, which is quicker, until someone zooms in
EXAMPLES = 3  # of each class


def source_examples(model: Model) -> dict[str, ImageSet]:
    """Return a few source images of each class, if the source is still where it was."""
    if (source := source_of(model, model.decoding.size)) is None:
        return {}
    images = source.images(model.decoding.size)
    order = content_order(images)
    return {
        name: images.subset(order[images.labels[order] == label][:EXAMPLES])
        for label, name in enumerate(images.classes)
    }


def read_picture(images: ImageSet, row: int, size: Size) -> Image.Image:
    """Return an image from its source, in its own shape and with enough pixels for `size`."""
    if isinstance(source := next(images.undecoded([row])), UnreadableImage):
        raise source
    return decode_original(source, images.decoding, side=DECODED_SIDES[size])


def encoded(picture: Image.Image, size: Size) -> tuple[bytes, str]:
    """Return a file that a browser can show, and its media type. `picture` may be changed."""
    file = io.BytesIO()
    if size != "full":
        picture.thumbnail((LONGEST_SIDES[size],) * 2, reducing_gap=1)
    if size == "full" or max(picture.size) <= LOSSLESS_SIDE:
        picture.save(file, "PNG", compress_level=1, icc_profile=None)
        return file.getvalue(), "image/png"
    picture.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue(), "image/jpeg"
