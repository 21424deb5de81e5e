"""The order in which test images reach an adapter."""

import numpy as np

from anyshift.core.errors import UserError, suggest
from anyshift.core.seeds import derive_seed

ORDERS = ("shuffled", "sorted")


def stream_order(order: str, labels: np.ndarray, seed: int) -> np.ndarray:
    """A permutation of the images. `shuffled` depends on their number alone, not on the labels."""
    if order not in ORDERS:
        raise UserError(f"Unknown order '{order}'. {suggest(order, ORDERS)}")
    shuffled = np.random.default_rng(derive_seed(seed, "stream")).permutation(len(labels))
    if order == "sorted":
        return shuffled[np.argsort(labels[shuffled], kind="stable")]
    return shuffled
