import pytest
import torch
from torch import nn

from anyshift.encoders.tensors import read_tensors, weights_version, write_tensors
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


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw"])
def test_a_step_marks_the_weights_as_changed(kind):
    layer, settings = nn.Linear(2, 2), TrainSettings(optimizer=kind, lr=0.1)
    optimizers = Optimizers({"all": Group(layer.parameters())}, settings, Team())
    before = weights_version(layer)
    optimizers.apply(Update([(layer(torch.ones(2)).sum(), "all")]))
    assert all(now != then for now, then in zip(weights_version(layer), before, strict=True))


def test_a_tensor_that_changed_unnoticed_is_saved_with_its_own_checksum(tmp_path):
    tensors, path = {"weight": torch.zeros(3)}, tmp_path / "tensors.safetensors"
    write_tensors(path, tensors)
    tensors["weight"].data.add_(1)
    write_tensors(path, tensors)
    assert read_tensors(path)[0]["weight"].tolist() == [1, 1, 1]
