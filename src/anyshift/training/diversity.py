"""Filter diversity, which the L2GP paper plots over training."""

import numpy as np
from torch import nn


def filter_diversity(module: nn.Module) -> float:
    """MAD: the mean L1 distance between a layer's unit-length filters, summed over layers."""
    total = 0.0
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            filters = nn.functional.normalize(layer.weight.detach().flatten(1).float(), dim=1)
            # Once a coordinate is sorted, Σ_ij |a_i − a_j| = 2 Σ_k (2k − N + 1) a_k.
            if filters.is_cuda:
                ranks = filters.sort(dim=0).values.double().sum(1).cpu().numpy()
            else:  # numpy sorts several times as fast
                ranks = np.sort(filters.T.contiguous().cpu().numpy()).sum(0, dtype=np.float64)
            n = len(filters)
            total += 2 * ranks @ (2 * np.arange(n) - n + 1) / n**2
    return float(total)
