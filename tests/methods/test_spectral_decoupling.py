import torch

from tests.tiny import first_update, take_step, tiny_batch, tiny_learner, weights


def learner(penalty):
    return tiny_learner("spectral-decoupling", {"spectral-decoupling.penalty": penalty})


def test_no_penalty_is_erm_bit_for_bit():
    ours, erm = learner(0), tiny_learner("erm")
    for one in (ours, erm):
        take_step(one, tiny_batch())
    torch.testing.assert_close(weights(ours), weights(erm), rtol=0, atol=0)


def test_penalty_adds_two_lambda_logits_over_batch_and_classes_to_the_gradient():
    ours, batch, logits = learner(0.3), tiny_batch(), []
    ours.method.network.register_forward_hook(lambda *call: logits.append(call[2]))
    (gradient,) = torch.autograd.grad(first_update(ours, batch).losses[0][0], logits)
    plain = (logits[0].softmax(1) - torch.eye(3)[batch.y]) / 8
    torch.testing.assert_close(gradient, plain + 2 * 0.3 * logits[0] / (8 * 3))
