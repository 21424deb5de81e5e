"""Reading a large or long image as square tiles, at a fixed scale and without losing its shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MOST_TILES = 64  # of a typical source image, at any scale that training tries
MOST_TILES_READ = 256  # of any image; a larger one is refused
# A side that is at most a quarter of a tile too long is squeezed, instead of taking another tile.
SQUEEZE = 4
LARGEST_SCALE = 1.1  # enlarging an image further shows nothing new


class Axis(NamedTuple):
    """How one side of an image is tiled. The tiles are evenly spaced, and may overlap."""

    length: int  # after scaling
    tiles: int

    @classmethod
    def of(cls, pixels: int, span: int, side: int) -> "Axis":
        """`span` of the original's `pixels` become the `side` of one tile."""
        tiles = max(1, -((span - SQUEEZE * pixels) // (SQUEEZE * span)))
        return cls(min(max(pixels * side // span, side), tiles * side), tiles)

    def starts(self, side: int) -> np.ndarray:
        return np.arange(self.tiles) * (self.length - side) // max(self.tiles - 1, 1)

    def centres(self, side: int, patches: int) -> np.ndarray:
        """Return the centre of each patch of each tile, as a share of the length."""
        offsets = (np.arange(patches) + 0.5) * side / patches
        return (self.starts(side)[:, None] + offsets).ravel() / self.length


def tile_count(size: Any, span: int) -> int:
    """Return how many tiles cover an image of this width and height."""
    width, height = (Axis.of(int(pixels), span, 1).tiles for pixels in size)
    return width * height


def too_many_tiles(size: Any, span: int) -> str | None:
    """Return why an image of this width and height is refused, if it is."""
    if (count := tile_count(size, span)) <= MOST_TILES_READ:
        return None
    return (
        f"{size[0]} x {size[1]} pixels, which would take {count} tiles of {span} px where the "
        f"limit is {MOST_TILES_READ}"
    )


def cut_tiles(image: Image.Image, span: int, side: int) -> np.ndarray:
    """Return an RGB image as uint8 `(rows, columns, side, side, 3)`."""
    across, down = (Axis.of(pixels, span, side) for pixels in image.size)
    scaled = np.asarray(image.resize((across.length, down.length), Image.Resampling.BILINEAR))
    lefts, tops = across.starts(side), down.starts(side)
    return np.array([[scaled[y : y + side, x : x + side] for x in lefts] for y in tops])


def spans(size: Any, side: int) -> Iterator[int]:
    """Yield the spans that are worth trying on images of this size, each half the one before."""
    span = int(min(size))
    while tile_count(size, span) > MOST_TILES:
        span += 1 + span // 8
    yield span
    while (span := -(-span // 2)) * LARGEST_SCALE >= side and tile_count(size, span) <= MOST_TILES:
        yield span
