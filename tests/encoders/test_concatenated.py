import numpy as np
import pytest
import torch

import anyshift
from anyshift.data import Decoding
from anyshift.encoders.architectures.concatenated import Concatenated
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.embed import Embedder
from anyshift.exporting.graph import Runtime
from anyshift.model.model import new_model
from anyshift.testing import stripes


def test_encoders_side_by_side_reopen_export_and_share_their_cache(
    tiny_siglip, tiny_vit, tmp_path, monkeypatch
):
    probes = [Probe(create_backbone(name), 3).eval() for name in (tiny_siglip, tiny_vit, tiny_vit)]
    images, gains = stripes(6), (2, 5, 1)
    expected = torch.cat([g * Embedder(p)(images) for g, p in zip(gains, probes, strict=True)], 1)
    first, *others = (probe.backbone for probe in probes)
    classifier = Concatenated(first, 3, others, gains).eval()
    new_model(classifier, ("a", "b", "c"), Decoding(size=32)).save(tmp_path)

    exported = Runtime(anyshift.export(tmp_path, tmp_path / "model.onnx").path)
    monkeypatch.setattr("anyshift.encoders.frozen.FrozenEncoder.encode", None)
    model = anyshift.load(tmp_path)
    assert model.embed(images) == pytest.approx(expected.numpy(), abs=1e-6)
    monkeypatch.setattr(type(images), "pixels", None)  # now they need not even be read
    probabilities = model.predict_proba(images)
    monkeypatch.undo()
    assert exported.probabilities(images.pixels(np.arange(6))) == pytest.approx(
        probabilities, abs=1e-4
    )
