import numpy as np
import pytest

from anyshift import UserError
from anyshift.auto.budget import parse_budget
from anyshift.data import ImageSet
from anyshift.testing import stripes
from anyshift.training.symmetry import symmetries


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("3m", 180), ("1h30m", 5400), ("2.5 Minutes", 150)]
)
def test_budgets(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize("text", ["10", 10, "0m", "-1m", "soon", "", "3ms"])
def test_unclear_budgets_are_refused(text):
    with pytest.raises(UserError, match="not a time with a unit"):
        parse_budget(text)


def noise(lit=None):
    pixels = np.random.default_rng(0).integers(0, 150, (400, 16, 16, 3), dtype=np.uint8)
    if lit:
        pixels[:, *lit] += 100
    return ImageSet.from_arrays(pixels, np.arange(400) % 2)


def test_symmetries():
    assert symmetries(noise(), 0) == (True, True)
    assert symmetries(noise(lit=np.s_[:8, :]), 0) == (True, False)
    assert symmetries(noise(lit=np.s_[:, :8]), 0) == (False, False)
    assert symmetries(noise().subset(np.arange(10)), 0) == (False, False)


def test_a_turn_that_changes_the_class_is_no_symmetry():
    assert not symmetries(stripes(300), 0)[1]
