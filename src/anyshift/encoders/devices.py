"""Choosing a device, and putting a network on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.cpu_conv import CpuConv2d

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
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    kind, _, index = name.partition(":")
    if kind not in available or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= available[kind]:
        raise UserError(f"This machine has no device '{name}'. Use --device cpu.")
    return torch.device(name)


def place(module: M, device: torch.device) -> M:
    """Move `module`, and give its convolutions the layout and the code that are fastest there."""
    module.to(device)
    if device.type != "mps":
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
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
