"""How unlike every image that a model remembers another image is, from 0 to 1.

An image's distance to a remembered one is divided by how widely spaced images are around that one,
so that a varied class does not hide a new class next to a uniform one. The smallest such ratio is
then put on a logistic scale, on which the remembered images' own median is 0.5.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEIGHBOURS = 5  # whose mean distance is the spacing around an image
FEWEST_IMAGES = 3
FEWEST_FIELD_IMAGES = 10  # with so many, the field's images set the scale, and not the source's
MOST_FIELD_IMAGES = 2000  # the latest
UPPER_QUANTILE, UPPER_NOVELTY = 0.9, 0.95  # the second point that fixes the scale
LEAST_SPREAD = 0.05  # of the median, between those two points


class Novelty(nn.Module):
    """Maps `(images, width)` embeddings to `(images,)` novelties. It can be exported to ONNX."""

    centre: Tensor
    rows: Tensor
    squares: Tensor
    spacing: Tensor

    def __init__(self, source: Tensor, field: Tensor) -> None:
        super().__init__()
        field = field[-MOST_FIELD_IMAGES:]
        rows = torch.cat([source, field])
        self.register_buffer("centre", rows.mean(0))
        self.register_buffer("rows", rows - self.centre)
        self.register_buffer("squares", self.rows.square().sum(1))
        table = self._distances(rows)
        # Neither an image itself nor a copy of it says how far apart images lie.
        tiny = 0.003 * float(self.squares.mean().sqrt()) + 1e-6
        far = float(table.max()) + tiny
        table[table < tiny] = far
        local = table.topk(min(NEIGHBOURS, len(rows) - 1), largest=False).values.mean(1)
        scaled = slice(len(source), None) if len(field) >= FEWEST_FIELD_IMAGES else slice(None)
        typical = torch.full_like(local, float(local.median()))
        typical[scaled] = local[scaled].median()
        self.register_buffer("spacing", (local + typical) / 2)
        own = (table[scaled] / self.spacing).amin(1)
        self.middle, upper = own.quantile(torch.tensor([0.5, UPPER_QUANTILE])).tolist()
        spread = max(upper - self.middle, LEAST_SPREAD * self.middle)
        self.slope = math.log(UPPER_NOVELTY / (1 - UPPER_NOVELTY)) / spread

    def forward(self, features: Tensor) -> Tensor:
        ratio = (self._distances(features) / self.spacing).amin(1)
        return torch.sigmoid(self.slope * (ratio - self.middle))

    def _distances(self, features: Tensor) -> Tensor:
        z = features - self.centre
        squares = F.linear(-2 * z, self.rows, self.squares) + z.square().sum(1, keepdim=True)
        return squares.clamp_min(0).sqrt()
