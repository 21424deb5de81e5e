"""A small world for the planner."""

import dataclasses
import itertools
import logging

import numpy as np
import pytest

from anyshift.auto import budget
from anyshift.auto.constants import PLANNER
from anyshift.data import ImageSet


def tints(count=90, seed=0):
    """Classes that even an untrained encoder tells apart."""
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(seed).integers(0, 30, (count, 32, 32, 3), dtype=np.uint8)
    pixels[np.arange(count), :, :, labels] += 200
    return ImageSet.from_arrays(pixels, labels, ["c0", "c1", "c2"])


def set_planner(patch, **constants):
    assert constants.keys() <= {field.name for field in dataclasses.fields(PLANNER)}
    for name, value in constants.items():
        patch.setitem(vars(PLANNER), name, value)


@pytest.fixture
def small_world(monkeypatch, tiny_siglip, tiny_vit, caplog):
    """Tiny networks that need no download, and a clock that ignores the machine."""
    ticks = itertools.count()
    monkeypatch.setattr(budget, "now", lambda: 0.05 * next(ticks))
    set_planner(monkeypatch, encoders=(tiny_siglip, tiny_vit))
    set_planner(monkeypatch, simple_enough=2)  # or the tints would never need a second encoder
    caplog.set_level(logging.INFO, "anyshift")
