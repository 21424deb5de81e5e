"""The blur corruptions. Snow reuses `streak` and `zoom`."""

import math
from functools import lru_cache

import cv2
import numpy as np
from scipy import sparse

from anyshift.transforms.corruptions.base import Batch, gaussian, quantise, severities


@severities(small=[0.4, 0.6, 0.7, 0.8, 1], large=[1, 2, 3, 4, 6])
def gaussian_blur(batch: Batch, sigma: float) -> np.ndarray:
    return gaussian(batch.floats(), sigma)


@severities(
    small=[(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    large=[(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
)
def defocus_blur(batch: Batch, radius: float, sigma: float) -> np.ndarray:
    # The released grid ends at 8 or at the radius. A disk that touches that edge is mirrored by
    # the smoothing and so brightens the image slightly; a smaller one needs only a margin.
    reach = min(int(radius) + 2, max(8, int(radius)))
    u, v = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disk = (u**2 + v**2 <= radius**2).astype(np.float32)
    width = 3 if radius <= 8 else 5
    kernel = cv2.GaussianBlur(disk / disk.sum(), (width, width), sigma)
    return np.stack([cv2.filter2D(x, -1, kernel) for x in batch.floats()])


@severities(
    small=[(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    large=[(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
)
def glass_blur(batch: Batch, sigma: float, delta: int, passes: int) -> np.ndarray:
    pixels = quantise(gaussian(batch.floats(), sigma))
    shape = (passes, 2, batch.side, batch.side)
    offsets = np.stack([rng.integers(-delta, delta, shape, np.int8) for rng in batch.generators], 2)
    for down, right in offsets:
        pixels = displace(pixels, down, right, delta)
    return gaussian(pixels / np.float32(255), sigma)


def displace(pixels: np.ndarray, down: np.ndarray, right: np.ndarray, delta: int) -> np.ndarray:
    """Apply one pass of glass blur, in which each inner pixel copies the one at its offset.

    The released code does this in place, from the last pixel to the first, so a later pixel has
    already been overwritten when it is copied. Following those chains to their ends gives the
    same result without a loop over pixels.
    """
    side = pixels.shape[1]
    inner = np.s_[:, delta + 1 : side - delta + 1, delta + 1 : side - delta + 1]
    step = np.zeros(down.shape, np.intp)
    step[inner] = down[inner].astype(np.intp) * side + right[inner]
    own = np.arange(step.size)
    source = own + step.ravel()
    link = np.maximum(own, source)
    while not np.array_equal(further := link[link], link):
        link = further
    return pixels.reshape(-1, 3).take(source[link], axis=0).reshape(pixels.shape)


@severities(
    small=[(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    large=[(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
)
def motion_blur(batch: Batch, radius: int, sigma: float) -> np.ndarray:
    return streak(batch.floats(), radius, sigma, batch.uniform(-45, 45))


def streak(images: np.ndarray, radius: int, sigma: float, degrees: np.ndarray) -> np.ndarray:
    """Apply ImageMagick's motion blur: half a Gaussian along a line at each image's own angle."""
    taps = np.arange(2 * radius + 1)
    weights = np.exp(-(taps**2) / (2 * sigma**2))
    weights /= weights.sum()
    angles = np.radians(degrees, dtype=np.float64)[:, None]
    all_rows = np.ceil(taps * np.sin(angles) - 0.5).astype(int)
    all_columns = np.ceil(taps * np.cos(angles) - 0.5).astype(int)
    result = np.empty_like(images)
    for i, (rows, columns) in enumerate(zip(all_rows, all_columns, strict=True)):
        top, left = min(int(rows[-1]), 0), min(int(columns[-1]), 0)
        kernel = np.zeros((abs(rows[-1]) + 1, abs(columns[-1]) + 1))
        np.add.at(kernel, (rows - top, columns - left), weights)
        result[i] = cv2.filter2D(
            images[i], -1, kernel, anchor=(-left, -top), borderType=cv2.BORDER_REPLICATE
        )
    return result


@severities(
    small=[(7, 0.01), (12, 0.01), (16, 0.01), (21, 0.01), (26, 0.01)],
    large=[(12, 0.01), (16, 0.01), (11, 0.02), (13, 0.02), (11, 0.03)],
)
def zoom_blur(batch: Batch, count: int, step: float) -> np.ndarray:
    x = batch.floats()
    # As in the authors' code: this range ends just above 1.25, where 32.5 pixels round up.
    factors = np.arange(1, 1 + step * (count - 0.5), step)
    return (x + zoom(x, tuple(factors.tolist()))) / (count + 1)


def zoom(images: np.ndarray, factors: tuple[float, ...]) -> np.ndarray:
    """Return the sum, over `factors`, of the images enlarged about their centres."""
    count, side = images.shape[:2]
    columns = images.reshape(count, side * side, -1).transpose(1, 0, 2).reshape(side * side, -1)
    zoomed = _zoom_matrix(side, factors) @ columns
    return zoomed.reshape(side * side, count, -1).transpose(1, 0, 2).reshape(images.shape)


@lru_cache(maxsize=2)
def _zoom_matrix(side: int, factors: tuple[float, ...]) -> sparse.csr_array:
    """Return the sum of the zooms as one sparse matrix; each zoom is linear in the pixels."""
    total = sparse.csr_array((side * side, side * side), dtype=np.float32)
    for factor in factors:
        crop = math.ceil(side / factor)
        grown = round(crop * factor)
        kept = np.arange(side) + (grown - side) // 2
        position = (side - crop) // 2 + kept * (crop - 1) / max(grown - 1, 1)
        bilinear = np.maximum(1 - np.abs(position[:, None] - np.arange(side)), 0)
        axis = sparse.csr_array(bilinear.astype(np.float32))
        total = total + sparse.kron(axis, axis, format="csr")
    return total
