import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.methods import METHODS, Batch, Task
from anyshift.methods.learner import Learner
from anyshift.training.feed import Feed
from anyshift.training.settings import parse_settings
from tests.tiny import first_update, tiny_backbone, tiny_batch, tiny_learner


@pytest.mark.parametrize(("even", "after_absence"), [(True, 0.01), (False, 0.02)])
def test_losses_of_one_and_zero_tilt_the_weights(even, after_absence):
    learner = tiny_learner("groupdro", {"groupdro.even": even})
    learner.method.network = torch.nn.Identity()
    logits, y = torch.tensor([[0, math.log(math.e - 1)], [50, 0]]), torch.tensor([0, 0])
    first_update(learner, Batch(logits, y, torch.tensor([0, 1])))
    assert -learner.method.log_g.diff().item() == pytest.approx(0.01, abs=1e-6)
    first_update(learner, Batch(logits[1:], y[1:], torch.tensor([1])))
    assert -learner.method.log_g.diff().item() == pytest.approx(after_absence, abs=1e-6)


@pytest.mark.parametrize("by_class", [False, True])
def test_loss_uses_the_new_weights(by_class):
    settings = {"groupdro": {"eta": 2, "adjustment": 0.5, "by_class": by_class}}
    learner, batch = tiny_learner("groupdro", settings), tiny_batch()
    loss = first_update(learner, batch).losses[0][0]
    logits, keys = learner.method.network(batch.x), batch.group + 2 * batch.y * by_class
    members = [keys == key for key in keys.unique()]
    losses = torch.stack([F.cross_entropy(logits[m], batch.y[m]) for m in members])
    g = (2 * (losses + torch.stack([0.5 / m.sum().sqrt() for m in members]))).exp()
    torch.testing.assert_close(loss, (g / g.sum()) @ losses)


@pytest.mark.parametrize(
    ("settings", "grouped", "expected"),
    [
        ({}, True, [0.25, 0.25, 0.5]),
        ({"balance": True}, True, [0.25, 0.25, 0.5]),
        ({"groupdro.by_class": True}, True, [1 / 3] * 3),
        ({"groupdro.even": False}, True, [0.45, 0.45, 0.1]),
        ({}, False, [0.5 * 9 / 11, 0.5, 0.5 * 2 / 11]),
    ],
)
def test_groups_are_drawn_evenly(settings, grouped, expected):
    cell = np.repeat([0, 1, 2], [450, 450, 100])
    columns = {"domain": np.where(cell == 2, "rare", "usual")} if grouped else {}
    images = ImageSet.from_arrays(np.zeros((1000, 16, 16, 3), np.uint8), cell % 2, columns=columns)
    feed = Feed(images, parse_settings({"method": "groupdro", **settings}), tiny_backbone())
    drawn = cell[np.stack([feed.plan(epoch) for epoch in range(5)]).ravel()]
    assert np.bincount(drawn) / len(drawn) == pytest.approx(expected, abs=0.02)


def test_classes_stand_in_for_unknown_groups(caplog):
    task = Task(4, torch.tensor([3, 0, 3, 1]), tiny_backbone)
    method = Learner("groupdro", tiny_backbone(), task, {}).method
    assert method.group_of.tolist() == [2, 0, 2, 1]
    assert "each class is one" in caplog.text


def test_a_method_that_needs_groups_refuses_images_without_them(monkeypatch):
    monkeypatch.setattr(METHODS["groupdro"], "needs_groups", True)
    with pytest.raises(UserError, match="each image's group"):
        Learner("groupdro", tiny_backbone(), Task(3, torch.arange(3), tiny_backbone), {})
