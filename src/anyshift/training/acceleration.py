"""Mixed precision and `torch.compile`, which act on a backbone's stages in training steps only.

Each stage still takes and gives float32, so heads, losses, hooks and the saved model never change.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import Stage
from anyshift.methods.learner import Learner, components
from anyshift.training.settings import TrainSettings

log = logging.getLogger(__name__)

GRAPHS = 64  # torch allows 8 for a function, and all stages share one


def check_acceleration(settings: TrainSettings, learner: Learner) -> None:
    """Refuse, before any work, what would not run or would compute something else."""
    asked = ["--precision mixed"] * (settings.precision == "mixed")
    asked += ["--compile"] * settings.compile
    for kind in components(settings.method):
        if asked and not kind.accelerates:
            raise UserError(f"{kind.name} needs plain float32 passes. Leave out {asked[0]}.")
    backbone = learner.backbone
    frozen = learner.method.network.frozen_encoders()
    if settings.precision == "int8" and not (frozen and backbone.spec.layout == "tokens"):
        raise UserError("--precision int8 is for a frozen transformer, such as auto's default one.")
    device = backbone.mean.device
    if settings.precision == "mixed" and not _has_bfloat16(device):
        raise UserError(f"{device} has no bfloat16 arithmetic. Leave out --precision mixed.")
    if settings.precision == "mixed" and device.type == "cpu":
        log.warning("--precision mixed is meant for a GPU. On most CPUs it is far slower.")


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu"


@contextmanager
def accelerated(settings: TrainSettings, learner: Learner) -> Iterator[None]:
    stages = [part for part in learner.modules() if isinstance(part, Stage)]
    with ExitStack() as stack:
        # Every training batch has one shape, so cuDNN's search for the fastest kernels pays.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        exact = not all(kind.accelerates for kind in components(settings.method))
        precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        if exact and precision == "tf32":  # torch's default, which keeps 10 bits of each number
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False
        if settings.compile:
            stack.enter_context(torch._dynamo.config.patch(cache_size_limit=GRAPHS))
            # An update with several losses walks one graph again, so its buffers must stay.
            stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
        for stage in stages:
            stage.mixed, stage.compiled = settings.precision == "mixed", settings.compile
        try:
            yield
        finally:
            for stage in stages:
                stage.mixed = stage.compiled = False
