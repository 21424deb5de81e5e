import re
from pathlib import Path

import numpy as np
import pytest

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, concatenate
from tests.data.pictures import everything, names, stack


@pytest.fixture
def images():
    return ImageSet.from_arrays(stack(4), [0, 1, -1, 1], ["a", "b"], columns={"domain": [*"xyxy"]})


def test_subsets_keep_everything_aligned(images):
    part = images.subset([3, 0, 2])
    assert (names(part), part.paths[0]) == (["b", "a", None], "arrays[3]")
    assert part.positions.tolist() == [2, 0, 1]
    assert (everything(part.where("domain", "x")) == stack(4)[[0, 2]]).all()
    assert len(images.subset([])) == 0


def test_a_set_cannot_be_changed(images):
    images.pixels([0])[:] = 0
    assert (everything(images) == stack(4)).all()
    with pytest.raises(ValueError, match="read-only"):
        images.labels[0] = 1
    with pytest.raises(UserError, match="4 images but 1 labels"):
        images.replace(labels=[0])


def test_joined_sets_match_classes_by_name(images):
    joined = concatenate(
        [images.subset([1, 2]), ImageSet.from_arrays(stack(2), [0, 1], ["B", "c"])]
    )
    assert names(joined) == ["b", None, "b", "c"]
    assert joined.columns["domain"].tolist() == ["y", "x", "", ""]
    assert (joined.pixels([3, 0, 2, 1]) == stack(3)[[1, 1, 0, 2]]).all()


def test_a_pass_over_a_memory_map_leaves_no_pages_behind(tmp_path):
    status = Path("/proc/self/status")
    if not status.exists():
        pytest.skip("needs Linux's count of resident memory")

    def resident_kib():
        return int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1])

    np.save(tmp_path / "a.npy", np.ones((4000, 64, 64, 3), np.uint8))  # 48,000 KiB
    images = ImageSet.from_arrays(np.load(tmp_path / "a.npy", mmap_mode="r"))
    before = resident_kib()
    assert all(images.pixels(batch).all() for batch in np.arange(4000).reshape(-1, 50))
    assert resident_kib() - before < 10_000
