import torch
from torch import nn

from anyshift.methods import Group, Update
from anyshift.training.optimizers import Optimizers
from anyshift.training.settings import TrainSettings
from anyshift.training.team import Team


def test_steps_equal_plain_sgd_with_shared_late_and_strided_gradients():
    def parameters():
        torch.manual_seed(0)
        values = torch.randn(3, 2, 3, 2, 2).unbind()
        return [nn.Parameter(x.clone(memory_format=torch.channels_last)) for x in values]

    def loss(weights, step):
        a, b, late = weights  # autograd gives `a` and `b` one tensor
        return (a + b).square().sum() + (late.contiguous().flatten().cumsum(0).sum() if step else 0)

    ours, theirs = parameters(), parameters()
    settings = TrainSettings(optimizer="sgd", lr=0.1, clip=1, weight_decay=0.01)
    optimizers = Optimizers({"all": Group(ours)}, settings, Team())
    plain = torch.optim.SGD(theirs, 0.1, 0.9, weight_decay=0.01, nesterov=True)
    for step in range(3):
        norm = optimizers.apply(Update([(loss(ours, step), "all")]))["all"]
        plain.zero_grad()
        loss(theirs, step).backward()
        expected = nn.utils.clip_grad_norm_(theirs, 1)
        plain.step()
        torch.testing.assert_close((norm, ours), (expected, theirs))
