import math

import pytest
import torch
import torch.nn.functional as F

from anyshift.methods.randconv_consistency import jensen_shannon
from tests.tiny import first_update, tiny_batch, tiny_learner

NAME = "randconv-consistency"


def test_divergence_of_identical_and_of_disjoint_views():
    assert jensen_shannon(torch.randn(4, 3).expand(3, 4, 3)).item() == pytest.approx(0, abs=1e-6)
    disjoint = (1000 * torch.eye(3, 4)[:, None]).requires_grad_()
    js = jensen_shannon(disjoint)
    assert js.item() == pytest.approx(math.log(3))
    assert torch.autograd.grad(js, disjoint)[0].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "weight"), [({"p": 1}, 5), ({"blend": True}, 10), ({"p": 1, "weight": 0}, 0)]
)
def test_loss_and_gradient_equal_the_formula(settings, weight):
    learner, batch = tiny_learner(NAME, {NAME: settings}), tiny_batch()
    network, loss = learner.method.network, first_update(learner, batch).losses[0][0]
    part = tiny_learner("randconv", {"randconv": {"p": 1, "blend": weight == 10}}).parts["randconv"]
    torch.manual_seed(0)
    p = [network(part.augment(batch.x, network.backbone)).softmax(1) for _ in range(3)]
    js = sum(F.kl_div((sum(p) / 3).log(), view, reduction="batchmean") for view in p) / 3
    expected = F.nll_loss(p[0].log(), batch.y) + weight * js
    assert js > 1e-4
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(value, network.head.weight) for value in (loss, expected))
    torch.testing.assert_close(ours, theirs)
