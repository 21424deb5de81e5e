"""Pictures for the page, from any format that anyshift reads."""

import io
import threading
from collections.abc import Sequence

import numpy as np
from PIL import Image

from anyshift.data import Decoding, ImageSet, UnreadableImage, load_images
from anyshift.data.decoding import Decoded, decode_with_size
from anyshift.data.frames import expand_frames
from anyshift.data.listing import Listing
from anyshift.data.sampling import content_order
from anyshift.model.model import Model
from anyshift.training.source import source_of

LARGEST, FRAME_SIDE = 2048, 1024  # pixels on the longer side, of a picture and of a video's frame
LOSSLESS_SIDE = 640  # a larger picture is sent as JPEG, which is quicker
EXAMPLES = 3  # of each class


class Originals:
    """The images of some sources at the model's size, and each one's picture at its own."""

    def __init__(self, parts: Sequence[Listing | ImageSet], model: Model, strict: bool) -> None:
        self.images = load_images(list(parts), model.decoding, strict=strict)
        large = self._at(FRAME_SIDE)
        self._parts = [expand_frames(p, large) if isinstance(p, Listing) else p for p in parts]
        sizes = [len(part.paths) + len(getattr(part, "skipped", ())) for part in self._parts]
        self._starts = np.cumsum([0, *sizes])
        self._reading = threading.Lock()  # a source's reader need not be safe across threads

    def picture(self, row: int) -> Image.Image:
        """Return an image in its own shape. If its file is gone, that is what the model saw."""
        position, record = self.images.positions[row], self.images.records[row]
        number = int(self._starts.searchsorted(position, "right")) - 1
        shape = np.array([record["width"], record["height"]], float)
        width, height = np.ceil(shape * min(1, LARGEST / shape.max())).astype(int).tolist()
        pixels = self.images.pixels(row)[0]
        if isinstance(part := self._parts[number], Listing):
            try:
                with self._reading:
                    found = next(part.fetch([int(position - self._starts[number])]))
                    if not isinstance(found, Decoded):
                        found = decode_with_size(found, self._at(max(width, height)))
                pixels = found.pixels
            except (UnreadableImage, OSError):
                pass
        return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)

    def _at(self, size: int) -> Decoding:
        return self.images.decoding.model_copy(update={"size": size})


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


def encoded(picture: Image.Image) -> tuple[bytes, str]:
    """Return a file that a browser can show, and its media type."""
    file = io.BytesIO()
    if max(picture.size) <= LOSSLESS_SIDE:
        picture.save(file, "PNG", compress_level=1)
        return file.getvalue(), "image/png"
    picture.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue(), "image/jpeg"
