import json
import logging
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
from torch import nn

import anyshift
from anyshift import TrainingError, UserError
from anyshift.data import ImageSet
from anyshift.testing import stripes
from anyshift.training import loop
from anyshift.training.feed import Feed
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import parse_settings
from anyshift.training.source import training_split
from tests.tiny import QUICK, tiny_backbone, write_folders

IMAGES = stripes(36)


def train(out, data=IMAGES, **settings):
    return anyshift.train(data, out, **QUICK | settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_a_run_folder_describes_itself(stripes_run):
    assert set(contents(stripes_run)) == {
        "reference.safetensors",
        "run.json",
        "model.json",
        "model.safetensors",
        "metrics.jsonl",
        "README.md",
    }
    lines = RunFolder(stripes_run).read_metrics()
    assert [(line["epoch"], line["step"]) for line in lines] == [(e, 3 * e) for e in range(1, 13)]
    assert lines[-1]["train"]["ce"] < lines[0]["train"]["ce"] / 2
    record = json.loads((stripes_run / "run.json").read_text())
    assert (record["format"], record["settings"]["lr"]) == (2, 0.03)
    assert record["versions"]["timm"] == timm.__version__
    assert [len(part) for part in training_split(anyshift.load(stripes_run))] == [42, 6]


@pytest.mark.parametrize(
    ("settings", "epoch"),
    [({}, 2), ({"balance": True}, 1), ({"select": "augmented"}, 3), ({"select": "last"}, 4)],
)
def test_the_best_epoch_by_the_chosen_score_is_kept(tmp_path, monkeypatch, settings, epoch):
    heads = []

    def scripted(classifier, *_):
        heads.append(classifier.head.weight.detach().clone())
        best = {"balanced_accuracy": 1, "accuracy": 2, "augmented_accuracy": 3}
        return {"loss": 1.0} | {key: 0.9 if len(heads) == at else 0.5 for key, at in best.items()}

    monkeypatch.setattr(loop, "validate_classifier", scripted)
    model = train(tmp_path, epochs=4, **settings)
    assert model.info["epoch"] == epoch
    assert [model.classifier.head.weight.equal(head) for head in heads].index(True) == epoch - 1


def test_augmented_selection_scores_harsher_copies(tmp_path):
    scores = train(tmp_path, select="augmented").info["validation"]
    assert {"augmented_accuracy", "augmented_balanced_accuracy"} < scores.keys()


def test_a_finished_run_is_replaced_only_on_request(tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    train(tmp_path)
    with pytest.raises(UserError, match=r"finished run in which seed was 0.*--overwrite"):
        train(tmp_path, seed=1)
    with pytest.raises(UserError, match="images or their labels were different"):
        train(tmp_path, stripes(36, seed=5))
    with pytest.raises(UserError, match="no such"):
        train(tmp_path, str(tmp_path / "missing"), overwrite=True)
    assert contents(tmp_path) == before
    (tmp_path / "notes.txt").write_text("mine")
    assert train(tmp_path, seed=1, overwrite=True).info["settings"]["seed"] == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_someone_elses_files_and_a_folder_in_use_are_refused(tmp_path):
    (tmp_path / "model.safetensors").write_text("another tool's")
    with pytest.raises(UserError, match=r"already holds model\.safetensors"):
        train(tmp_path)
    with (
        RunFolder(tmp_path / "busy").claim(False),
        pytest.raises(UserError, match="another process"),
    ):
        train(tmp_path / "busy")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_resumes_to_the_same_weights(
    tmp_path, command, stripes_folder, stripes_run, number
):
    settings = [f"--set={key}={value}" for key, value in (QUICK | {"epochs": 12}).items()]
    arguments = ["train", stripes_folder, "--out", tmp_path, "--checkpoint-seconds=0", *settings]
    with subprocess.Popen(
        [sys.executable, "-m", "anyshift", *arguments], stderr=subprocess.PIPE
    ) as child:
        while not (tmp_path / "checkpoint.safetensors").exists() and child.poll() is None:
            time.sleep(0.005)
        child.send_signal(number)
        messages = child.communicate()[1].decode()
    if number == signal.SIGTERM:
        assert (child.returncode, "again to resume" in messages) == (143, True)
    with pytest.raises(UserError, match="has not finished"):
        anyshift.load(tmp_path)
    code, _, messages = command(*arguments)
    assert (code, "Resuming from step" in messages) == (0, True)
    assert contents(tmp_path)["model.safetensors"] == contents(stripes_run)["model.safetensors"]
    assert contents(tmp_path).keys() == contents(stripes_run).keys()


def test_divergence_is_reported_with_its_cause(tmp_path):
    with pytest.raises(TrainingError, match=r"not finite.*lower --lr"):
        train(tmp_path, lr=1e30, clip=0)
    assert train(tmp_path).classes == IMAGES.classes  # the failure does not block the folder


def test_a_model_at_chance_is_reported(tmp_path, caplog):
    rng = np.random.default_rng(0)
    noise = ImageSet.from_arrays(rng.integers(0, 256, (60, 32, 32, 3), np.uint8), np.arange(60) % 3)
    with caplog.at_level(logging.WARNING):
        train(tmp_path, noise, validation=0.5, epochs=1)
    assert "at chance" in caplog.text and "raise --epochs" in caplog.text


@pytest.mark.parametrize("method", ["erm", "l2gp", "iai"])
def test_awkward_sets_train(tmp_path, caplog, method):
    data = write_folders(stripes(30).subset([0, 3, 6, 1, 4, 7, 2]), tmp_path / "data")
    (data / "empty").mkdir()
    with caplog.at_level(logging.WARNING):
        model = train(tmp_path / "small", data, method=method)  # fewer images than a batch
    assert model.classes == ("across", "down", "grid")
    assert "empty" in caplog.text and "only one image" in caplog.text
    model = train(tmp_path / "odd", stripes(17), method=method, validation=0)  # one left over
    assert RunFolder(tmp_path / "odd").read_metrics()[-1]["step"] == 4


def test_one_class_is_refused(tmp_path):
    with pytest.raises(UserError, match="at least two classes"):
        train(tmp_path, IMAGES.subset([0, 3, 6]))


def test_class_names_and_the_decoding_rule_survive_saving(tmp_path):
    names = ("1", "a, b é", "猫")
    train(tmp_path / "run", IMAGES.replace(classes=names))
    moved = anyshift.load(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert moved.classes == names
    deep = (IMAGES.pixels(range(36)).astype(np.uint16) * 16, IMAGES.labels)
    assert train(tmp_path / "deep", deep, deep_pixels=[0, 4095]).decoding.deep_pixels == (0, 4095)


def test_the_bands_and_the_frame_rate_are_stored_and_used_in_prediction(tmp_path):
    pixels = IMAGES.pixels(range(36))
    many = np.concatenate([255 - pixels, pixels], axis=3)
    model = train(tmp_path, (many, IMAGES.labels), bands="4,5,6", frame_rate=5)
    assert (model.decoding.bands, model.decoding.frame_rate) == ((4, 5, 6), 5)
    from_six, from_three = (anyshift.predict(tmp_path, form) for form in (many, pixels))
    assert [row.confidence for row in from_six] == [row.confidence for row in from_three]


def test_balancing_draws_classes_equally_and_otherwise_every_image_once():
    images = ImageSet.from_arrays(np.zeros((1000, 16, 16, 3), np.uint8), np.arange(1000) < 50)
    plain, balanced = (
        Feed(images, parse_settings({"batch_size": 50, "balance": on}), tiny_backbone()).plan(0)
        for on in (False, True)
    )
    assert sorted(plain[:, 0].ravel()) == sorted(plain[:, 1].ravel()) == list(range(1000))
    assert (plain[:, 0] != plain[:, 1]).mean() > 0.9
    assert images.labels[balanced].mean() == pytest.approx(0.5, abs=0.05)


def test_own_module_trains_as_a_copy_and_loads_again(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 5), nn.BatchNorm2d(8), nn.ReLU())
    module[0].weight.data *= 27
    before, random_state = module[0].weight.clone(), torch.get_rng_state()
    model = train(tmp_path, backbone=module, weights="pretrained", epochs=20, lr=0.1)
    assert module[0].weight.equal(before) and torch.get_rng_state().equal(random_state)
    assert anyshift.evaluate(model, IMAGES).accuracy > 0.9
    assert model.classifier.backbone.stem[0].network[1].eps < 1e-6  # rescaled, and saved so
    with pytest.raises(UserError, match=r"backbone=Sequential\("):
        anyshift.load(tmp_path)


def test_l2gp_without_batch_norm_falls_back_to_no_adapter(tmp_path):
    assert train(tmp_path / "vit", method="l2gp", backbone="test_vit", epochs=1).adapter == "none"
    assert train(tmp_path / "resnet", method="l2gp", epochs=1).adapter == "ttbn"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", "half", r"model\.safetensors: missing or damaged"),
        ("model.json", "{", r"model\.json: not valid JSON"),
        ("model.json", '{"format": 99}', "Upgrade anyshift"),
    ],
)
def test_a_damaged_model_is_named(tmp_path, stripes_run, name, text, message):
    (shutil.copytree(stripes_run, tmp_path / "run") / name).write_text(text)
    with pytest.raises(UserError, match=message):
        anyshift.load(tmp_path / "run")


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, tensorboard=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/ce")
    expected = [line["train"]["ce"] for line in RunFolder(tmp_path).read_metrics()]
    assert [event.value for event in logged] == pytest.approx(expected)


def test_a_second_batch_is_loaded_only_for_the_steps_that_read_it(tmp_path, monkeypatch):
    loaded, batch = [], Feed.batch

    def counted(*arguments, second):
        loaded.append(second)
        return batch(*arguments, second=second)

    monkeypatch.setattr(Feed, "batch", counted)
    anyshift.train(stripes(48), tmp_path, settings=QUICK | {"l2gp.every": 3}, method="l2gp")
    assert loaded == [True, False, False] * 2
