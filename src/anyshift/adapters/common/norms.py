"""Replacing and pooling the statistics that batch norm uses.

Adapters do this with hooks, never new layers: timm's batch norms can hold the activation too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from anyshift.adapters.base import Adapter
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms

POOL_SIZE = 512  # earlier images fade, since they passed through other weights


def batch_moments(x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and unbiased variance over the batch and space."""
    dims, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
    mean = x.mean(dims, keepdim=True)
    if count > 1:
        var = (x - mean).square_().sum(dims) / (count - 1)
    else:  # one image on a 1×1 map has no spread of its own
        var = (mean.flatten() - centre).square()
    return mean.flatten(), var


def use_batch_statistics(module: nn.Module) -> None:
    """Make every batch norm in `module` normalise each batch with that batch's statistics.

    A batch with one value for each channel keeps the last statistics, or else the source's.
    """
    for layer in batch_norms(module).values():
        layer.momentum = 1.0
        layer.register_forward_pre_hook(_choose_mode)


def _choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    # Not `train()`, which would also switch on the dropout inside one of timm's batch norms.
    layer.training = inputs[0].numel() > inputs[0].shape[1]


class PoolingAdapter(Adapter):
    """An adapter whose batch norms hold one batch's statistics, which it pools for `frozen`."""

    def __init__(self, classifier: Classifier, settings: Any) -> None:
        super().__init__(classifier, settings)
        self.pooled = PooledStatistics(self.classifier)

    def adapt_batch(self, x: Tensor) -> Tensor:
        return self.classifier(x)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.adapt_batch(x)
        self.pooled.add(self.classifier, len(x))
        return logits

    def frozen(self) -> Classifier:
        classifier = self.plain_copy()
        write_statistics(classifier, self.pooled.mean, self.pooled.var)
        return classifier


class PooledStatistics(nn.Module):
    """The statistics of recent batches together, for layers that keep only the last batch's."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, values in zip(("mean", "var"), read_statistics(module), strict=True):
            self.register_buffer(name, values)
        self.register_buffer("count", torch.zeros(()))

    def add(self, module: nn.Module, images: int) -> None:
        """Add the statistics that `module` holds after a batch of this many images."""
        mean, var = read_statistics(module)
        share = images / float(self.count.clamp_(max=POOL_SIZE).add_(images))
        self.var.lerp_(var, share).add_((mean - self.mean).square(), alpha=share * (1 - share))
        self.mean.lerp_(mean, share)


def read_statistics(module: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the running means and variances of all batch norms, concatenated."""
    layers: list[Any] = list(batch_norms(module).values())
    if not layers:
        return torch.zeros(0), torch.zeros(0)
    return torch.cat([n.running_mean for n in layers]), torch.cat([n.running_var for n in layers])


def write_statistics(module: nn.Module, mean: Tensor, var: Tensor) -> None:
    """Set all running means and variances from tensors such as `read_statistics` returns."""
    layers: list[Any] = list(batch_norms(module).values())
    sizes = [layer.num_features for layer in layers]
    for layer, *values in zip(layers, mean.split(sizes), var.split(sizes), strict=False):
        layer.running_mean.copy_(values[0])
        layer.running_var.copy_(values[1])
