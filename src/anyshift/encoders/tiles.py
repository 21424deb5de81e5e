"""The patch tokens of images that are read as tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anyshift.data import Decoding, ImageSet, UnreadableImage
from anyshift.data.decoding import in_region
from anyshift.data.stores import digest
from anyshift.data.tiles import Axis, cut_tiles, too_many_tiles
from anyshift.encoders.architectures.tiled import centred, patches_a_side
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.store import VectorStore


@dataclass(frozen=True, eq=False)
class Patches:
    """One image's patches, row by row. Where tiles overlap, two may lie at nearly one place."""

    tokens: Tensor  # (rows * columns, width), less their mean
    x: np.ndarray  # the centre of each column, in the original's pixels
    y: np.ndarray  # and of each row
    step: float  # the side of a patch, in the same pixels

    def under(self, marks: np.ndarray) -> Tensor:
        """Return which patches touch any of `(marks, 4)` boxes, or lie next to a point."""
        centres, halves = (marks[:, :2] + marks[:, 2:]) / 2, (marks[:, 2:] - marks[:, :2]) / 2
        reach = np.maximum(halves + self.step / 2, self.step)
        across = abs(self.x - centres[:, :1]) <= reach[:, :1]
        down = abs(self.y - centres[:, 1:]) <= reach[:, 1:]
        return torch.from_numpy((down[:, :, None] & across[:, None]).any(0).ravel())

    def place(self, index: int) -> tuple[float, float]:
        row, column = divmod(index, len(self.x))
        return float(self.x[column]), float(self.y[row])

    def grid(self, values: np.ndarray) -> np.ndarray:
        """Lay a value for each patch on an even grid, whose cells take the largest near them."""
        values = values.reshape(len(self.y), len(self.x))
        for centres in (self.y, self.x):
            gap = centres[1] - centres[0]
            cells = np.arange(centres[0], centres[-1] + gap / 2, gap)
            near = abs(cells[:, None] - centres) <= 0.51 * gap
            values = np.stack([values[rows].max(0) for rows in near], 1)
        return values


class TileReader:
    """Reads images at the scale of `decoding.tile`. With `cache`, their tokens are kept on disk."""

    def __init__(
        self, encoder: FrozenEncoder, decoding: Decoding, stages: Sequence[int], cache: bool = True
    ) -> None:
        assert decoding.tile is not None, "the decoding says how large a tile is"
        self.encoder, self.decoding, self.stages, self.cache = encoder, decoding, stages, cache
        self.span, self.side = decoding.tile, patches_a_side(encoder.backbone)
        _, key, name, size = encoder.store.entry
        self._store = VectorStore([key, "patch tokens", list(stages)], f"{name}, tiles", size)

    def __call__(self, images: ImageSet, rows: np.ndarray) -> Iterator[Patches]:
        """Yield the patches of some rows, one image at a time, since each takes megabytes."""
        for row, picture in zip(rows.tolist(), images.originals(rows), strict=True):
            picture = in_region(picture, self.decoding)
            if cause := too_many_tiles(picture.size, self.span):
                raise UnreadableImage(cause, images.paths[row])
            # A lone image is typically a camera's frame, which would only fill the disk.
            yield self._read(picture, self.cache and len(images) > 1)

    def _read(self, picture: Image.Image, cache: bool) -> Patches:
        size, side = self.decoding.size, self.side
        tiles = cut_tiles(picture, self.span, size)
        rows, columns = tiles.shape[:2]

        def encode(_: list[int]) -> list[np.ndarray]:
            tokens = self.encoder.tokens(tiles.reshape(-1, size, size, 3), self.stages)
            return [centred(tokens.flatten(0, 1)).half().numpy()]

        (flat,) = self._store.arrays([digest(tiles)], encode) if cache else encode([0])
        tokens = torch.from_numpy(flat.astype(np.float32)).view(rows, columns, side, side, -1)
        x, y = (
            start + pixels * Axis.of(pixels, self.span, size).centres(size, side)
            for start, pixels in zip(self.decoding.region or (0, 0), picture.size, strict=False)
        )
        step = max(x[1] - x[0], y[1] - y[0])
        return Patches(tokens.transpose(1, 2).flatten(0, 3), x, y, step)
