import numpy as np
import pytest
import torch
from torch import nn

from anyshift.adapters import ADAPTERS
from anyshift.data import Decoding, ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.model.model import new_model
from anyshift.model.predictor import Predictor
from anyshift.report.saliency import explain_answers, occlusion_map
from tests.tiny import SIZE, tiny_backbone


def noise(count, size=SIZE):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), dtype=np.uint8)


def model_of(classifier):
    names = [f"c{number}" for number in range(classifier.head.out_features)]
    return new_model(classifier, names, Decoding(size=classifier.backbone.spec.size))


def plain_map(classifier, image, label):
    return occlusion_map(Predictor(model_of(classifier), device="cpu"), image[None], 0, label)


class OnePixel(nn.Module):
    def forward(self, x):
        return x[:, :, 5, 10]


def test_the_map_shows_the_only_pixel_that_is_read():
    classifier = Classifier(create_backbone(OnePixel(), 16), 2)
    classifier.head.weight.data = torch.tensor([[1.0, 0, 0], [0, 0, 0]])
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[5, 10] = 255  # so the mean colour, which covers it, is 1
    fall = 254 / 255 / classifier.backbone.spec.std[0]

    expected = np.zeros((8, 8))
    expected[1:4, 4:7] = fall * np.outer([0.5, 1, 0.5], [0.5, 1, 0.5])
    assert plain_map(classifier, pixels, 0) == pytest.approx(expected, abs=1e-5)
    assert plain_map(classifier, pixels, 1) == pytest.approx(-expected, abs=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Classifier(create_backbone("test_vit", 32, "none"), 3),
        lambda: BranchedClassifier(tiny_backbone(size=20), 3, 2, 2, True),
    ],
    ids=["tokens", "branches"],
)
def test_other_architectures_get_a_map(make):
    torch.manual_seed(0)
    classifier = make()
    heat = plain_map(classifier, noise(1, classifier.backbone.spec.size)[0], 1)
    assert heat.shape == (8, 8)
    assert np.isfinite(heat).all()
    assert heat.std() > 0


IMAGES, ORDER = ImageSet.from_arrays(noise(12)), np.arange(12)[::-1].copy()


def tiny_predictor(name, **settings):
    torch.manual_seed(0)
    return Predictor(model_of(Classifier(tiny_backbone(), 3)), name, settings, "cpu")


@pytest.mark.parametrize("name", list(ADAPTERS))
def test_one_map_leaves_no_trace_in_the_next(name):
    predictor = tiny_predictor(name)
    both = explain_answers(predictor, IMAGES, ORDER, 4, {1: 0, 9: 2})
    alone = explain_answers(predictor, IMAGES, ORDER, 4, {1: 0})
    assert set(both) == {1, 9}
    assert both[1].std() > 0
    assert both[1] == pytest.approx(alone[1], abs=1e-7)


def test_a_map_uses_the_weights_of_its_moment_in_the_stream():
    predictor, image = tiny_predictor("tent-head", lr=0.5), IMAGES.pixels([5])[0]
    adapter = predictor.adapter
    unadapted = plain_map(adapter.classifier, image, 1)
    heat = explain_answers(predictor, IMAGES, ORDER, 4, {5: 1, 0: 1})[5]

    adapter.reset()
    adapter.predict(adapter.classifier.prepare(IMAGES.pixels(ORDER[:4])))
    assert heat == pytest.approx(plain_map(adapter.classifier, image, 1), abs=1e-6)
    assert heat != pytest.approx(unadapted, abs=1e-5)


@pytest.mark.parametrize("name", ["none", "ttbn"])
def test_no_mistakes_need_no_maps(name):
    assert explain_answers(tiny_predictor(name), IMAGES, ORDER, 4, {}) == {}
