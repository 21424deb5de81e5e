import numpy as np
import pytest
import torch
from torch.nn import functional as F

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.evaluation.evaluate import evaluate
from anyshift.model.model import new_model
from anyshift.testing import stripes
from anyshift.transforms.streams import ORDERS
from tests.tiny import tiny_backbone

CLASSES = ("across", "down", "grid")


@pytest.fixture(scope="module")
def model():
    return new_model(Classifier(tiny_backbone(size=32), 3).eval(), CLASSES, Decoding(size=32))


def numbered(name, start, stop, *, offset=0):
    """Flat images whose grey level is their number; the label is that, plus `offset`, modulo 3."""
    numbers = np.arange(start, stop)
    pixels = np.tile(numbers.astype(np.uint8)[:, None, None, None], (1, 32, 32, 3))
    return ImageSet.from_arrays(pixels, (numbers + offset) % 3, CLASSES, name=name)


@pytest.fixture
def streams(monkeypatch):
    """The numbers that the adapter `spy` is fed after each reset. It answers each modulo 3."""
    seen = []

    class Spy(Adapter):
        name = "spy"

        def forward(self, x):
            numbers = (self.classifier.backbone.denormalize(x)[:, 0, 0, 0] * 255).round().long()
            seen[-1] += numbers.tolist()
            return F.one_hot(numbers % 3, 3).to(torch.float32)

        def reset(self):
            seen.append([])

    monkeypatch.setitem(ADAPTERS._entries, "spy", Spy)
    return seen


@pytest.mark.parametrize("order", ORDERS)
def test_each_target_is_scored_on_its_own_images_that_were_fed(model, streams, order):
    targets = numbered("right", 0, 60), numbered("wrong", 100, 130, offset=1)
    result = evaluate(model, *targets, adapt="spy", order=order, batch_size=7)
    sizes = (20, 10) if order == "skewed" else (60, 30)
    scores = [(target.name, target.images, target.accuracy) for target in result.targets]
    assert scores == [("right", sizes[0], 1), ("wrong", sizes[1], 0)]
    joint = order in ("mixed", "continual")
    assert list(map(len, streams)) == ([90] if joint else list(sizes))
    fed = np.concatenate(streams)
    assert (fed[: sizes[0]] < 100).all() == (order != "mixed")


def test_corruptions_are_the_targets_of_a_continual_stream(model, streams):
    options = {"adapt": "spy", "order": "continual", "corrupt": ["contrast:1", "contrast:2"]}
    result = evaluate(model, numbered("a", 0, 6), numbered("b", 6, 9), **options)
    names = [f"{name}+contrast:{level}" for name in "ab" for level in (1, 2)]
    assert [target.name for target in result.targets] == names
    assert list(map(len, streams)) == [18]


def test_a_target_too_small_to_skew_is_named_before_any_work(model, streams):
    with pytest.raises(UserError, match="few: a skewed stream needs"):
        evaluate(model, numbered("many", 0, 60), numbered("few", 0, 6), adapt="spy", order="skewed")
    assert not streams


@pytest.mark.parametrize("name", list(ADAPTERS))
def test_every_adapter_takes_one_image_at_a_time(model, name):
    shares = "even" if name == "auto" else None
    assert (
        evaluate(model, stripes(4), adapt=name, shares=shares, batch_size=1).targets[0].images == 4
    )
