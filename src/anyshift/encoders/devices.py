"""Choosing a device, and putting a network on it."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.cpu_conv import CpuConv2d

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device. `auto` is this process's CUDA device, else MPS, else the CPU."""
    name = str(name)
    available = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in available.items() if count)
        if name == "cuda" and (obstacle := _cuda_obstacle(_own_card())):
            _warn_of_unusable_gpu(obstacle)
            name = "cpu"
    if name == "cuda":
        name = f"cuda:{_own_card()}"
    kind, _, index = name.partition(":")
    if kind not in available or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= available[kind]:
        raise UserError(f"This machine has no device '{name}'. Use --device cpu.")
    if kind == "cuda" and (obstacle := _cuda_obstacle(int(index or 0))):
        raise UserError(f"Cannot use '{name}': {obstacle}, or use --device cpu.")
    return torch.device(name)


def _own_card() -> int:
    """Return the GPU that a launcher gave this process, or else the first that torch can use."""
    usable = (index for index in range(torch.cuda.device_count()) if not _cuda_obstacle(index))
    return int(os.environ.get("LOCAL_RANK") or next(usable, 0))


def _cuda_obstacle(index: int) -> str | None:
    """Return why torch cannot use a GPU that the driver lists, and the remedy."""
    remedy = "Install a build of torch that suits it, from pytorch.org/get-started"
    if not torch.cuda.is_available():
        return f"the GPU's driver is too old for torch {torch.__version__}, or broken. {remedy}"
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not builds or index >= torch.cuda.device_count():  # AMD's builds have other names
        return None
    major, minor = torch.cuda.get_device_capability(index)
    # Machine code runs on later cards of its own generation, and portable code on all later ones.
    for kind, number in builds:
        if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
            return None
    return f"torch {torch.__version__} has no code for this GPU (sm_{major}{minor}). {remedy}"


@cache  # one command picks its device several times
def _warn_of_unusable_gpu(obstacle: str) -> None:
    log.warning(f"Using the CPU, because {obstacle}.")


def place(module: M, device: torch.device) -> M:
    """Move `module`, and give its convolutions the layout and the code that are fastest there."""
    module.to(device)
    if device.type != "mps":
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d) and not getattr(layer, "keeps_layout", False):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            if device.type == "cpu" and CpuConv2d.suits(layer):
                layer.__class__ = CpuConv2d
    return module


@contextmanager
def memory_errors(flags: str) -> Iterator[None]:
    """Turn running out of memory into advice to lower `flags`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:  # of torch's devices, only CUDA has a class for it
        known = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in known):
            raise
        raise UserError(f"Out of memory. Lower {flags}.") from error
