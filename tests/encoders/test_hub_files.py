import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import anyshift
from anyshift import UserError
from anyshift.auto.constants import PLANNER
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.zoo import create_backbone, describe, rebuild_backbone
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.text import reads_text, text_head
from tests.fake_hub import fake_hub  # noqa: F401
from tests.hub_models import save_encoder
from tests.planning import set_planner, tints

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def server(fake_hub):  # noqa: F811
    return fake_hub


def save_timm(folder, architecture, **model_args):
    """Save a model as timm's Hub repositories hold it, and return the model."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=7, **model_args).eval()
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "num_classes": 7, "model_args": model_args}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "mean": [0.1] * 3, "std": [0.2] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def test_shards_are_read_from_a_folder_an_index_the_hub_and_its_cache(
    server, tiny_siglip, tmp_path
):
    folder = tmp_path / "sharded"
    save_encoder("siglip", folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    server.add("someone/sharded", folder)
    whole = create_backbone(tiny_siglip).eval()

    def check(*arguments):
        torch.testing.assert_close(create_backbone(*arguments).eval()(X), whole(X))

    check(str(folder))
    check(tiny_siglip, None, str(folder / hub.SHARD_INDEX))
    check("someone/sharded")
    server.go_offline()
    check("hf-hub:someone/sharded")
    classes = ["grid", "down"]
    torch.testing.assert_close(
        text_head(describe(str(folder)), classes), text_head(whole.spec, classes)
    )

    for shard, cause in [("lost", r"has no lost\.safetensors"), ("../other", "that lie beside it")]:
        index = {"weight_map": {"a": f"{shard}.safetensors"}}
        (folder / hub.SHARD_INDEX).write_text(json.dumps(index))
        with pytest.raises(UserError, match=cause):
            create_backbone(str(folder))


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [("test_resnet", {}), ("test_vit", {"img_size": 32, "depth": 4, "global_pool": "avg"})],
)
def test_timms_format_gives_timms_features(server, tmp_path, architecture, model_args):
    folder = tmp_path / "model"
    theirs = save_timm(folder, architecture, **model_args)
    expected = theirs.forward_head(theirs.forward_features(X), pre_logits=True)
    server.add("timm/unlisted", folder)
    server.add("someone/model", folder, "v2")
    for name in (
        folder,
        f"local-dir:{folder}",
        "hf-hub:timm/unlisted",
        "hf_hub:someone/model@v2",
    ):
        backbone = create_backbone(str(name)).eval()
        torch.testing.assert_close(backbone(X), expected)
        spec = backbone.spec
        assert (spec.size, spec.mean, spec.std, spec.staged) == (32, (0.1,) * 3, (0.2,) * 3, True)
        assert describe(spec.name).config == spec.config  # a run's record names it this way

    server.go_offline()
    shutil.rmtree(folder)
    rebuilt = rebuild_backbone(spec.model_copy(update={"name": str(folder)})).eval()
    rebuilt.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(rebuilt(X), expected)


def test_a_name_that_timm_lists_needs_no_connection(server):
    server.go_offline()
    assert describe("hf-hub:timm/resnet18.a1_in1k") == describe("resnet18.a1_in1k")


def test_timms_format_opens_no_pickle(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    torch.save(save_timm(folder, "test_resnet").state_dict(), folder / "pytorch_model.bin")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] = {"checkpoint_path": str(folder / "pytorch_model.bin")}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("A pickle was opened."))
    assert create_backbone(str(folder)).spec.config["architecture"] == "test_resnet"
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights"):
        create_backbone(str(folder))


@pytest.mark.parametrize("mirror", [False, True])
def test_a_repository_needs_only_one_of_the_two_processor_files(server, tiny_siglip, mirror):
    server.mirror = mirror
    server.add("someone/model", Path(tiny_siglip))
    assert describe("someone/model").std == (0.25,) * 3


def test_a_cached_model_works_offline_without_its_optional_files(server, tiny_siglip, caplog):
    server.add("someone/bare", Path(tiny_siglip))
    for file in (hub.CONFIG, hub.WEIGHTS):
        hub.fetch("someone/bare", file)
    server.go_offline()
    spec = create_backbone("someone/bare", 32).spec
    assert not reads_text(spec) and spec.mean == spec.std == (0.5,) * 3  # as for every SigLIP
    assert "class names are not used" in caplog.text


def test_all_files_come_from_one_commit_after_the_branch_moves(server, tiny_siglip, tiny_vit):
    first = server.add("someone/model", Path(tiny_siglip))
    weights = hub.fetch("someone/model", hub.CONFIG).with_name(hub.WEIGHTS)
    server.add("someone/model", Path(tiny_vit))
    spec = create_backbone("someone/model").spec
    assert spec.commit == first and reads_text(spec)
    assert hub.on_disk("someone/model", hub.WEIGHTS) == weights


def test_the_default_encoders_are_pinned_and_the_model_records_the_commit(
    server, tiny_siglip, tiny_vit, tmp_path, monkeypatch
):
    assert set(PLANNER.encoders) <= hub.PINNED.keys()
    pinned = server.add("someone/pinned", Path(tiny_vit))
    latest = server.add("someone/pinned", Path(tiny_siglip))
    monkeypatch.setitem(hub.PINNED, "someone/pinned", pinned)
    set_planner(monkeypatch, encoders=("someone/pinned",))
    anyshift.train(tints(), tmp_path / "run")
    backbone = anyshift.load(tmp_path / "run").network.backbone
    assert backbone.spec.commit == pinned
    assert ModelCard.load(tmp_path / "run/README.md").data.base_model == ["someone/pinned"]
    assert create_backbone("someone/pinned@main").spec.commit == latest

    keyed = FrozenEncoder(backbone, torch.device("cpu")).store.entry
    backbone.spec = backbone.spec.model_copy(update={"commit": None})
    assert FrozenEncoder(backbone, torch.device("cpu")).store.entry == keyed


def test_hub_errors_keep_their_reason(server, tmp_path):
    with pytest.raises(hub.Unavailable, match=r"not found; if it is private, log in"):
        create_backbone("someone/model")
    save_timm(tmp_path / "model", "test_resnet")
    for repository in ("someone/model", "timm/test_resnet.r160_in1k"):
        server.add(repository, tmp_path / "model")
        server.gated.add(repository)
        with pytest.raises(hub.Unavailable, match=r"gated.*hf auth login"):
            create_backbone(repository)
    with pytest.raises(hub.Unavailable, match="Revision Not Found"):
        create_backbone("someone/model@v9")
    server.go_offline()
    with pytest.raises(hub.Unavailable, match="HF_HUB_OFFLINE"):
        create_backbone("someone/model")


@pytest.mark.parametrize(("kind", "red"), [("clip", 0.48145466), ("dinov2", 0.485)])
def test_a_model_without_a_processor_gets_its_familys_mean(tmp_path, caplog, kind, red):
    save_encoder(kind, tmp_path)
    (tmp_path / hub.PREPROCESSOR).unlink()
    assert describe(str(tmp_path)).mean[0] == pytest.approx(red)
    assert ("ImageNet's mean and std" in caplog.text) == (kind == "dinov2")
