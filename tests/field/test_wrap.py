"""Classifiers that anyshift did not train."""

import json
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from torch import nn

import anyshift
from anyshift import UserError
from anyshift.testing import stripes
from tests.hub_models import save_encoder
from tests.tiny import write_folders

CLASSES = ["grid", "across", "down"]  # not in the order of the folders
INPUT = {"size": 32, "mean": 0.5, "std": 0.25}
PIXELS = stripes(6, seed=3).pixels(slice(None))


def as_input(pixels):
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


@torch.no_grad()
def outputs(module):
    found = module.eval()(as_input(PIXELS))
    return getattr(found, "logits", found)


@contextmanager
def server(*arguments):
    """Run `anyshift serve` on a free port of this machine, and yield a client of it."""
    line = [sys.executable, "-m", "anyshift", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "Serving on" not in (last := process.stderr.readline()):
                said += last
                assert last, f"the server stopped: {said}"
            with httpx.Client(base_url=last.split()[-1], trust_env=False, timeout=120) as client:
                yield client
        finally:
            process.terminate()


def plainly_trained_resnet():
    torch.manual_seed(0)
    network, data = torchvision.models.resnet18(num_classes=3), stripes(24)
    x, y = as_input(data.pixels(slice(None))), torch.tensor((data.labels + 1) % 3)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.7
    for _ in range(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def test_a_resnet_from_a_plain_loop_is_estimated_adapted_exported_and_served(tmp_path, command):
    network, run = plainly_trained_resnet(), tmp_path / "run"
    source = write_folders(stripes(30, seed=1), tmp_path / "source")
    model = anyshift.wrap(network, CLASSES, source=source, **INPUT)
    assert network.training and isinstance(network.fc, nn.Linear)
    logits = outputs(network)
    assert model.predict_proba(PIXELS) == pytest.approx(
        (logits / model.temperature).softmax(1), abs=1e-4
    )
    assert model.embed(PIXELS).shape == (6, 512) and model.info["validation"]["accuracy"] > 0.9
    model.save(run)

    field = stripes(48, seed=2)
    estimate = json.loads(
        command("estimate", run, write_folders(field, tmp_path / "f"), "--json")[1]
    )
    assert estimate["low"] <= anyshift.evaluate(run, field).accuracy <= estimate["high"]
    dim = field.pixels(slice(None)) // 16 + 120, [field.classes[label] for label in field.labels]
    adapted = anyshift.evaluate(run, dim, adapt="ttbn", adapter_settings={"momentum": 1})
    assert adapted.accuracy > max(0.9, anyshift.evaluate(run, dim).accuracy + 0.2)

    assert command("report", run, "--out", tmp_path / "report.html")[0] == 0
    assert "source validation" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert command("export", run, "--out", tmp_path / "model.onnx")[0] == 0
    rows, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": PIXELS})
    assert rows == pytest.approx(model.predict_proba(PIXELS), abs=1e-4)
    with server(run, "--adapt", "ttbn") as client:
        picture = next(source.glob("down/*")).read_bytes()
        answer = client.post("/predict?stream=a", content=picture).json()
    assert (answer["adapter"], answer["predictions"][0]["label"]) == ("ttbn", "down")


def reopened(model, folder, **options):
    model.save(folder)
    return anyshift.load(folder, **options)


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_a_timm_model_brings_its_preprocessing_and_reopens_alone(name, options, tmp_path, caplog):
    network = timm.create_model(name, num_classes=3, **options)
    model, config = anyshift.wrap(network, CLASSES), network.pretrained_cfg
    assert model.decoding.size == options.get("img_size", config["input_size"][-1])
    assert model.classifier.backbone.spec.mean == config["mean"] and not caplog.text
    model = reopened(anyshift.wrap(network, CLASSES, **INPUT), tmp_path)
    assert model.predict_proba(PIXELS) == pytest.approx(outputs(network).softmax(1), abs=1e-5)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_transformers_model_brings_its_classes_too(kind, tmp_path):
    network = type(save_encoder(kind, tmp_path / "hub")).from_pretrained(tmp_path / "hub")
    network.config.id2label = {0: "cat", 1: "dog"}
    model = reopened(anyshift.wrap(network), tmp_path / "run")
    assert model.classes == ("cat", "dog")
    assert str(tmp_path) not in (tmp_path / "run" / "model.json").read_text()
    assert model.predict_proba(PIXELS) == pytest.approx(outputs(network).softmax(1), abs=1e-5)


def own(*end):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.AdaptiveMaxPool2d(1), *end)


@pytest.mark.parametrize(
    ("end", "width", "to_probabilities"),
    [
        ([nn.Flatten(), nn.Linear(5, 3, bias=False)], 5, lambda y: y.softmax(1)),
        ([nn.Flatten(), nn.Linear(5, 3), nn.Softmax(1)], 5, lambda y: y),
        ([nn.Flatten(), nn.Linear(5, 3), nn.LogSoftmax(1)], 5, torch.exp),
        ([nn.Flatten(), nn.Linear(5, 3), nn.Tanh()], 3, lambda y: y.softmax(1)),
        ([nn.Conv2d(5, 3, 1), nn.Flatten()], 3, lambda y: y.softmax(1)),
        ([nn.Conv2d(5, 3, 1), nn.Flatten(), nn.Softmax(1)], 3, lambda y: y),
        ([nn.Flatten(), nn.Linear(5, 1), nn.Sigmoid()], 5, lambda y: torch.cat([1 - y, y], 1)),
    ],
)
def test_any_ending_keeps_the_modules_answers(end, width, to_probabilities, tmp_path):
    expected = to_probabilities(outputs(own(*end)))
    model = anyshift.wrap(own(*end), CLASSES[: expected.shape[1]], **INPUT)
    model = reopened(model, tmp_path)
    assert model.predict_proba(PIXELS) == pytest.approx(expected, abs=1e-5)
    assert model.embed(PIXELS).shape == (6, width)


def test_a_changed_library_model_is_not_mistaken_for_the_original(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    network.maxpool.register_forward_hook(
        lambda _, x, y: x[0]
    )  # which has no weights to tell it by
    model = anyshift.wrap(nn.DataParallel(network), CLASSES, **INPUT)
    assert model.info["wrapped"]["library"] == "custom"
    assert model.predict_proba(PIXELS) == pytest.approx(outputs(network).softmax(1), abs=1e-5)


def test_an_input_that_nobody_states_is_not_guessed():
    with pytest.raises(UserError, match="Give `mean`, `std`"):
        anyshift.wrap(own(nn.Flatten(), nn.Linear(5, 3)), CLASSES, size=32)


def test_what_is_missing_is_said(caplog):
    network = own(nn.Flatten(), nn.Linear(5, 3))
    model = anyshift.wrap(network, CLASSES, **INPUT)
    with pytest.raises(UserError, match="wrapped without source images"):
        anyshift.estimate(model, stripes(30))
    assert anyshift.estimate(model, stripes(30), source=stripes(30, seed=1)).shift < 0.5
    anyshift.wrap(network, CLASSES, source=(PIXELS[[0, 0, 0]], CLASSES), **INPUT)
    assert "Check the order of `classes`" in caplog.text


@pytest.mark.parametrize(
    ("module", "classes", "cause"),
    [
        (own(nn.Flatten(), nn.Linear(5, 3)), ["a", "b"], "3 outputs, but there are 2 classes"),
        (own(nn.Flatten(), nn.Linear(5, 3)), None, "Give `classes`"),
        (own(nn.Flatten(), nn.Linear(5, 2)), ["a", "a"], "different names"),
        (nn.Conv2d(4, 2, 32), ["a", "b"], "RGB images of 32 x 32 px"),
        (np.zeros(3), ["a", "b"], "not a ndarray"),
    ],
)
def test_mistakes_are_named(module, classes, cause):
    with pytest.raises(UserError, match=cause):
        anyshift.wrap(module, classes, **INPUT)
