import math

import pytest
import torch
import torch.nn.functional as F

from anyshift.core.errors import UserError
from anyshift.methods import Batch, Task
from anyshift.methods.learner import Learner
from tests.tiny import first_update, tiny_backbone, tiny_batch, tiny_learner


def test_losses_of_one_and_zero_tilt_the_weights_even_while_a_group_is_absent():
    learner = tiny_learner("groupdro")
    learner.method.network = torch.nn.Identity()
    logits, y = torch.tensor([[0, math.log(math.e - 1)], [50, 0]]), torch.tensor([0, 0])
    first_update(learner, Batch(logits, y, torch.tensor([0, 1])))
    assert -learner.method.log_g.diff().item() == pytest.approx(0.01, abs=1e-6)
    first_update(learner, Batch(logits[1:], y[1:], torch.tensor([1])))
    assert -learner.method.log_g.diff().item() == pytest.approx(0.02, abs=1e-6)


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


def test_refuses_images_without_groups():
    with pytest.raises(UserError, match="each image's group"):
        Learner("groupdro", tiny_backbone(), Task(3, torch.arange(3), tiny_backbone), {})
