import numpy as np
import pytest
import torch
from torch import nn

from anyshift.adapters import ADAPTERS, create_adapter
from anyshift.data import ImageSet
from anyshift.evaluation.inference import run_stream
from anyshift.evaluation.saliency import explain_answers, occlusion_map
from anyshift.models.branched import BranchedClassifier
from anyshift.models.classifier import Classifier
from anyshift.models.zoo import create_backbone
from tests.tiny import SIZE, tiny_backbone


def noise(count, size=SIZE):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), dtype=np.uint8)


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
    assert occlusion_map(classifier, pixels, 0) == pytest.approx(expected, abs=1e-5)
    assert occlusion_map(classifier, pixels, 1) == pytest.approx(-expected, abs=1e-5)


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
    heat = occlusion_map(classifier, noise(1, classifier.backbone.spec.size)[0], 1)
    assert heat.shape == (8, 8)
    assert np.isfinite(heat).all()
    assert heat.std() > 0


def stream(name):
    torch.manual_seed(0)
    classifier = Classifier(tiny_backbone(), 3).eval()
    adapter, images = create_adapter(name, classifier), ImageSet.from_arrays(noise(12))
    order = np.arange(12)[::-1].copy()
    return classifier, adapter, images, order, run_stream(adapter, images, order, 4).argmax(1)


@pytest.mark.parametrize("name", list(ADAPTERS))
def test_every_adapter_can_be_explained(name):
    *setting, answers = stream(name)
    assert set(explain_answers(*setting, 4, {1: answers[1], 9: answers[9]})) == {1, 9}


def test_a_map_uses_the_statistics_of_its_moment_in_the_stream():
    classifier, adapter, images, order, answers = stream("ttbn")
    maps = explain_answers(classifier, adapter, images, order, 4, {5: answers[5], 0: answers[0]})
    pixels = images.pixels([5])[0]
    unadapted = occlusion_map(classifier, pixels, answers[5])

    adapter.reset()
    for batch in order[:4], order[4:8]:
        adapter.predict(classifier.prepare(images.pixels(batch)))
    classifier.load_state_dict(adapter.classifier.state_dict())
    assert maps[5] == pytest.approx(occlusion_map(classifier, pixels, answers[5]), abs=1e-6)
    assert maps[5] != pytest.approx(unadapted, abs=1e-6)


def test_an_answer_that_the_weights_do_not_give_has_no_map():
    *setting, answers = stream("none")
    assert explain_answers(*setting, 4, {0: (answers[0] + 1) % 3}) == {}
