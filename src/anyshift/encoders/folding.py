"""Folding batch norm into the convolution before it, which saves a quarter of a student's time."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from anyshift.encoders.architectures.base import Classifier


@torch.no_grad()
def with_folded_norms(classifier: Classifier) -> Classifier:
    """Return a faster copy of a classifier in evaluation mode, or itself if that would differ."""
    size, device = classifier.backbone.spec.size, classifier.backbone.mean.device
    x = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    latest: list[Any] = [None, None]  # convolution, and its output
    pairs: list[tuple[Any, Any]] = []

    def after_convolution(convolution: nn.Module, _: Any, output: Tensor) -> None:
        latest[:] = convolution, output

    def before_norm(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] is latest[1]:
            pairs.append((latest[0], norm))

    with ExitStack() as hooks:
        for layer in classifier.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(after_convolution))
            elif type(layer) in (nn.BatchNorm2d, BatchNormAct2d):
                hooks.enter_context(layer.register_forward_pre_hook(before_norm))
        expected = classifier.features(x)
    swaps: dict[int, Any] = {}
    for convolution, norm in pairs:
        swaps[id(convolution)] = fuse_conv_bn_eval(convolution, norm).requires_grad_(False)
        swaps[id(norm)] = getattr(norm, "act", nn.Identity().eval())
    folded = copy.deepcopy(classifier, swaps)
    # They differ where a convolution's output is also read elsewhere.
    return (
        folded if (folded.features(x) - expected).norm() <= 1e-4 * expected.norm() else classifier
    )
