"""A model with a patch head as a graph, which takes whole pictures and cuts its own tiles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.data.tiles import SQUEEZE
from anyshift.encoders.architectures.tiled import centred, patches_a_side, spread, tile_tokens
from anyshift.exporting.graph import Pipeline
from anyshift.heads.patches import heat, pooled
from anyshift.model.model import Model

PLACE = "place"


class TiledPipeline(Pipeline):
    """Maps uint8 `(batch, height, width, 3)` of any size, and also gives each image's `place`."""

    input = "originals"  # not `images`, so that a program that resizes them first fails

    def __init__(self, model: Model, novelty: bool = True) -> None:
        super().__init__(model, novelty)
        self.decoding, self.span = model.decoding, model.decoding.tile or 0
        self.outputs.append(PLACE)
        _, _, right, bottom = self.decoding.region or (0, 0, 0, 0)
        self.shape = max(bottom, 2 * self.span + 3), max(right, 3 * self.span - 5)
        self.free_axes = {0: "batch", 1: "height", 2: "width"}

    def forward(self, originals: Tensor) -> tuple[Tensor, ...]:
        left, top, right, bottom = self.decoding.region or (0, 0, None, None)
        if right and bottom:  # with indices, so that a picture that lacks the region is refused
            originals = originals.index_select(1, torch.arange(top, bottom))
            originals = originals.index_select(2, torch.arange(left, right))
        x = originals.permute(0, 3, 1, 2).contiguous().float()
        backbone, stages = self.classifier.backbone, self.classifier.options["stages"]
        (count, _, height, width), size, side = x.shape, self.size, patches_a_side(backbone)
        whole = backbone(self._resized(x, (size, size), self.decoding.interpolation))

        (down, rows, y), (across, columns, centres) = self._axis(height), self._axis(width)
        tiles = self._resized(x, (down, across), "bilinear")
        tiles = tiles.index_select(2, rows.flatten()).index_select(3, columns.flatten())
        tiles = tiles.reshape(count, 3, rows.shape[0], size, columns.shape[0], size)
        tiles = tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, size, size)
        tokens = tile_tokens([backbone.stem, *backbone.stages], tiles, stages, side)
        tokens = centred(tokens.reshape(count, -1, tokens.shape[2]))
        assert self.site.patches is not None
        scores = self.site.patches(tokens)

        # A patch's number counts the rows and columns of tiles, and then those within a tile.
        best = heat(scores).argmax(1)
        tile, patch = best // side**2, best % side**2
        column = tile - (row := tile // columns.shape[0]) * columns.shape[0]
        place = left + centres[column * side + patch % side], top + y[row * side + patch // side]
        features = self.classifier.join([whole, spread(tokens), pooled(scores)])
        return (*self.answered(features), torch.stack(place, 1))

    def _axis(self, pixels: Any) -> tuple[Any, Tensor, Tensor]:
        """Return a side's scaled length, its tiles' pixels and its patches' centres, as `Axis`."""
        size, span, side = self.size, self.span, patches_a_side(self.classifier.backbone)
        tiles = torch.sym_max(1, (SQUEEZE * (pixels + span) - span - 1) // (SQUEEZE * span))
        length = torch.sym_min(torch.sym_max(pixels * size // span, size), tiles * size)
        starts = (torch.arange(tiles) * (length - size) // torch.sym_max(tiles - 1, 1))[:, None]
        centres = (starts + (torch.arange(side) + 0.5) * size / side).flatten() * pixels / length
        return length, starts + torch.arange(size), centres

    def _resized(self, x: Tensor, shape: tuple[Any, Any], mode: str) -> Tensor:
        """Resize as Pillow does, to whole bytes, and normalise."""
        x = F.interpolate(x, shape, mode=mode, antialias=True).round().clamp(0, 255)
        return self.classifier.backbone.normalize(x / 255)
