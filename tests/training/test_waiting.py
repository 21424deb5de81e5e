"""A step must never wait for the device. On `meta` tensors, which hold no values, that shows."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from anyshift.methods import METHODS
from anyshift.testing import stripes
from anyshift.training.feed import Feed
from anyshift.training.settings import parse_settings
from tests.tiny import MIDWAY, tiny_backbone, tiny_learner, tiny_optimizers

# torchvision's operations read values back, and the probe keeps its features on disk.
WAITING = {"trivialaugment", "probe"}
NEVER_WAITING = [name for name in METHODS if name not in WAITING]


class NoBlockingCopies(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default and result.device != args[0].device:
            assert kwargs.get("non_blocking"), "a copy that waits for the device"
        return result


def stepper(method, device):
    images = stripes(8)
    learner = tiny_learner(
        method, make_backbone=lambda: tiny_backbone(size=images.decoding.size)
    ).to(device)
    optimizers = tiny_optimizers(learner)
    feed = Feed(images, parse_settings({"method": method}), learner.backbone)

    def step(seed):
        torch.manual_seed(seed)
        updates = learner.step(feed.batch(feed.plan(0)[0], seed, second=True), MIDWAY)
        return [optimizers.apply(update) for update in updates]

    return step


@pytest.mark.parametrize("method", NEVER_WAITING)
def test_a_step_reads_no_value_and_blocks_on_no_copy(method):
    step = stepper(method, "meta")
    with NoBlockingCopies():
        assert step(0) and step(3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", NEVER_WAITING)
def test_cuda_sees_no_synchronisation(method):
    step = stepper(method, "cuda")
    step(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert step(1) and step(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
