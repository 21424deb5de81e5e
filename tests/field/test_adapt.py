import shutil

import pytest
import torch

import anyshift
from anyshift import UserError
from anyshift.adapters import ADAPTERS, Adapter
from anyshift.data import ImageSet
from anyshift.field import adapt as adapting
from anyshift.testing import stripes

CLEAR = stripes(48, seed=3)
PIXELS = 160 + CLEAR.pixels(slice(None)) // 4
PALE = ImageSet.from_arrays(PIXELS, CLEAR.labels, CLEAR.classes, name="pale")
TTBN = {"adapt": "ttbn", "adapter_settings": {"momentum": 0.5}, "batch_size": 16}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_the_gain_stays_without_an_adapter(stripes_run, tmp_path):
    before = contents(stripes_run)
    returned = anyshift.adapt(stripes_run, PIXELS, out=tmp_path / "new", **TTBN)
    assert contents(stripes_run) == before
    old, new = (anyshift.evaluate(run, PALE) for run in (stripes_run, tmp_path / "new"))
    assert new.adapter == "none"
    assert new.accuracy > old.accuracy + 0.2
    assert anyshift.predict(returned, PALE) == anyshift.predict(tmp_path / "new", PALE)

    page = anyshift.write_report(tmp_path / "new", tmp_path / "page.html", PALE)
    assert "Adapted with <b>ttbn</b> to 48 images" in page.read_text(encoding="utf-8")


def test_labels_change_nothing(stripes_run, tmp_path):
    for name, images in {"a": PALE, "b": PALE.replace(labels=PALE.labels[::-1])}.items():
        anyshift.adapt(stripes_run, images, out=tmp_path / name, **TTBN)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_only_what_is_still_true_is_kept(stripes_run, tmp_path):
    source = anyshift.load(stripes_run)
    for name in "none", "t3a", "ttbn":
        anyshift.adapt(source, PALE, out=tmp_path / name, adapt=name)
    same, head, norms = (anyshift.load(tmp_path / name) for name in ("none", "t3a", "ttbn"))
    assert same.info["validation"] == source.info["validation"]
    assert same.temperature == norms.temperature == source.temperature != 1
    assert torch.equal(head.active_site.source.features, source.active_site.source.features)
    assert len(norms.active_site.source) == 0
    assert head.info["validation"] is norms.info["validation"] is None

    again = anyshift.adapt(norms, CLEAR, out=tmp_path / "again", adapt="tent")
    first, second = again.info["adaptations"]
    assert (first["adapter"], first["data"]["name"], second["adapter"]) == ("ttbn", "pale", "tent")
    assert again.at_site("source").info["validation"] == source.info["validation"]


def test_no_model_is_lost(stripes_run, tmp_path):
    run, other = (shutil.copytree(stripes_run, tmp_path / name) for name in ("run", "other"))
    (tmp_path / "link").symlink_to(run)
    (other / "notes.txt").write_text("mine")
    before = contents(other)
    with pytest.raises(UserError, match="would be lost"):
        anyshift.adapt(run, PALE, out=tmp_path / "link", overwrite=True, **TTBN)
    with pytest.raises(UserError, match="--overwrite"):
        anyshift.adapt(run, PALE, out=other, **TTBN)
    with pytest.raises(UserError, match="is a file"):
        anyshift.adapt(run, PALE, out=other / "notes.txt", overwrite=True, **TTBN)
    with pytest.raises(UserError, match="nowhere"):
        anyshift.adapt(run, tmp_path / "nowhere", out=other, overwrite=True, **TTBN)
    assert contents(other) == before
    anyshift.adapt(run, PALE, out=other, overwrite=True, **TTBN)
    assert set(contents(other)) == {
        "model.json",
        "model.safetensors",
        "reference.safetensors",
        "memory.safetensors",
        "README.md",
        "notes.txt",
    }


def test_an_adapter_that_cannot_be_frozen_is_refused_first(stripes_run, tmp_path, monkeypatch):
    monkeypatch.setattr(ADAPTERS["ttbn"], "frozen", Adapter.frozen)
    monkeypatch.delattr(adapting, "read_inputs")
    with pytest.raises(UserError, match="does not fit into an ordinary model"):
        anyshift.adapt(stripes_run, PALE, out=tmp_path / "new", **TTBN)
    assert not (tmp_path / "new").exists()


def test_the_command(command, stripes_run, stripes_folder, tmp_path):
    arguments = "adapt", stripes_run, stripes_folder, "--out", tmp_path / "new", "--adapt", "ttbn"
    assert command(*arguments)[:2] == (0, "")
    assert command(*arguments)[0] == 2
    assert command(*arguments, "--overwrite", "--set", "momentum=0.3")[0] == 0
    [record] = anyshift.load(tmp_path / "new").info["adaptations"]
    assert (record["settings"], record["data"]["images"]) == ({"momentum": 0.3}, 48)


def test_the_default_adapter_is_auto_and_asks_for_the_shares(
    command, stripes_run, stripes_folder, tmp_path
):
    arguments = "adapt", stripes_run, stripes_folder, "--out", tmp_path / "new"
    code, _, said = command(*arguments)
    assert (code, "--shares even" in said, (tmp_path / "new").exists()) == (2, True, False)
    assert command(*arguments, "--shares", "even")[0] == 0
    assert anyshift.load(tmp_path / "new").info["adaptations"][0]["adapter"] == "auto"
