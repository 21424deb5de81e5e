import pytest
import torch

from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms
from tests.tiny import CLASSES, tiny_backbone, tiny_batch


@pytest.fixture
def classifier():
    """In float64, with dropout, and with batch norms that are far from the identity."""
    torch.manual_seed(0)
    model = Classifier(tiny_backbone(dropout=0.5), CLASSES).double().eval()
    for layer in batch_norms(model).values():
        for tensor in (layer.running_mean, layer.bias.data):
            tensor.normal_(0, 0.1)
        for tensor in (layer.running_var, layer.weight.data):
            tensor.uniform_(0.3, 1.2)
    return model


@pytest.fixture
def batches():
    return [tiny_batch(seed=seed, dtype=torch.float64).x + 0.5 for seed in range(4)]
