"""The 19 corruptions of CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich, 2019)."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from anyshift.core.errors import UserError, suggest
from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet, derive
from anyshift.transforms.corruptions import blur, digital, noise, weather
from anyshift.transforms.corruptions.base import Batch
from anyshift.transforms.corruptions.ice import frost_origin

# Cached images and results are keyed by these. Raise a corruption's own when its output changes.
REVISION = 1
OWN_REVISIONS = {"zoom_blur": 2}

SEVERITIES = range(1, 6)
DEFAULT_SEVERITY = 3
MIN_SIDE = 4
BATCH_PIXELS = 128 * 32 * 32  # enough to spread NumPy's overhead, few enough to stay in cache

_BY_NAME = {
    corruption.function.__name__: corruption
    for corruption in (
        noise.gaussian_noise,
        noise.shot_noise,
        noise.impulse_noise,
        blur.defocus_blur,
        blur.glass_blur,
        blur.motion_blur,
        blur.zoom_blur,
        weather.snow,
        weather.frost,
        weather.fog,
        digital.brightness,
        digital.contrast,
        digital.elastic_transform,
        digital.pixelate,
        digital.jpeg_compression,
        noise.speckle_noise,
        blur.gaussian_blur,
        weather.spatter,
        digital.saturate,
    )
}

CORRUPTIONS = tuple(_BY_NAME)  # the 15 standard ones in their usual order, then the four extras


def corrupt(
    images: np.ndarray,
    name: str,
    severity: int,
    seed: int = 0,
    frost: Path | None = None,
    keys: Sequence[int] | None = None,
) -> np.ndarray:
    """Return a corrupted copy of square uint8 RGB images, `(n, S, S, 3)`.

    An image's random draws depend only on the seed, the corruption, the severity and its entry in
    `keys`, which is its position by default. `frost` is a folder of photographs of frost; without
    it, the ice is drawn.
    """
    check(name, severity)
    images = np.asarray(images)
    side = images.shape[1] if images.ndim == 4 else 0
    if images.dtype != np.uint8 or images.shape[1:] != (side, side, 3) or side < MIN_SIDE:
        raise UserError(
            f"Corruptions take uint8 images of shape (n, S, S, 3), with S at least "
            f"{MIN_SIDE}, not {images.dtype} of shape {images.shape}."
        )
    keys = range(len(images)) if keys is None else keys
    if len(keys) != len(images):
        raise UserError(f"Got {len(keys)} keys for {len(images)} images.")
    result = np.empty(images.shape, np.uint8)
    step = max(BATCH_PIXELS // side**2, 1)
    for start in range(0, len(images), step):
        part = slice(start, start + step)
        generators = [
            np.random.default_rng(derive_seed(seed, name, severity, k)) for k in keys[part]
        ]
        batch = Batch(
            np.ascontiguousarray(images[part]), generators, Path(frost) if frost else None
        )
        result[part] = _BY_NAME[name](batch, int(severity))
    return result


def check(name: str, severity: int) -> None:
    if name not in _BY_NAME:
        raise UserError(f"Unknown corruption '{name}'. {suggest(name, CORRUPTIONS)}")
    if severity not in SEVERITIES:
        raise UserError(f"The severity of {name} must be 1, 2, 3, 4 or 5, not {severity!r}.")


def parse_corruptions(specs: Sequence[str]) -> list[tuple[str, int]]:
    """Parse `fog:3`, `fog:1-5`, `fog,snow:2` or `all` into distinct (name, severity) pairs.

    A name without a severity gets 3. The first word of a name is enough where it is unique.
    """
    pairs: list[tuple[str, int]] = []
    for spec in (part for text in specs for part in text.split(",")):
        match = re.fullmatch(r"\s*([^:]*[^:\s])\s*(?::\s*([1-5])(?:-([1-5]))?\s*)?", spec)
        if not match:
            raise UserError(
                f"'{spec}' is not a corruption with a severity from 1 to 5. "
                "Write it like fog:3, fog:1-5 or all."
            )
        first = int(match[2] or DEFAULT_SEVERITY)
        low, high = sorted((first, int(match[3] or first)))
        pairs += product(_expand_name(match[1]), range(low, high + 1))
    return list(dict.fromkeys(pairs))


def _expand_name(word: str) -> Sequence[str]:
    word = re.sub(r"[-\s]", "_", word.lower())
    if word == "all":
        return CORRUPTIONS
    names = [name for name in CORRUPTIONS if word in (name, name.partition("_")[0])]
    if len(names) > 1:
        raise UserError(f"The corruption '{word}' could be {' or '.join(names)}.")
    check(names[0] if names else word, DEFAULT_SEVERITY)
    return names


def corrupt_set(
    images: ImageSet, name: str, severity: int, seed: int = 0, frost: Path | None = None
) -> ImageSet:
    """Return a cached, corrupted copy of `images`, named like `photo+fog:3`."""
    check(name, severity)
    label = f"{name}:{severity}" + (f" ({frost_origin(frost)})" if name == "frost" else "")

    def transform(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return corrupt(pixels, name, severity, seed, frost, keys=indices.tolist())

    revision = OWN_REVISIONS.get(name, REVISION)
    corrupted = derive(images, f"{label}, seed {seed}, revision {revision}", transform)
    return corrupted.replace(name=f"{images.name}+{label}")
