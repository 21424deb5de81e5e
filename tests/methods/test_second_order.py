from contextlib import nullcontext

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from anyshift.methods.common.second_order import SecondOrder


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 6, 5, 2, 2),
        nn.BatchNorm2d(6),
        nn.Tanh(),
        nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=3, bias=False),
        BatchNormAct2d(6, act_layer=nn.SiLU),
        nn.Conv2d(6, 4, 3, padding="same"),
        nn.BatchNorm2d(4, affine=False),
        nn.Conv2d(4, 4, 1),
        nn.BatchNorm2d(4).eval(),
    ).double()
    for weight in layers.parameters():
        nn.init.normal_(weight, std=0.5)
    layers[1].weight.data[0] = 0  # as in a ResNet's last norms at the start
    return layers


@pytest.mark.parametrize("frozen", [(), (0,), (0, 1), (3,), (4,)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_both_derivatives_and_the_statistics_are_torchs_own(frozen, layout):
    results = []
    for mode in (nullcontext, SecondOrder):
        layers = network()
        for index in frozen:
            layers[index].requires_grad_(False)
        weights = [weight for weight in layers.parameters() if weight.requires_grad]
        x = torch.randn(5, 3, 9, 8, dtype=torch.float64).contiguous(memory_format=layout)
        with mode():
            y = layers(x)
        first = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
        second = torch.autograd.grad(sum(g.cos().sum() for g in first), weights)
        results.append((y, first, second, list(layers.buffers())))
    torch.testing.assert_close(*results)


def test_the_layers_are_replaced():
    x = torch.randn(2, 3, 4, 4)
    with SecondOrder():
        outputs = nn.Conv2d(3, 3, 3, bias=False)(x), nn.BatchNorm2d(3)(x)
    assert [y.grad_fn.name() for y in outputs] == ["_ConvBackward", "_NormBackward"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_second_derivatives_on_cuda_equal_torchs_own():
    def derivatives(context):
        layers = network().cuda()
        with context:
            y = layers(torch.randn(4, 3, 9, 9, dtype=torch.double).cuda())
        weights = list(layers.parameters())
        first = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    torch.testing.assert_close(derivatives(SecondOrder()), derivatives(nullcontext()))
