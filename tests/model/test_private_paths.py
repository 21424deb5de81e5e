"""A model's folder can be published without naming the folders that it came from."""

import shutil

import pytest
import timm
from safetensors.torch import save_file

import anyshift
from anyshift.testing import stripes
from tests.planning import set_planner, small_world  # noqa: F401
from tests.tiny import QUICK


def require_private(run, secret):
    assert [x.name for x in run.iterdir() if secret.name.encode() in x.read_bytes()] == []
    before = anyshift.load(run).predict_proba(stripes(3))
    shutil.rmtree(secret)
    assert anyshift.load(run).predict_proba(stripes(3)) == pytest.approx(before)


def test_the_encoders_folders_are_hidden(
    tmp_path,
    monkeypatch,
    stripes_folder,
    tiny_siglip,
    tiny_vit,
    small_world,  # noqa: F811
):
    secret, run = tmp_path / "a-customer", tmp_path / "run"
    parts = {"photos": stripes_folder, "first": tiny_siglip, "second": tiny_vit}
    photos, *encoders = (str(shutil.copytree(x, secret / name)) for name, x in parts.items())
    set_planner(monkeypatch, encoders=tuple(encoders))
    assert anyshift.train(photos, run).info["encoders"][0] == encoders[0]
    require_private(run, secret)


def test_a_file_of_weights_is_hidden_and_its_run_is_found_again(tmp_path, stripes_folder, caplog):
    (secret := tmp_path / "a-customer").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), weights := secret / "w.safetensors")
    for _ in range(2):
        anyshift.train(stripes_folder, tmp_path / "run", settings=QUICK, epochs=1, weights=weights)
    assert "already holds this run" in caplog.text
    require_private(tmp_path / "run", secret)
