import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anyshift
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.architectures.concatenated import Concatenated
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.exporting.graph import Runtime
from anyshift.model.model import new_model

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), dtype=np.uint8)


def test_wide_features_add_the_patches_mean_and_deviation_at_two_depths(tiny_vit):
    narrow = create_backbone(tiny_vit).eval()
    wide, x = narrow.widened(), narrow.normalize(to_images(PIXELS, CPU))
    expected = [narrow(x)]
    for stages in (2, 4):
        patches = F.layer_norm(narrow.lower(x, stages)[:, 1:], (32,), eps=1e-6)
        expected += [patches.mean(1), patches.std(1, correction=0)]
    assert (narrow.width, wide.width) == (32, 160)
    torch.testing.assert_close(wide.split(wide(x)), expected)
    torch.testing.assert_close(FrozenEncoder(wide, CPU).encode(PIXELS), wide(x))
    assert wide.state_dict().keys() == narrow.state_dict().keys()


def test_a_narrow_encoder_is_stored_and_cached_as_it_was(tiny_vit):
    narrow = create_backbone(tiny_vit).eval()
    stores = [FrozenEncoder(x, CPU).store.entry for x in (narrow.widened(), narrow)]
    assert "wide" not in narrow.spec.model_dump()
    assert stores[0] != stores[1]


def test_a_wide_model_answers_alike_when_saved_exported_and_mapped(tmp_path, tiny_vit):
    first, second = (create_backbone(tiny_vit, int8=True) for _ in range(2))
    classifier = Concatenated(first, 3, [second.widened()], [1, 2, 3, 4, 5, 6]).eval()
    model = new_model(classifier, "abc", Decoding(size=32))
    lengths = np.linalg.norm(model.embed(PIXELS).reshape(5, 6, 32), axis=2)
    assert lengths == pytest.approx(np.tile([1, 2, 3, 4, 5, 6], (5, 1)), abs=1e-4)

    expected = model.predict_proba(PIXELS)
    model.save(tmp_path / "run")
    mapped = anyshift.predict(tmp_path / "run", PIXELS[0], maps=tmp_path / "maps")
    assert mapped[0].confidence == pytest.approx(expected[0].max(), abs=1e-5)
    anyshift.export(tmp_path / "run", tmp_path / "model.onnx")
    assert Runtime(tmp_path / "model.onnx").probabilities(PIXELS) == pytest.approx(
        expected, abs=0.01
    )
