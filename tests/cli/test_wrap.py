"""`anyshift wrap`, and what the other commands say of a model that anyshift did not save."""

import json

import pytest
import timm
import torch
import transformers
from timm.models._hub import save_for_hf

import anyshift
from anyshift.testing import stripes
from tests.hub_models import save_encoder

PIXELS = stripes(6, seed=3).pixels(slice(None))
X = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
SCALING = {"mean": (0.5,) * 3, "std": (0.25,) * 3}


def save_timm(folder, name="test_resnet", safe=True, **arguments):
    torch.manual_seed(0)
    overlay = SCALING | ({} if "img_size" in arguments else {"input_size": (3, 32, 32)})
    network = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=overlay, **arguments)
    labels = {"label_names": ["grid", "across", "down"]}
    stated = {key: value for key, value in arguments.items() if key == "depth"}
    save_for_hf(network, folder, labels, model_args=stated, safe_serialization=safe)
    return network.eval().requires_grad_(False)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_timm_folder_becomes_a_calibrated_model(command, tmp_path, stripes_folder):
    network, run = save_timm(tmp_path / "timm"), tmp_path / "run"
    line = ["wrap", tmp_path / "timm", "--out", run]
    assert command(*line, "--source", stripes_folder)[0] == 0
    model = anyshift.load(run)
    assert model.classes == ("grid", "across", "down") and len(model.active_site.source) == 48
    expected = (network(X) / model.temperature).softmax(1)
    assert model.predict_proba(PIXELS) == pytest.approx(expected, abs=1e-5)
    assert "--overwrite" in command(*line)[2]
    assert command(*line, "--classes", "x, y,z", "--overwrite")[0] == 0
    assert anyshift.load(run).classes == ("x", "y", "z")


def test_a_timm_folder_keeps_its_arguments_and_needs_a_size_that_it_does_not_state(
    command, tmp_path
):
    options = {"img_size": 32, "depth": 2, "global_pool": "avg", "in_chans": 1}
    network = save_timm(tmp_path / "timm", "test_vit", **options)
    config = json.loads((tmp_path / "timm" / "config.json").read_text())["pretrained_cfg"]
    config |= {"input_size": [3, 160, 160]}  # as older releases of timm leave it
    edit_config(tmp_path / "timm", pretrained_cfg=config, model_args={"depth": 2})
    line = ["wrap", tmp_path / "timm", "--out", tmp_path / "run"]
    assert "give that as --size" in command(*line)[2]
    assert command(*line, "--size", "32x32")[0] == 0
    found = anyshift.load(tmp_path / "run").predict_proba(list(PIXELS[..., 0]))
    assert found == pytest.approx(network(X[:, :1]).softmax(1), abs=1e-5)


def test_a_transformers_folder_becomes_a_model(command, tmp_path):
    network = save_encoder("vit", tmp_path / "vit").requires_grad_(False)
    edit_config(tmp_path / "vit", id2label={"1": "dog", "0": "cat"}, label2id={"cat": 0, "dog": 1})
    processor = tmp_path / "vit" / "preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"resample": 3}))
    line = ["wrap", tmp_path / "vit", "--out", tmp_path / "run"]
    assert "in another order: cat, dog" in command(*line, "--classes", "dog,cat")[2]
    assert command(*line)[0] == 0
    model = anyshift.load(tmp_path / "run")
    assert model.classes == ("cat", "dog") and model.decoding.interpolation == "bicubic"
    assert model.predict_proba(PIXELS) == pytest.approx(network(X).logits.softmax(1), abs=1e-5)
    assert str(tmp_path) not in (tmp_path / "run" / "model.json").read_text()
    edit_config(tmp_path / "vit", problem_type="multi_label_classification")
    assert "independent probability" in command(*line, "--overwrite")[2]


def test_a_transformers_folder_may_be_grey_and_not_square(command, tmp_path):
    shape = {"num_channels": 1, "embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape)).eval()
    network.save_pretrained(tmp_path / "hub")
    scaling = {"image_mean": [0.5], "image_std": [0.25], "size": {"height": 12, "width": 32}}
    transformers.ViTImageProcessor(**scaling).save_pretrained(tmp_path / "hub")
    assert command("wrap", tmp_path / "hub", "--out", tmp_path / "run")[0] == 0
    own = network.resnet(X[:, :1, :12]).pooler_output.flatten(1).detach()
    found = anyshift.load(tmp_path / "run").embed(list(PIXELS[:, :12, :, 0]))
    assert found == pytest.approx(own, abs=1e-5)


def test_what_is_no_classifier_in_safetensors_is_refused(
    command, tmp_path, tiny_siglip, monkeypatch
):
    save_timm(tmp_path / "pickled", safe=False)
    save_encoder("dinov2", tmp_path / "encoder")
    (tmp_path / "weights.pt").touch()
    monkeypatch.delattr(torch, "load")
    for name, cause in [
        (tmp_path / "pickled", "never opened"),
        (tmp_path / "encoder", "--backbone"),
        (tiny_siglip, "--backbone"),
        (tmp_path / "weights.pt", "load them into your network"),
        ("nowhere", "no such folder"),
    ]:
        code, _, said = command("wrap", name, "--out", tmp_path / "run")
        assert code == 2 and cause in said, said


def test_no_model_is_written_over_a_checkpoint(command, tmp_path, stripes_run):
    save_timm(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    assert "would be lost" in command("wrap", tmp_path, "--out", tmp_path, "--overwrite")[2]
    with pytest.raises(anyshift.UserError, match="would be lost"):
        anyshift.load(stripes_run).save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "predict RUN DATA --out new.csv",
        "embed RUN DATA --out new.npz",
        "evaluate RUN DATA",
        "compare RUN RUN --data DATA",
        "estimate RUN DATA",
        "label RUN DATA --labels new.csv --no-page",
        "update RUN DATA --labels new.csv --out new",
        "calibrate RUN DATA --labels new.csv --out new --max-error 0.1",
        "adapt RUN DATA --out new --shares even",
        "distill RUN DATA --out new",
        "report RUN --out new.html",
        "export RUN --out new.onnx",
        "serve RUN --host 127.0.0.1 --port 0",
    ],
)
def test_a_command_says_what_to_do_with_a_foreign_model(
    line, command, tmp_path, stripes_folder, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_timm("timm")
    (tmp_path / "net.onnx").touch()
    for run, advice in ("timm", 'anyshift wrap "timm" --out'), ("net.onnx", "an ONNX file"):
        code, _, said = command(
            *({"RUN": run, "DATA": stripes_folder}.get(w, w) for w in line.split())
        )
        assert code == 2 and advice in said, said
