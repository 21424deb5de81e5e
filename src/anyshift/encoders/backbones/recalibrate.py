"""Fitting pretrained batch norms to new images, without changing what the network computes.

In training, batch norm uses each batch's statistics. Where those differ from the stored ones, as
they do at another image size, the very first step runs a different network than the pretrained one.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyshift.encoders.backbones.base import Backbone, batch_norms, evaluating


def recalibrate_norms(backbone: Backbone, batches: Iterable[Tensor]) -> None:
    """Store the statistics of these inputs, and move the difference into each scale and shift."""
    sums: dict[Any, Tensor] = {}

    def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].transpose(0, 1).flatten(1)
        var, mean = (moment.double() for moment in torch.var_mean(x, 1, correction=0))
        moments = x.shape[1] * torch.stack([torch.ones_like(mean), mean, var + mean.square()])
        sums[norm] = sums.get(norm, 0) + moments

    norms = [norm for norm in batch_norms(backbone).values() if norm.affine]
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    with evaluating(backbone):
        for x in batches:
            backbone(x)
        for hook in hooks:
            hook.remove()
        for norm, (count, total, squares) in sums.items():
            mean = total / count
            var = (squares / count - mean.square()).clamp_min(0)
            slope = norm.weight / (norm.running_var + norm.eps).sqrt()
            norm.bias.add_(slope * (mean - norm.running_mean))
            norm.weight.copy_(slope * (var + norm.eps).sqrt())
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(var)
