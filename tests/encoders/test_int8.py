import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyshift
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.int8 import Int8Linear, int8_works, quantise, with_rounded_weights
from anyshift.testing import stripes

pytestmark = pytest.mark.skipif(not int8_works(), reason="needs oneDNN's 8-bit products")

CPU, IMAGES, ROWS = torch.device("cpu"), stripes(5), np.arange(5)
PIXELS = IMAGES.pixels(ROWS)


def encoders(name):
    pair = [create_backbone(name, int8=int8) for int8 in (False, True)]
    for encoder in pair:
        encoder.freeze_all()
    return [FrozenEncoder(encoder, CPU) for encoder in pair]


def test_one_huge_channel_does_not_drown_the_rest():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32).requires_grad_(False), torch.randn(2, 9, 64)
    x[..., 5], layer.weight[:, 5] = 30, 0
    assert (Int8Linear(layer)(x) - layer(x)).norm() / layer(x).norm() < 0.1
    assert Int8Linear(layer)(torch.zeros(1, 64)).allclose(layer.bias)


def test_features_are_close_and_cached_apart(tiny_siglip):
    plain, quick = encoders(tiny_siglip)
    expected, found = plain.cached(IMAGES, ROWS), quick.cached(IMAGES, ROWS)
    assert not found.equal(expected)
    assert F.cosine_similarity(found, expected).min() > 0.999
    torch.testing.assert_close(quick.encode(PIXELS[3:4]), found[3:4], atol=1e-2, rtol=0)


def test_new_weights_are_heeded_and_the_backbone_itself_stays_float32(tiny_siglip):
    plain, quick = encoders(tiny_siglip)
    before = quick.encode(PIXELS)
    for encoder in (plain, quick):
        for weight in encoder.backbone.stages.parameters():
            weight.neg_()
    expected = plain.encode(PIXELS)
    assert (quick.encode(PIXELS) - expected).norm() < 0.2 * (before - expected).norm()
    x = torch.randn(5, 3, 32, 32, requires_grad=True)
    assert quick.backbone(x).equal(plain.backbone(x)) and quick.backbone(x).requires_grad


@pytest.mark.parametrize("method", ["probe", None])
def test_a_model_keeps_its_precision(tiny_siglip, tmp_path, method):
    named = {"method": method} if method else {}
    anyshift.train(stripes(48), tmp_path, backbone=tiny_siglip, precision="int8", **named)
    model = anyshift.load(tmp_path)
    assert FrozenEncoder(model.classifier.backbone, CPU).int8
    assert anyshift.evaluate(model, stripes(24, seed=1)).accuracy > 0.6


def test_it_is_exported_with_its_own_arithmetic(tiny_siglip, tmp_path):
    graph = pytest.importorskip("anyshift.exporting.graph")
    settings = {"method": "probe", "backbone": tiny_siglip, "precision": "int8"}
    model = anyshift.train(images := stripes(24), tmp_path / "run", settings=settings)
    result = anyshift.export(model, tmp_path / "model.onnx")
    assert result.int8 and b"MatMulInteger" in result.path.read_bytes()
    file, pixels = graph.Runtime(result.path), images.pixels(slice(None))
    found, expected = file.probabilities(pixels), model.predict_proba(images)
    rounded_weights_alone = graph.Pipeline(model).probabilities(pixels)
    assert abs(found - expected).mean() < 0.5 * abs(rounded_weights_alone - expected).mean()
    assert file.probabilities(pixels[:1]) == pytest.approx(found[:1], abs=1e-4)


def test_rounded_weights_in_float32_come_nearer_to_int8_than_the_exact_ones(tiny_siglip):
    encoder = create_backbone(tiny_siglip, int8=True).eval()
    x = torch.randn(16, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        exact, in_int8 = encoder(x), quantise(encoder)(x)
        rounded = with_rounded_weights(encoder, [encoder])(x)
        assert (rounded - in_int8).norm() < 0.7 * (exact - in_int8).norm()
        assert encoder(x).equal(exact)
