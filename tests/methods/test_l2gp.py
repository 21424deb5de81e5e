from functools import partial

import pytest
import torch
import torch.nn.functional as F

from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.methods import Progress
from tests.tiny import first_update, take_step, tiny_backbone, tiny_batch, tiny_learner

PAPER = {"l2gp.max_rise": 0, "l2gp.warmup": 0, "l2gp.reduction": "sum"}
BATCH = tiny_batch(dtype=torch.float64)


def l2gp(make_backbone=tiny_backbone, **settings):
    settings = PAPER | {f"l2gp.{key}": value for key, value in settings.items()}
    return tiny_learner("l2gp", settings, make_backbone=make_backbone).double()


def total_loss(learner):
    return first_update(learner, BATCH).losses[0][0]


def gradient(loss, module):
    grads = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return torch.cat([g.flatten() for g in grads])


def by_hand(lr_plus, *, move_head=False):
    """The step's terms from two separate networks, and its first-order gradient."""
    here, there = l2gp().method, l2gp().method
    ce1, ce2 = (F.cross_entropy(c(here.network.backbone(BATCH.x)), BATCH.y) for c in here.heads)
    F.cross_entropy(there.heads[1](there.network.backbone(BATCH.x)), BATCH.y).backward()
    moved = [
        *there.network.backbone.parameters(),
        *(there.heads[1].parameters() if move_head else []),
    ]
    squared_norm = sum(w.grad.square().sum() for w in moved)
    for weight in moved:
        weight.data += lr_plus * weight.grad
    a, b = (m.heads[1](m.network.backbone(BATCH.other.x)) for m in (here, there))
    sa = sum((a[i] - b[i]).abs().sum() for i in range(len(a))) / len(a)
    loss = (ce1 + ce2) / 2 + sa
    grads = torch.autograd.grad(
        loss, [*here.parameters(), *there.parameters()], materialize_grads=True
    )
    first_order = torch.cat([g.flatten() for g in grads]).view(2, -1).sum(0)
    return {"loss": loss, "sa": sa, "first_order": first_order, "squared_norm": squared_norm}


@pytest.mark.parametrize("move_head", [False, True])
def test_loss_equals_the_papers_formula(move_head):
    update = first_update(l2gp(lr_plus=0.3, move_head=move_head), BATCH)
    expected = by_hand(0.3, move_head=move_head)
    torch.testing.assert_close(update.terms["sa"], expected["sa"])
    torch.testing.assert_close(update.losses[0][0], expected["loss"])


def test_mean_reduction_divides_by_the_classes():
    mean = first_update(l2gp(reduction="mean"), BATCH).terms["sa"]
    torch.testing.assert_close(3 * mean, by_hand(1.0)["sa"])


def test_gradient_equals_finite_differences_and_not_the_first_order_one():
    learner = l2gp(lr_plus=0.3)
    exact = gradient(total_loss(learner), learner)
    start = torch.nn.utils.parameters_to_vector(learner.parameters()).detach()

    def loss_at(point):
        torch.nn.utils.vector_to_parameters(point, learner.parameters())
        return total_loss(learner).item()

    for direction in torch.randn(5, len(start), dtype=torch.float64):
        slope = (loss_at(start + 1e-7 * direction) - loss_at(start - 1e-7 * direction)) / 2e-7
        assert slope == pytest.approx((exact @ direction).item(), rel=1e-5)
    assert (exact - by_hand(0.3)["first_order"]).norm() > 0.1 * exact.norm()


def test_alpha_zero_is_ablation_a():
    a, b = l2gp(alpha=0), l2gp(ablation="A")
    for learner in (a, b):
        take_step(learner, BATCH)
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
    terms = first_update(b, BATCH).terms
    assert total_loss(b) == (terms["ce1"] + terms["ce2"]) / 2


def test_ablation_b_drops_only_the_gradient_of_the_unmoved_pass():
    full, detached = l2gp(), l2gp(ablation="B")
    sa_full, sa_detached = (first_update(m, BATCH).terms["sa"] for m in (full, detached))
    assert sa_full == sa_detached
    # The bias adds equally to both sides, so its direct gradient cancels only if both count.
    biases = [m.method.heads[1].bias for m in (full, detached)]
    grads = [
        torch.autograd.grad(sa, b)[0] for sa, b in zip((sa_full, sa_detached), biases, strict=True)
    ]
    assert not torch.allclose(*grads)


@pytest.mark.parametrize(("ablation", "head"), [("none", 0), ("C", 1)])
def test_which_head_predicts(ablation, head):
    method = l2gp(ablation=ablation).method
    assert method.network.head is method.heads[head]
    assert method.network.head is not method.heads[1 - head]


def test_ablation_d_has_one_head_which_carries_the_loss():
    learner = l2gp(ablation="D")
    terms = first_update(learner, BATCH).terms
    assert terms["ce1"] == terms["ce2"]
    assert gradient(terms["sa"], learner.method.network.head).any()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_no_ascent_gives_no_loss(dropout):
    learner = l2gp(partial(tiny_backbone, dropout=dropout), lr_plus=0)
    assert first_update(learner, BATCH).terms["sa"] == 0


def test_c1_gets_no_gradient_from_the_shortcut_loss():
    learner = l2gp()
    c1, c2 = learner.method.heads
    assert not gradient(first_update(learner, BATCH).terms["sa"], c1).any()
    assert gradient(first_update(learner, BATCH).terms["sa"], c2).any()


def test_running_statistics_do_not_depend_on_the_ascent():
    learners = [l2gp(lr_plus=0.0), l2gp(lr_plus=5.0)]
    for learner in learners:
        take_step(learner, BATCH)
    a, b = (dict(learner.named_buffers()) for learner in learners)
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert a["method.network.backbone.stem.1.num_batches_tracked"] == 2


def test_the_bound_shortens_only_a_long_ascent():
    squared_norm = by_hand(1.0)["squared_norm"].item()
    bounded = first_update(l2gp(max_rise=squared_norm / 4), BATCH).terms
    assert bounded["lr_plus"].item() == pytest.approx(0.25)
    torch.testing.assert_close(bounded["sa"], by_hand(0.25)["sa"])
    assert first_update(l2gp(max_rise=squared_norm * 4), BATCH).terms["lr_plus"] == 1


def test_alpha_warms_up():
    update = first_update(l2gp(alpha=2, warmup=0.4), BATCH, Progress(10, 1.0, 10))
    terms = update.terms
    expected = (terms["ce1"] + terms["ce2"]) / 2 + 0.5 * terms["sa"]
    torch.testing.assert_close(update.losses[0][0], expected)


def test_second_order_gradient_passes_through_attention():
    learner = l2gp(lambda: create_backbone("test_vit", 32, "none")).float()
    sa = first_update(learner, tiny_batch(size=32)).terms["sa"]
    assert gradient(sa, learner.backbone.stages[0]).abs().sum() > 0


def test_every_kth_step_carries_the_loss_of_k_steps():
    lazy = l2gp(every=3)
    updates = [first_update(lazy, BATCH, Progress(step, 1, 2)) for step in range(4)]
    assert ["sa" in update.terms for update in updates] == [True, False, False, True]
    torch.testing.assert_close(updates[0].losses[0][0], total_loss(l2gp(alpha=3)))
    torch.testing.assert_close(updates[1].losses[0][0], total_loss(l2gp(alpha=0)))
