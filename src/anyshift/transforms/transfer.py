"""Moving a tensor to a device without waiting, and off one that lacks a kernel."""

from collections.abc import Callable, Sequence

from torch import Tensor, device


def send(tensor: Tensor, where: device) -> Tensor:
    """Move `tensor` through pinned memory, since a plain copy waits for a GPU's queued work."""
    if where.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(where, non_blocking=where.type not in ("cpu", "mps"))


def pool(function: Callable[..., Tensor], maps: Tensor, size: Sequence[int]) -> Tensor:
    """Apply an adaptive pooling. MPS has that only for whole factors, so the CPU does the rest."""
    if maps.is_mps and any(old % new for old, new in zip(maps.shape[2:], size, strict=True)):
        return function(maps.cpu(), size).to(maps.device)
    return function(maps, size)
