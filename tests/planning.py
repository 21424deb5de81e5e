"""A small world for the planner."""

import itertools
import logging

import numpy as np
import pytest

from anyshift.auto import budget, contest, planner, tuned
from anyshift.data import ImageSet


def tints(count=90, seed=0):
    """Classes that even an untrained encoder tells apart."""
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(seed).integers(0, 30, (count, 32, 32, 3), dtype=np.uint8)
    pixels[np.arange(count), :, :, labels] += 200
    return ImageSet.from_arrays(pixels, labels, ["c0", "c1", "c2"])


@pytest.fixture
def small_world(monkeypatch, tiny_siglip, caplog):
    """Tiny networks that need no download, and a clock that ignores the machine."""
    ticks = itertools.count()
    monkeypatch.setattr(budget, "now", lambda: 0.05 * next(ticks))
    monkeypatch.setattr(planner, "ENCODERS", {tiny_siglip: 1})
    monkeypatch.setattr(contest, "PARTNER", {tiny_siglip: 1})
    monkeypatch.setattr(tuned, "LADDER", (("test_resnet", 32),))
    monkeypatch.setattr(tuned, "FEWEST_STEPS", 0)
    real = planner.tuned_settings
    monkeypatch.setattr(planner, "tuned_settings", lambda *a: real(*a) | {"weights": "none"})
    caplog.set_level(logging.INFO, "anyshift")
