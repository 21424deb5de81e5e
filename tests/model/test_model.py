"""`Model`'s methods, and the results that they return."""

import copy
import csv
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import anyshift
from anyshift.adapters import ADAPTERS
from anyshift.encoders import frozen as encoder
from anyshift.encoders import tensors
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.int8 import int8_works
from anyshift.model import model as module
from anyshift.model.predictor import open_predictor
from anyshift.serving.streams import Streams
from tests.serving.models import (
    NAMES,
    answers,
    int8_vit,
    noise,
    tiny_model,
    tiny_vit,
    without_source,
)

PIXELS = noise(6)


def shares_for(adapt):
    return "even" if adapt == "auto" else None


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


@pytest.mark.parametrize("architecture", [("linear",), ("probe", tiny_vit)])
def test_the_methods_give_what_the_network_computes(architecture):
    model = tiny_model(*architecture, temperature=0.5)
    expected = answers(model, PIXELS)
    assert model.predict_proba(PIXELS) == pytest.approx(expected, abs=1e-5)
    assert [p.label for p in model.predict(PIXELS)] == [NAMES[i] for i in expected.argmax(1)]
    assert model.predict(PIXELS, adapt="t3a") == anyshift.predict(model, PIXELS, adapt="t3a")
    features = model.classifier.features(model.classifier.prepare(PIXELS)).detach().numpy()
    assert model.embed(PIXELS) == pytest.approx(features, abs=1e-5)
    assert np.array_equal(np.asarray(anyshift.embed(model, PIXELS)), model.embed(PIXELS))


def test_the_adapter_of_a_models_paper_is_used_only_if_it_is_named():
    model, dark = dataclasses.replace(tiny_model(), adapter="ttbn"), noise(20, high=60)
    assert model.predict_proba(dark) == pytest.approx(answers(model, dark), abs=1e-5)
    assert model.predict_proba(dark, adapt="ttbn") != pytest.approx(answers(model, dark), abs=1e-3)


def test_an_unreadable_input_keeps_its_row():
    model, inputs = tiny_model(), [PIXELS[0], b"no image", PIXELS[1]]
    for rows in (model.predict_proba(inputs), model.embed(inputs)):
        assert np.isnan(rows).all(1).tolist() == [False, True, False]
    assert model.embed(inputs)[2] == pytest.approx(model.embed(PIXELS[1])[0], abs=1e-6)


def test_the_predictor_is_kept_but_remembers_no_call(monkeypatch):
    model, opened = tiny_model(), counted(monkeypatch, module, "open_predictor")
    first = model.predict_proba(PIXELS, adapt="ttbn")
    model.predict(noise(20, 1, high=50), adapt="ttbn")
    assert np.array_equal(model.predict_proba(PIXELS, adapt="ttbn"), first) and len(opened) == 1
    with torch.no_grad():
        model.classifier.head.bias[0] += 100
    assert model.predict_proba(PIXELS, adapt="ttbn")[:, 0] == pytest.approx(1)


def test_threads_do_not_share_an_adapter():
    model = tiny_model()
    sets = [noise(40, seed, high=40 * seed) for seed in range(1, 7)]
    predict = partial(model.predict_proba, adapt="ttbn", batch_size=2)
    expected = list(map(predict, sets))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(predict, sets))
    assert np.array_equal(found, expected)


def test_a_model_that_has_predicted_can_be_copied_and_pickled():
    model = tiny_model("probe", tiny_vit)
    expected = model.predict_proba(PIXELS)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(twin.predict_proba(PIXELS), expected)


@pytest.mark.parametrize("adapt", list(ADAPTERS))
def test_no_adapter_changes_the_callers_model(adapt):
    model = tiny_model()
    before = copy.deepcopy(model.classifier.state_dict())
    with torch.inference_mode():
        model.predict(
            noise(40, high=90), adapt=adapt, shares=shares_for(adapt), device=torch.device("cpu")
        )
    assert all(value.equal(before[key]) for key, value in model.classifier.state_dict().items())
    assert all(weight.requires_grad for weight in model.classifier.parameters())


def test_only_an_adapter_that_trains_the_backbone_gets_a_copy_of_it():
    model = tiny_model()
    scale = model.classifier.backbone.stem[1].weight

    def shares(adapt):
        predictor = open_predictor(model, adapt, shares_for(adapt), device="cpu")
        held = predictor.adapter.classifier.backbone.stem[1].weight
        return held.data_ptr() == scale.data_ptr()

    assert [shares(name) for name in ("none", "auto", "ttbn", "tent")] == [True] * 3 + [False]


@pytest.mark.skipif(not int8_works(), reason="needs oneDNN's 8-bit products")
def test_a_frozen_encoder_is_hashed_and_quantised_once_and_never_copied(monkeypatch):
    model = tiny_model("probe", int8_vit)
    backbone, version = model.classifier.backbone, tensors.weights_version(model.classifier)
    quantised, hashed = counted(monkeypatch, encoder, "quantise"), []
    digests = tensors._DIGESTS
    streams = Streams(model, "auto", device="cpu", shares="even")
    held = streams.site().predictor.adapter.classifier.backbone
    assert [x.data_ptr() for x in held.parameters()] == [
        x.data_ptr() for x in backbone.parameters()
    ]
    for seed in range(3):
        streams.predict(noise(20, seed), "camera")
        model.predict(noise(3, seed), device="cpu")
        anyshift.estimate(model, noise(3, seed + 10), device="cpu")
        hashed.append([id(digests[weight]) for weight in backbone.parameters()])
    assert len(quantised) == 1 and hashed[0] == hashed[-1]
    assert tensors.weights_version(model.classifier) == version


def test_a_lone_frame_is_not_written_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path))
    model = tiny_model("probe", tiny_vit)
    passes = counted(monkeypatch, encoder.FrozenEncoder, "encode")
    model.predict(Image.fromarray(PIXELS[0]), details=True)
    assert len(passes) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("route", ["plain", "under an adapter", "adapted"])
def test_predict_passes_each_image_through_the_network_once(route, tmp_path, monkeypatch):
    model, pixels = tiny_model(), noise(40, high=90)
    if route == "adapted":
        model = anyshift.adapt(model, pixels, out=tmp_path / "run", adapt="ttbn")
    passes = counted(monkeypatch, Backbone, "forward")
    adapt = "ttbn" if route == "under an adapter" else None
    predictions = anyshift.predict(model, pixels, out=tmp_path / "p.csv", adapt=adapt)
    assert sum(len(x) for _, x in passes) == len(pixels)
    assert (predictions[0].novelty is None) == bool(adapt)  # there it would cost a second pass


def test_details_add_probabilities_and_novelty():
    model = tiny_model()
    predictions = model.predict(noise(20, 5), details=True, adapt="ttbn")
    unadapted = model.active_site.novelty(torch.from_numpy(model.embed(noise(20, 5))))
    assert [p.novelty for p in predictions] == pytest.approx(unadapted.tolist(), abs=1e-3)
    first = predictions[0]
    assert list(first.probabilities) == list(NAMES)
    assert first.probabilities[first.label] == first.confidence
    assert without_source(model).predict(PIXELS, details=True)[0].novelty is None


def test_the_commands_write_details_and_embeddings(stripes_run, stripes_folder, tmp_path, command):
    files = [*sorted(stripes_folder.glob("*/*"))[:3][::-1], tmp_path / "missing.png"]
    names, model = list(map(str, files)), anyshift.load(stripes_run)
    assert command("predict", stripes_run, *files, "--details", "--out", tmp_path / "p.csv")[0] == 0
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header[:4] == ["path", "label", "confidence", "error"]
    assert header[4:] == ["p_across", "p_down", "p_grid", "novelty"]
    assert [row[0] for row in rows] == names and rows[3][4:] == [""] * 4
    written = np.array([row[4:7] for row in rows[:3]], float)
    assert written == pytest.approx(model.predict_proba(files[:3]), abs=1e-5)

    assert command("embed", stripes_run, *files, "--out", tmp_path / "e.npz")[0] == 0
    with np.load(tmp_path / "e.npz", allow_pickle=False) as arrays:
        assert arrays["paths"].tolist() == names
        np.testing.assert_allclose(arrays["embeddings"], model.embed(files), atol=1e-6)


def test_results_are_tables_in_which_names_stay_text(stripes_run, stripes_folder):
    predictions = tiny_model().predict(noise(30), details=True, min_confidence=0)
    frame, page = predictions.to_pandas(), predictions._repr_html_()
    assert frame.label.tolist() == [p.label for p in predictions]
    assert list(frame)[3:6] == ["abstained", "guess", "p_<b>cat</b>"]
    assert "p_&lt;b&gt;cat" in page and "<b>" not in page and page.count("<tr>") == 21

    evaluation = anyshift.evaluate(stripes_run, stripes_folder)
    assert evaluation.to_pandas().accuracy.tolist() == [evaluation.accuracy]
    assert anyshift.estimate(stripes_run, stripes_folder).to_pandas().images.tolist() == [48]
    assert anyshift.inspect(stripes_folder).to_pandas().images.tolist() == [16] * 3
    assert anyshift.embed(tiny_model(), PIXELS).to_pandas().shape == (6, 1 + 6)
