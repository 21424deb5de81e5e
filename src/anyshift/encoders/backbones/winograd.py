"""A 3×3 convolution with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

Each tile of the map and each kernel are moved to a basis in which convolving is multiplying. It is
all matrix products, so autograd gives first and second derivatives that save as much. In float32
the result differs from the direct one by about 3e-6 of its size.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

POINTS = (0, 1, -1, 2, -0.5, -2)  # at which polynomials are evaluated; more would cost precision


class Axis(NamedTuple):
    """The transforms along one side of a map, whose tiles have `points - 2` pixels."""

    inward: Tensor  # (tile, point, pixel of the map), the zero padding included
    kernel: Tensor  # (point, tap)
    outward: Tensor  # (pixel of a tile, point)
    # The same for a whole row at once, with the points as the slower index.
    row_inward: Tensor  # (point × tile, pixel of the map)
    row_outward: Tensor  # (pixel of the map, point × tile)


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(x, weight, padding=1)`, channels-last."""
    batch, channels, height, width = x.shape
    down, across = _axis(height, x.dtype), _axis(width, x.dtype)
    side, points = down.outward.shape
    taps = weight.permute(0, 2, 3, 1).reshape(len(weight), 9, channels)
    kernels = _each(torch.kron(down.kernel, across.kernel), taps).permute(1, 2, 0)

    strips = down.inward.flatten(0, 1) @ x.permute(2, 3, 0, 1).reshape(height, -1)
    rows = []
    for strip in strips.view(-1, points, width, batch * channels).unbind():  # fits the caches
        tiles = _each(across.row_inward, strip).view(len(kernels), -1, channels)
        products = torch.bmm(tiles, kernels).view(points, -1)
        lines = (down.outward @ products).view(side, len(across.row_inward), -1)
        rows.append(_each(across.row_outward, lines).view(side, width, batch, -1))
    if spare := -height % side:
        rows[-1] = rows[-1][:-spare]
    return torch.cat([row.permute(2, 0, 1, 3) for row in rows], dim=1).permute(0, 3, 1, 2)


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    # `@` would transpose, and so copy, the large operand.
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


@cache
def _axis(length: int, dtype: torch.dtype) -> Axis:
    side = min(range(2, len(POINTS)), key=lambda side: math.ceil(length / side) * (side + 2))
    tiles, points = math.ceil(length / side), side + 2

    def values(terms: int) -> np.ndarray:
        """From a polynomial's coefficients to its values; the last point is at infinity."""
        finite = np.vander(POINTS[: points - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    inward = np.zeros((tiles, points, tiles * side + 2))
    row_outward = np.zeros((tiles * side, points, tiles))
    for tile, start in enumerate(range(0, tiles * side, side)):
        inward[tile, :, start : start + points] = np.linalg.inv(values(points)).T
        row_outward[start : start + side, :, tile] = values(side).T
    inward = inward[:, :, 1 : length + 1]
    row_inward = inward.swapaxes(0, 1).reshape(-1, length)
    parts = inward, values(3), values(side).T, row_inward, row_outward[:length].reshape(length, -1)
    return Axis(*(torch.tensor(np.ascontiguousarray(part), dtype=dtype) for part in parts))
