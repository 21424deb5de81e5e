import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from anyshift.encoders.backbones import cpu_conv
from anyshift.encoders.backbones.winograd import winograd_conv
from anyshift.encoders.devices import place


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 7), (4, 4), (7, 7), (14, 9), (28, 28)])
def test_it_is_a_convolution_to_the_second_derivative(shape):
    x = torch.randn(3, 4, *shape, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    results = []
    for y in (F.conv2d(x, weight, padding=1), winograd_conv(x, weight)):
        first = torch.autograd.grad(y.sin().sum(), [x, weight], create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), [x, weight])
        results.append((y, first, second))
    torch.testing.assert_close(*results)


def test_a_placed_layer_uses_it_in_training_only_and_keeps_its_precision(monkeypatch):
    monkeypatch.setattr(cpu_conv, "WINOGRAD_PAYS", True)
    plain = nn.Conv2d(64, 64, 3, padding=1)
    placed = place(copy.deepcopy(plain), torch.device("cpu"))
    x = torch.randn(2, 64, 14, 14).contiguous(memory_format=torch.channels_last)
    expected, found = plain(x), placed(x)
    assert 0 < (found - expected).norm() / expected.norm() < 1e-5
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(placed.eval()(x), plain.to(memory_format=torch.channels_last)(x))
