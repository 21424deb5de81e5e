"""A mistyped label is told from a new class with a similar name."""

import numpy as np
import pytest

from anyshift import UserError
from anyshift.data import ImageSet
from anyshift.field.typos import without_typos

KNOWN = ["dark", "scratch_1", "grade a", "typeA", "cat", "ripe"]


def sheet(name, labels):
    return ImageSet.from_arrays(np.zeros((len(labels), 8, 8, 3), np.uint8), labels, ["dark", name])


@pytest.mark.parametrize("name", ["drak", "Dakr", "darkk", "dar", "derk", "scrach_1", "cats"])
def test_a_rare_name_one_keystroke_from_a_class_is_left_out(name):
    assert without_typos(sheet(name, [0, 1, 1]), KNOWN, []).labels.tolist() == [0]
    assert len(without_typos(sheet(name, [0, 1, 1, 1]), KNOWN, [])) == 4
    with pytest.raises(UserError, match="looks like a typo"):
        without_typos(sheet(name, [1]), KNOWN, [])


@pytest.mark.parametrize("name", ["scratch_2", "scratch_12", "grade b", "typeB", "car", "unripe"])
def test_a_real_neighbour_is_kept(name):
    assert len(without_typos(sheet(name, [0, 1]), KNOWN, [])) == 2
