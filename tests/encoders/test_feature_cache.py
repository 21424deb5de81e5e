import copy

import pytest
import torch

from anyshift.data import clear_cache, list_cache
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.embed import Embedder
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.testing import stripes
from tests.tiny import tiny_backbone


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The number of images that really pass through an encoder, in an empty cache."""
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path))
    counts, encode = [], FrozenEncoder.encode
    monkeypatch.setattr(FrozenEncoder, "encode", lambda b, x: counts.append(len(x)) or encode(b, x))
    return counts


@pytest.fixture
def probe(tiny_siglip):
    return Probe(create_backbone(tiny_siglip), 2).eval()


X = stripes(5)


def embed(classifier, images):
    return Embedder(classifier)(images)


def test_only_new_images_are_encoded_even_by_another_copy(probe, encoded):
    first = embed(probe, X.subset([0, 1, 2]))
    again = embed(copy.deepcopy(probe), X.subset([4, 3, 2, 1, 0])).flip(0)
    assert encoded == [3, 2]
    assert torch.equal(again[:3], first)
    torch.testing.assert_close(again, probe.features(probe.prepare(X.pixels(slice(None)))))


def test_other_weights_get_other_features(probe, encoded):
    before = embed(probe, X)
    next(probe.backbone.parameters()).mul_(2)
    assert not torch.allclose(embed(probe, X), before)
    assert encoded == [5, 5]


def test_a_backbone_itself_and_a_classifier_without_frozen_encoders_cache_nothing(probe, encoded):
    probe(probe.prepare(X.pixels(slice(None))))
    embed(Classifier(tiny_backbone(), 2), X)
    assert list_cache() == []


def test_features_are_listed_and_cleared(probe, encoded, tiny_siglip):
    embed(probe, X)
    assert [entry.source for entry in list_cache()] == [tiny_siglip]
    clear_cache()
    embed(probe, X)
    assert encoded == [5, 5]


def test_a_damaged_cache_costs_only_time(probe, encoded, tmp_path):
    before = embed(probe, X)
    for store in tmp_path.rglob("vectors.sqlite"):
        store.write_bytes(b"rubbish" * 200)
    assert torch.equal(embed(probe, X), before)
    assert torch.equal(embed(probe, X), before)
    assert encoded == [5, 5]
