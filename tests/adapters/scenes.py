"""Two small models whose right answers are known, and shifts that upset them."""

import torch
from torch import nn
from torch.nn import functional as F

from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, Stage
from tests.tiny import tiny_backbone

CLASSES = 4


def labels(count, order="shuffled"):
    y = torch.arange(count) % CLASSES
    if order == "skewed":
        y[count // 10 :] = 1
    if order == "sorted":
        return y.sort().values
    return y[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def around(stem, last, pool):
    backbone = Backbone(tiny_backbone().spec, [stem, Stage(), Stage(), Stage(), last, pool])
    return Classifier(backbone, CLASSES).eval().requires_grad_(False)


def patches(y, *, glare=0.0, seed=1):
    """The class is the bright quadrant. Glare lifts the image until the first layer saturates."""
    noise = torch.randn(len(y), 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    quadrants = F.one_hot(y, CLASSES).view(-1, 1, 2, 2).float()
    return F.interpolate(quadrants, scale_factor=8) + noise + glare


def patch_reader():
    """An early batch norm that sees no class, and a deep one with a channel for each."""
    stem = Stage(nn.BatchNorm2d(3), nn.Tanh(), nn.AvgPool2d(8), nn.PixelUnshuffle(2))
    model = around(stem, Stage(nn.BatchNorm2d(12)), Stage(nn.Flatten()))
    model.head.weight.copy_(torch.eye(CLASSES).repeat(1, 3) * torch.tensor([[1.2], [1], [1], [1]]))
    model.head.bias.zero_()
    stem[0].momentum = model.backbone.stages[3][0].momentum = 1.0
    model.train()(patches(labels(400), seed=0))
    return model.eval()


def colours(y, *, drift=0.0, noise=0.1, seed=1):
    """Flat images at a corner of a tetrahedron for each class, drifting towards the first."""
    corners = torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    scatter = noise * torch.randn(len(y), 3, generator=torch.Generator().manual_seed(seed))
    return (corners[y] + drift * corners[0] + scatter)[:, :, None, None].repeat(1, 1, 16, 16)


def colour_reader():
    """No batch norm: the nearest corner."""
    model = around(Stage(), Stage(), Stage(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.head.weight.copy_(model.features(colours(torch.arange(CLASSES), noise=0)))
    model.head.bias.zero_()
    return model
