import numpy as np

from anyshift.data.sampling import balanced_sample
from anyshift.testing import stripes


def test_samples_are_even_nested_and_blind_to_the_order():
    images = stripes(90)
    images = images.subset((images.labels > 0) | (np.arange(90) < 12))
    small, large = (balanced_sample(images, limit, 0) for limit in (9, 24))
    assert np.bincount(small.labels).tolist() == [3, 3, 3]
    assert np.bincount(large.labels).tolist() == [4, 10, 10]
    assert set(small.paths) < set(large.paths)
    backwards = images.subset(np.arange(len(images))[::-1])
    assert set(balanced_sample(backwards, 24, 0).paths) == set(large.paths)
    assert set(balanced_sample(images, 24, 1).paths) != set(large.paths)
    assert len(balanced_sample(images, 2, 0)) == 3
