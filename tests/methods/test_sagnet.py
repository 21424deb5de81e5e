import math

import pytest
import torch
import torch.nn.functional as F

from anyshift.core.errors import UserError
from anyshift.methods import Update
from anyshift.methods.sagnet import distance_from_uniform, randomise_content, randomise_style
from tests.tiny import (
    changed,
    first_update,
    tiny_backbone,
    tiny_batch,
    tiny_learner,
    tiny_optimizers,
    weights,
)

PARTNER = torch.tensor([1, 2, 0])


def restyled(x, mean, var):
    return F.instance_norm(x, eps=0) * math.sqrt(1 - 1 / x[0, 0].numel()) * var.sqrt() + mean


def style(x):
    return x.mean((2, 3), keepdim=True), x.var((2, 3), keepdim=True)


def test_own_style_is_the_identity():
    x = tiny_batch(3).x
    torch.testing.assert_close(randomise_style(x, PARTNER, torch.ones(3, 1, 1, 1)), x)


def test_borrowed_content_carries_no_gradient():
    x = tiny_batch(3).x.requires_grad_()
    (gradient,) = torch.autograd.grad(randomise_content(x, PARTNER)[0].pow(3).sum(), x)
    assert gradient.flatten(1).any(1).tolist() == [True, False, False]


def test_three_losses_equal_their_formulas():
    learner, batch = tiny_learner("sagnet", {"sagnet.dropout": 0}), tiny_batch()
    found = {name: loss for loss, name in first_update(learner, batch).losses}
    torch.manual_seed(0)
    a, style_of, content_of = torch.rand(8, 1, 1, 1), torch.randperm(8), torch.randperm(8)
    x = learner.backbone.lower(batch.x, 2)
    mixed = [a * own + (1 - a) * own[style_of] for own in style(x)]
    logits = learner.method.network.head(learner.backbone.upper(restyled(x, *mixed), 2))
    style_logits = learner.method.style_branch(restyled(x[content_of], *style(x)))
    expected = {
        "network": F.cross_entropy(logits, batch.y),
        "style": F.cross_entropy(style_logits, batch.y),
        "adversary": 0.1 * F.cross_entropy(style_logits, torch.full((8, 3), 1 / 3)),
    }
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_adversarial_loss_is_smallest_for_uniform_predictions():
    least = distance_from_uniform(torch.zeros(1, 4))
    assert least.item() == pytest.approx(math.log(4), abs=1e-4)
    assert all(distance_from_uniform(row) > least for row in tiny_batch().x[0, 0, :, None, :4])


def test_adversary_moves_only_the_trunks_batch_norms_by_a_clipped_step():
    learner = tiny_learner("sagnet", {"sagnet.adversary": 1e3})
    update, before = first_update(learner, tiny_batch()), weights(learner.backbone)
    optimizers = tiny_optimizers(learner, lr=1, momentum=0, weight_decay=0)
    optimizers.apply(Update([pair for pair in update.losses if pair[1] == "adversary"]))
    trunk = ("stem", "stages.0", "stages.1")
    expected = {f"{part}.1.{kind}" for part in trunk for kind in ("weight", "bias")}
    assert changed(learner.backbone, before) == expected
    step = torch.cat([weights(learner.backbone)[name] - before[name] for name in expected])
    assert step.norm().item() == pytest.approx(0.1, rel=1e-3)


def test_refuses_maps_that_have_no_style():
    with pytest.raises(UserError, match="raise --size"):
        tiny_learner("sagnet", make_backbone=lambda: tiny_backbone(size=4))
