# ruff: noqa: F811
import numpy as np
import pytest
import torch

import anyshift
from anyshift.heads.novelty import Novelty
from tests.planning import tints
from tests.sites import fill, read_rows, tint_run, write_site  # noqa: F401


def cloud(count, centre=0.0, spread=1.0, seed=0):
    return centre + spread * torch.randn(count, 30, generator=torch.Generator().manual_seed(seed))


def test_familiar_images_spread_over_the_scale_and_strangers_top_it():
    novelty = Novelty(cloud(300).repeat(2, 1), cloud(0))  # copies must not shrink the scale
    own = novelty(cloud(500, seed=1))
    assert 0.3 < own.median() < 0.7
    assert (own > 0.99).float().mean() < 0.04
    assert novelty(cloud(50, centre=2, seed=2)).min() > 0.99


def test_a_new_site_is_familiar_once_some_of_it_is_labelled():
    source, site = cloud(300), cloud(200, centre=3, seed=1)
    assert Novelty(source, site[:0])(site).min() > 0.99
    assert Novelty(source, site[:40])(site[40:]).median() < 0.7


def test_max_novelty_leaves_strange_frames_to_a_person(command, tint_run, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    frames = [0 * noise, 0 * noise + 255, noise, *tints(9, seed=5).pixels(slice(None))]
    predictions = anyshift.predict(tint_run, frames, max_novelty=0.99)
    assert [p.abstained for p in predictions[:3]] == [True] * 3
    assert sum(p.abstained for p in predictions[3:]) <= 1

    field, out = write_site(tmp_path / "field", 30, ("white",)), tmp_path / "p.csv"
    assert command("predict", tint_run, field, "--out", out, "--max-novelty", "0.99")[0] == 0
    assert {(row["label"], row["abstained"]) for row in read_rows(out)} == {("", "yes")}
    anyshift.label(tint_run, field, labels=tmp_path / "l.csv", count=15, page=False)
    model = anyshift.update(tint_run, field, labels=fill(tmp_path / "l.csv"), out=tmp_path / "new")
    assert sum(p.abstained for p in model.predict(field, max_novelty=0.99)) <= 3


def test_a_model_whose_features_were_adapted_still_has_novelty(stripes_run, tmp_path):
    anyshift.adapt(stripes_run, tints(), out=tmp_path, adapt="ttbn")
    assert 0 <= anyshift.predict(tmp_path, tints(3, seed=1))[0].novelty <= 1
    (tmp_path / "memory.safetensors").unlink()
    with pytest.raises(anyshift.UserError, match="remembers too few images"):
        anyshift.predict(tmp_path, tints(3), max_novelty=0.9)
