import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import anyshift
from anyshift import AnyshiftError, UserError
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import ARCHITECTURES
from anyshift.encoders.backbones.base import Backbone, Stage
from anyshift.exporting import graph
from anyshift.field.adapt import adapt_and_freeze
from anyshift.field.sites import site_to_write
from anyshift.heads.rule import Rule
from anyshift.model.predictor import Predictor
from tests.serving.models import NAMES, answers, edited, noise, tiny_model, tiny_vit
from tests.tiny import tiny_backbone


def shallow_backbone():
    """One convolution, since the exporter's time grows with the number of layers."""
    whole = tiny_backbone()
    return Backbone(
        whole.spec, [whole.stem, *(Stage() for _ in range(3)), whole.stages[0], whole.pool]
    )


def reusing(path, monkeypatch):
    """Skip the tracing, which takes seconds, and go on with the graph in `path`."""
    monkeypatch.setattr(graph, "trace", lambda _: onnx.load(path))


@pytest.mark.parametrize(
    "architecture", sorted(set(ARCHITECTURES) - {"linear", "probe", "ensemble", "tiled"})
)
def test_each_architecture_gives_its_answers_with_adapted_statistics(tmp_path, architecture):
    options = {"branched": {"branches": 2, "shared": 3, "reweight": True}}.get(architecture)
    model = tiny_model(architecture, shallow_backbone, options, temperature=0.1)
    if architecture == "branched":
        model.classifier.w.copy_(torch.tensor([0.2, 3.0]))
    pixels = noise(5, high=90)
    predictor = Predictor(site_to_write(model, None), "ttbn", {"momentum": 1}, "cpu")
    adapted = adapt_and_freeze(predictor, ImageSet.from_arrays(pixels))

    found = graph.Runtime(anyshift.export(adapted, tmp_path / "m.onnx").path).probabilities(pixels)
    assert found == pytest.approx(answers(adapted, pixels), abs=1e-5)
    assert found != pytest.approx(answers(model, pixels), abs=1e-3)


def test_a_probe_on_a_transformer_in_float_and_in_int8(tmp_path, monkeypatch, caplog):
    model, pixels = tiny_model("probe", tiny_vit, temperature=0.05), noise(7)
    expected = answers(model, pixels)
    result = anyshift.export(model, tmp_path / "float.onnx")
    assert graph.Runtime(result.path).probabilities(pixels) == pytest.approx(expected, abs=1e-4)
    properties = graph.Runtime(result.path).session.get_modelmeta().custom_metadata_map
    assert json.loads(properties["classes"]) == list(NAMES)

    reusing(result.path, monkeypatch)
    unlabelled = ImageSet.from_arrays(pixels)
    small = anyshift.export(model, tmp_path / "int8.onnx", int8=True, data=unlabelled)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(small.path).graph.node}
    assert graph.Runtime(small.path).probabilities(pixels) == pytest.approx(expected, abs=0.1)
    assert (small.images, small.accuracy) == (7, None) and "not measured" in caplog.text


def test_the_file_stands_alone(stripes_onnx):
    session = graph.Runtime(stripes_onnx.path).session
    (images,), (probabilities, _) = session.get_inputs(), session.get_outputs()
    assert (images.name, images.type) == ("images", "tensor(uint8)")
    assert (images.shape, probabilities.shape) == (["batch", 32, 32, 3], ["batch", 3])
    properties = session.get_modelmeta().custom_metadata_map
    assert json.loads(properties["classes"]) == ["across", "down", "grid"]
    assert json.loads(properties["decoding"])["size"] == 32
    assert list(stripes_onnx.path.parent.iterdir()) == [stripes_onnx.path]
    assert b'.py", line' not in stripes_onnx.path.read_bytes()
    assert (stripes_onnx.images, stripes_onnx.agreement) == (48, 1.0)


def test_int8_reports_what_it_costs(
    tmp_path, monkeypatch, command, stripes_run, stripes_folder, stripes_onnx
):
    reusing(stripes_onnx.path, monkeypatch)
    out = tmp_path / "int8.onnx"
    arguments = ["export", stripes_run, "--out", out, "--int8", "--data", stripes_folder]
    code, output, _ = command(*arguments, "--json")
    report = json.loads(output)
    assert code == 0
    assert report["bytes"] == out.stat().st_size < stripes_onnx.bytes / 2

    model, file = anyshift.load(stripes_run), graph.Runtime(out)
    images = anyshift.data.load_images(stripes_folder, model.decoding)
    labels = file.probabilities(images.pixels(slice(None))).argmax(1)
    assert report["accuracy"] == np.mean(labels == images.labels) > 0.9
    assert report["model_accuracy"] == anyshift.evaluate(model, stripes_folder).accuracy
    assert "classes" in file.session.get_modelmeta().custom_metadata_map


def test_a_wrong_graph_replaces_nothing(tmp_path, monkeypatch, stripes_run, stripes_onnx):
    reusing(stripes_onnx.path, monkeypatch)
    model = anyshift.load(stripes_run)
    (out := tmp_path / "model.onnx").write_text("the last good export")
    with pytest.raises(AnyshiftError, match="does not give the model's answers"):
        anyshift.export(edited(model, temperature=model.temperature * 1.1), out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "the last good export"


def test_a_module_that_cannot_be_traced_is_named(tmp_path):
    class ThroughNumpy(nn.Module):
        def forward(self, x):
            return x * float(x.detach().numpy().max() > 0)

    def backbone():
        whole = tiny_backbone()
        return Backbone(whole.spec, [Stage(ThroughNumpy()), *[Stage()] * 4, whole.pool])

    with pytest.raises(AnyshiftError, match="tiny cannot be written as ONNX"):
        anyshift.export(tiny_model("linear", backbone), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "flags", "cause"),
    [
        (".", [], "is a folder"),
        ("model.safetensors", [], "must end in .onnx"),
        ("m.onnx", ["--int8"], "--int8 needs --data"),
        ("m.onnx", ["--data", "absent"], "absent"),
    ],
)
def test_mistakes_are_refused(tmp_path, command, stripes_run, out, flags, cause):
    code, _, messages = command("export", stripes_run, "--out", tmp_path / out, *flags)
    assert code == 2 and cause in messages and not list(tmp_path.iterdir())


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.setitem(sys.modules, "python_multipart", None)
    with pytest.raises(UserError, match=r"pip install .*\[onnx\]"):
        anyshift.export(tmp_path, tmp_path / "m.onnx")
    with pytest.raises(UserError, match=r"pip install .*\[serve\]"):
        anyshift.serve(tmp_path)


def test_the_file_gives_novelty_unless_that_is_declined(stripes_onnx, stripes_run, tmp_path):
    def outputs(export):
        return [x.name for x in onnxruntime.InferenceSession(export.path).get_outputs()]

    assert outputs(stripes_onnx) == ["probabilities", "novelty"]
    plain = anyshift.export(stripes_run, tmp_path / "model.onnx", novelty=False)
    assert outputs(plain) == ["probabilities"]


def test_a_guarantee_is_never_exported_in_int8(tmp_path):
    model = tiny_model(rule=Rule(min_confidence=0.5, guarantees=("Few errors.",)), float32=True)
    with pytest.raises(UserError, match="would not hold in int8"):
        anyshift.export(model, tmp_path / "m.onnx", int8=True, data=noise(4))
    assert not list(tmp_path.iterdir())
