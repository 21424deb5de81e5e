import copy
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F

from anyshift.methods import Progress
from anyshift.methods.ubnet import overlap
from tests.tiny import changed, take_step, tiny_batch, tiny_learner, weights

EARLY, LATE = Progress(0, 4.9, 10), Progress(0, 5, 10)


def naive_overlap(weight):
    pairs = permutations(weight.reshape(5, -1), 2)
    return sum(F.cosine_similarity(a, b, dim=0) ** 2 for a, b in pairs) / 25


def test_overlap():
    assert overlap(torch.eye(5)) == 0
    assert overlap(torch.ones(5, 9)).item() == pytest.approx(0.8)
    rows = torch.randn(5, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(overlap(rows * torch.arange(1, 6)[:, None]), naive_overlap(rows))


def test_a_tap_reaches_only_its_own_classifier():
    net = tiny_learner("ubnet").method.network.eval()
    taps = net.backbone.taps(tiny_batch(2).x)
    for a in range(5):
        moved = net.read([tap + (i == a) for i, tap in enumerate(taps)]) != net.read(taps)
        assert moved.view(2, 5, 64).any(2).any(0).tolist() == [i == a for i in range(5)]


def test_first_phase_trains_and_validates_an_ordinary_classifier_that_is_never_kept():
    learner = tiny_learner("ubnet")
    method, before = learner.method, weights(learner.method)
    take_step(learner, tiny_batch(), EARLY)
    assert changed(method, before) == {f"base.{name}" for name in weights(method.base)}
    assert learner.classifier(None) is method.base
    assert not method.selectable(LATE)


def test_second_phase_leaves_the_backbone_and_its_statistics_alone():
    learner = tiny_learner("ubnet")
    before = copy.deepcopy(learner.method.base.state_dict())
    take_step(learner, tiny_batch(), LATE)
    torch.testing.assert_close(learner.method.base.state_dict(), before, rtol=0, atol=0)
    assert learner.classifier(None) is learner.method.network
    assert learner.method.selectable(LATE)


def test_a_run_of_one_step_still_ends_with_the_saved_network():
    learner = tiny_learner("ubnet")
    take_step(learner, tiny_batch(), Progress(0, 0, 1))
    assert learner.classifier(None) is learner.method.network


@pytest.mark.parametrize("double_softmax", [False, True])
def test_step_equals_a_private_adam_whose_gradient_is_not_cleared(double_softmax):
    learner = tiny_learner("ubnet", {"ubnet.double_softmax": double_softmax}).double()
    net, batch = copy.deepcopy(learner.method.network).eval(), tiny_batch(4, dtype=torch.float64)
    net.backbone.requires_grad_(False)
    for weight in (net.ortho_conv.weight, net.ortho_trans):
        naive_overlap(weight).backward()
        torch.optim.Adam([weight], 1e-3, (0.5, 0.99)).step()
    logits = net(batch.x)
    F.cross_entropy(logits.softmax(1) if double_softmax else logits, batch.y).backward()
    torch.optim.Adam(net.parameters(), 1e-3).step()

    take_step(learner, batch, LATE, weight_decay=0)
    torch.testing.assert_close(weights(learner.method.network), weights(net))
