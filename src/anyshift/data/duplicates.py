"""Finding the same picture twice."""

import numpy as np

from anyshift.data.imageset import ImageSet


def find_duplicates(images: ImageSet) -> np.ndarray:
    return np.unique(images.records["digest"], return_inverse=True)[1]
