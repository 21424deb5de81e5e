import pytest
import timm
import torch
import torchvision
from torch import nn

from anyshift.encoders.evidence import evidence, log_odds


def of_first_class(network, x):
    labels = torch.zeros(len(x), dtype=torch.long)
    return evidence([network.eval()], lambda x: log_odds(network(x), labels), [x])


def test_under_an_average_pool_the_evidence_is_the_class_activation_map():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.ReLU(True), nn.Conv2d(5, 6, 3), nn.ReLU(True))
    head, x = nn.Linear(6, 2), torch.randn(2, 3, 16, 16)
    network = nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    expected = torch.einsum("nchw,c->nhw", body(x), head.weight[0] - head.weight[1]) / 25
    torch.testing.assert_close(of_first_class(network, x), expected)
    assert all(weight.grad is None for weight in network.parameters())


def unfused_vit():
    network = timm.create_model("test_vit", img_size=80)
    for block in network.blocks:
        block.attn.fused_attn = False
    return network


@pytest.mark.parametrize(
    ("make", "size", "side"),
    [
        (lambda: timm.create_model("test_vit", img_size=80), 80, 5),
        (unfused_vit, 80, 5),
        (lambda: timm.create_model("test_vit", img_size=80, reg_tokens=4), 80, 5),
        (lambda: timm.create_model("test_convnext"), 160, 5),
        (lambda: timm.create_model("test_resnet"), 32, 4),  # whose last two stages are too coarse
        (lambda: torchvision.models.VisionTransformer(40, 8, 2, 2, 8, 8), 40, 5),
        (lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [2, 2], [3, 3]), 48, 6),
    ],
    ids=["vit", "unfused", "registers", "convnext", "coarse", "torchvision-vit", "swin"],
)
def test_the_grid_is_that_of_the_last_layer_with_positions(make, size, side):
    torch.manual_seed(0)
    network = make()
    for weight in network.parameters():  # some start at zero
        weight.data += 0.1 * torch.randn_like(weight)
    grids = of_first_class(network, torch.randn(2, 3, size, size))
    assert grids.shape == (2, side, side)
    assert (grids.flatten(1).std(1) > 0).all()


def test_a_lone_token_is_no_place_but_a_cluster_is():
    tokens = torch.zeros(1, 1 + 36, 1)
    tokens[0, [1 + 5, 1 + 19, 1 + 20, 1 + 25, 1 + 26], 0] = torch.tensor([9.0, 1, 1, 1, 1])
    layer = nn.Identity()
    expected = torch.zeros(1, 6, 6)
    expected[0, 3:5, 1:3] = 1
    assert evidence([layer], lambda x: layer(x).sum((1, 2)), [tokens]).equal(expected)


class OnePixel(nn.Module):
    def forward(self, x):
        return x[:, :2, 5, 10]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", [lambda module: module, torch.jit.script])
def test_a_module_without_spatial_layers_shows_the_pixels_that_it_reads(form):
    x = torch.zeros(1, 3, 16, 16)
    x[0, 0, 5, 10] = 1
    assert of_first_class(form(OnePixel()), x)[0].nonzero().tolist() == [[5, 10]]


def test_a_score_without_a_gradient_has_no_evidence():
    assert not evidence([], lambda x: x.detach().sum((1, 2, 3)), [torch.ones(2, 3, 8, 8)]).any()
