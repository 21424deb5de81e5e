import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from anyshift import UserError
from anyshift.encoders.backbones.base import Needs, batch_norms
from anyshift.encoders.backbones.recalibrate import recalibrate_norms
from anyshift.encoders.backbones.rescale import rescale_kernels
from anyshift.encoders.backbones.zoo import create_backbone, describe, rebuild_backbone
from anyshift.encoders.devices import place
from anyshift.training.diversity import filter_diversity


@pytest.mark.parametrize(
    ("name", "layout", "norm"),
    [
        ("test_resnet", "maps", "batch"),
        ("test_efficientnet", "maps", "batch"),
        ("mobilenetv3_small_050", "maps", "batch"),
        ("regnetx_002", "maps", "batch"),
        ("test_convnext", "maps", "other"),
        ("test_vit", "tokens", "other"),
    ],
)
def test_stages_compute_what_timm_does(name, layout, norm):
    torch.manual_seed(0)
    backbone = create_backbone(name, 64, "none").eval()
    torch.manual_seed(0)
    options = {"img_size": 64} if layout == "tokens" else {}
    whole = timm.create_model(name, num_classes=0, **options).eval()
    x = torch.randn(2, 3, 64, 64)
    assert (backbone.spec.staged, backbone.spec.layout, backbone.norm) == (True, layout, norm)
    assert [len(stage) > 0 for stage in backbone.stages] == [True] * 4
    torch.testing.assert_close(backbone(x), whole(x))
    assert len(backbone.state_dict()) == len(whole.state_dict())
    twin = rebuild_backbone(backbone.spec).eval()
    twin.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(twin(x), whole(x))


def test_resnet_is_cut_at_its_layers_at_any_size():
    backbone = create_backbone("resnet18", 16, "none")
    stages = [(f"layer{i}.0", f"layer{i}.1") for i in (1, 2, 3, 4)]
    stem = ("conv1", "bn1", "act1", "maxpool")
    assert backbone.spec.cuts == (stem, *stages, ("global_pool", "fc"))
    assert backbone.channels == [64, 64, 128, 256, 512]


def test_a_bare_name_is_recorded_with_its_tag():
    assert describe("resnet18").name == "resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet81", "Did you mean 'resnet"), ("resnet18.a1_in1", "mean 'resnet18.a1_in1k'")],
)
def test_a_mistyped_backbone_gets_a_suggestion(name, message):
    with pytest.raises(UserError, match=message):
        describe(name)


def test_missing_pretrained_weights_are_an_error(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(UserError, match=r"(?s)resnet18\.a1_in1k: no network.*--weights none"):
        create_backbone("resnet18.a1_in1k", 32)


def test_a_weights_file_is_loaded_whole_or_refused(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, tmp_path / "all.safetensors")
    backbone = create_backbone("test_resnet", 32, str(tmp_path / "all.safetensors"))
    assert backbone.stages[3][0].conv1.weight.equal(state["layer4.0.conv1.weight"])

    del state["layer4.0.conv1.weight"]
    save_file(state, tmp_path / "some.safetensors")
    with pytest.raises(UserError, match=r"some\.safetensors.*layer4\.0\.conv1\.weight"):
        create_backbone("test_resnet", 32, str(tmp_path / "some.safetensors"))

    torch.save(state, tmp_path / "pickle.pth")
    with pytest.raises(UserError, match=r"pickle\.pth: not a safetensors file"):
        create_backbone("test_resnet", 32, str(tmp_path / "pickle.pth"))


def test_a_module_that_cannot_be_cut_serves_methods_that_need_no_stages():
    backbone = create_backbone(nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU()), 16)
    assert backbone(torch.zeros(2, 3, 16, 16)).shape == (2, 5)
    assert Needs().unmet(backbone) is None
    with pytest.raises(UserError, match="iai needs a backbone in stages"):
        Needs(stages=True).check("iai", backbone, "another")


def test_frozen_stages_keep_their_weights_and_statistics():
    backbone = create_backbone("test_resnet", 32, "none")
    backbone.freeze(2)
    backbone.train()(torch.randn(4, 3, 32, 32))
    parts = [backbone.stem, *backbone.stages]
    moved = [any(n.num_batches_tracked > 0 for n in batch_norms(p).values()) for p in parts]
    assert moved == [False, False, False, True, True]
    assert [next(part.parameters()).requires_grad for part in parts] == moved


@pytest.mark.parametrize("training", [False, True])
def test_rescaling_keeps_the_function_and_gives_three_times_he_scale(training):
    backbone = create_backbone("test_resnet", 32, "none")
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data *= 7
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)
            layer.running_mean.normal_()
            layer.running_var.uniform_(20, 80)
    scaled = rescale_kernels(backbone)
    x = torch.randn(8, 3, 32, 32)
    expected = backbone.train(training)(x)
    torch.testing.assert_close(scaled.train(training)(x), expected, rtol=1e-3, atol=1e-3)
    kernel = scaled.stages[0][0].conv1.weight
    assert kernel.std().item() == pytest.approx(3 * (2 / (len(kernel) * 9)) ** 0.5)


def test_after_recalibration_training_mode_computes_the_pretrained_function():
    torch.manual_seed(0)
    backbone = create_backbone("test_resnet", 64, "none")
    for layer in batch_norms(backbone).values():
        layer.weight.data.uniform_(0.5, 1)
        layer.running_mean.normal_(std=0.3)
    x, other = torch.randn(2, 24, 3, 64, 64)
    expected, expected_other = backbone.eval()(x), backbone(other)
    assert not torch.allclose(copy.deepcopy(backbone).train()(x), expected, atol=0.1)
    recalibrate_norms(backbone, x.split(16))
    torch.testing.assert_close(backbone(other), expected_other, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(backbone.train()(x), expected, rtol=1e-3, atol=1e-3)


def test_filter_diversity_equals_the_sum_over_pairs():
    layers = nn.Sequential(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), nn.Linear(4, 3))
    expected = 0
    for layer in layers[::2]:
        filters = [f.flatten() / f.norm() for f in layer.weight.detach()]
        expected += sum((a - b).abs().sum() for a in filters for b in filters) / len(filters) ** 2
    assert filter_diversity(layers) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 2), (3, 3)])
def test_placing_a_convolution_changes_neither_output_nor_gradient(stride, shape):
    plain = nn.Conv2d(4, 5, 3, stride, 1)
    placed = place(copy.deepcopy(plain), torch.device("cpu"))
    x = torch.randn(3, 4, *shape, requires_grad=True)
    results = [
        (y := conv(x), torch.autograd.grad(y.square().sum(), [x, conv.weight]))
        for conv in (plain, placed)
    ]
    torch.testing.assert_close(*results)
