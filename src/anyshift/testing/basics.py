"""What the checks share: a small task, and a way to fail that `python -O` keeps."""

import numpy as np

from anyshift.data import ImageSet

SIZE = 32


def stripes(count: int, seed: int = 0) -> ImageSet:
    """A small task: noisy stripes that run across, down or both ways, in two unrelated groups."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    waves = np.sin(np.arange(SIZE) * np.pi / 4 + rng.uniform(-0.7, 0.7, (count, 1)))
    across, down = waves[:, :, None], waves[:, None, :]
    pattern = np.choose(labels[:, None, None], np.broadcast_arrays(across, down, across * down))
    pixels = 128 + 90 * pattern[..., None] + rng.normal(0, 15, (count, SIZE, SIZE, 3))
    return ImageSet.from_arrays(
        pixels.clip(0, 255).astype(np.uint8),
        labels,
        ("across", "down", "grid"),
        name="stripes",
        columns={"subgroup": rng.choice(["a", "b"], count)},
    )


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)
