"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, 1998), enlarged."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

SIZE, DIGIT, CLASSES = 32, 24, 10


def digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(image, SIZE, SIZE)` ink from 0 to 1, and the labels, in a seeded order."""
    found = load_digits()
    order = np.random.default_rng(seed).permutation(len(found.target))
    return np.stack([_enlarge(found.images[i] / 16) for i in order]), found.target[order]


def _enlarge(digit: np.ndarray) -> np.ndarray:
    large = Image.fromarray(digit.astype(np.float32)).resize((DIGIT,) * 2, Image.Resampling.BICUBIC)
    return np.pad(np.asarray(large).clip(0, 1), (SIZE - DIGIT) // 2)
