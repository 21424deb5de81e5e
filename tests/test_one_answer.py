"""An image gets one answer from a saved model, wherever and beside whatever it is asked."""

import csv
import shutil

import numpy as np
import pytest
import timm
from fastapi.testclient import TestClient

import anyshift
from anyshift.data import load_images
from anyshift.exporting.graph import Runtime
from anyshift.serving.app import create_app
from anyshift.serving.streams import Streams
from anyshift.testing import stripes
from tests.planning import set_planner
from tests.tiny import QUICK, write_folders

KINDS = ("default", "l2gp", "iai", "wrapped", "adapted", "updated", "calibrated")
# A default model runs in int8 until it is calibrated, and its ONNX file in float32.
INT8_ROUNDING = {"default": 0.05, "updated": 0.05}


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    """Dim images, on which any adapter would act, in one folder for each class."""
    images = stripes(48, seed=1)
    dim = type(images).from_arrays(images.pixels(slice(None)) // 2, images.labels, images.classes)
    return write_folders(dim, tmp_path_factory.mktemp("one-answer") / "field")


@pytest.fixture(scope="module")
def runs(field, stripes_folder, tiny_siglip, tiny_vit):
    """A function that gives the folder of each kind of model, and makes it on first use."""
    root, files = field.parent, sorted(field.glob("*/*"), key=lambda file: file.name)

    def label_file(name, chosen):
        rows = [("path", "label"), *((file, file.parent.name) for file in chosen)]
        with (root / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
        return root / name

    def make(kind, out):
        if kind == "default":
            with pytest.MonkeyPatch.context() as patch:
                set_planner(patch, encoders=(tiny_siglip, tiny_vit))
                anyshift.train(stripes_folder, out)
        elif kind == "wrapped":
            network = timm.create_model("test_resnet", num_classes=3)
            anyshift.wrap(network, stripes(3).classes, size=32, source=stripes_folder).save(out)
        elif kind == "adapted":
            anyshift.adapt(run("l2gp"), field, out=out, adapt="ttbn")
        elif kind == "updated":
            labels = label_file("labels.csv", files[:12])
            anyshift.update(run("default"), field, labels=labels, out=out)
        elif kind == "calibrated":
            sample, recalls = label_file("sample.csv", files[12:]), {"across": 0.7, "down": 0.7}
            anyshift.calibrate(run("updated"), field, labels=sample, out=out, min_recall=recalls)
        else:
            anyshift.train(stripes_folder, out, method=kind, settings=QUICK)

    def run(kind):
        if not (root / kind).exists():
            make(kind, root / kind)
        return root / kind

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_an_image_the_same_answer(kind, runs, field, tmp_path, monkeypatch):
    model, files = anyshift.load(runs(kind)), sorted(field.glob("*/*"))
    whole = {p.path: p for p in anyshift.predict(runs(kind), field, details=True)}
    expected = [whole[str(file)] for file in files]
    table = np.array([list(p.probabilities.values()) for p in expected])

    def check(labels, probabilities, rows=slice(None)):
        assert list(labels) == [p.label for p in expected[rows]]
        assert np.array(probabilities) == pytest.approx(table[rows], abs=1e-4)

    def check_predictions(predictions, rows=slice(None)):
        check(
            [p.label for p in predictions], [[*p.probabilities.values()] for p in predictions], rows
        )

    # Each route computes afresh, so that no cache can make them agree.
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "alone"))
    check_predictions([model.predict(file, details=True)[0] for file in files[::6]], np.s_[::6])
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "reversed"))
    check_predictions(model.predict(files[::-1], batch_size=5, seed=3, details=True), np.s_[::-1])
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "one class"))
    one_class = shutil.copytree(field / "across", tmp_path / "folder")
    check_predictions(model.predict(one_class, details=True), np.s_[:16])

    right = [
        (p.label or p.guess) == file.parent.name for p, file in zip(expected, files, strict=True)
    ]
    scored = anyshift.evaluate(model, field).targets[0]
    assert scored.accuracy == pytest.approx(np.mean(right))
    assert scored.abstained == sum(p.abstained for p in expected)

    client = TestClient(create_app(Streams(model)))
    for route in ("/predict", "/predict?stream=line"):
        uploads = [("images", (file.name, file.read_bytes())) for file in files]
        rows = client.post(route, files=uploads).json()["predictions"]
        check([row["label"] for row in rows], [[*row["probabilities"].values()] for row in rows])

    session = Runtime(anyshift.export(model, tmp_path / "model.onnx").path).session
    pixels = load_images(files, model.decoding).pixels(slice(None))
    probabilities, novelty, *labels = session.run(None, {"images": pixels})
    if tolerance := INT8_ROUNDING.get(kind):
        assert probabilities == pytest.approx(table, abs=tolerance)
    else:
        indices = labels[0] if model.rule else probabilities.argmax(1)
        check([model.classes[index] if index >= 0 else None for index in indices], probabilities)
        assert novelty == pytest.approx([p.novelty for p in expected], abs=0.01)


def test_evaluate_also_shows_l2gp_with_its_papers_adapter(runs, field, command):
    result = anyshift.evaluate(runs("l2gp"), field)
    assert (result.adapter, result.with_published_adapter.adapter) == ("none", "ttbn")
    named = anyshift.evaluate(runs("l2gp"), field, adapt="ttbn")
    assert result.with_published_adapter.targets == named.targets
    assert named.with_published_adapter is None
    code, printed, _ = command("evaluate", runs("l2gp"), field)
    assert code == 0 and "field, with ttbn" in printed and "IMAGES --adapt ttbn --out" in printed
    assert anyshift.evaluate(runs("adapted"), field).with_published_adapter is None


def test_the_two_files_that_the_manual_names_give_every_sites_answers(runs, field, tmp_path):
    for name in ("model.json", "model.safetensors"):
        shutil.copy(runs("calibrated") / name, tmp_path)
    whole, bare = anyshift.load(runs("calibrated")), anyshift.load(tmp_path)
    for site in whole.sites:
        assert (bare.predict_proba(field, site=site) == whole.predict_proba(field, site=site)).all()
    assert [p.label for p in bare.predict(field)] == [p.label for p in whole.predict(field)]


def test_a_guarantee_is_not_exported_in_other_arithmetic(runs, field, tmp_path):
    with pytest.raises(anyshift.UserError, match="would not hold in int8"):
        anyshift.export(runs("calibrated"), tmp_path / "model.onnx", int8=True, data=field)
