"""Buffers that keep some rows of a stream."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from anyshift.core.seeds import derive_seed


class ResizableBuffers(nn.Module):
    """A module whose own buffers take the shapes of the state that is loaded into it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key, buffer in self.named_buffers(recurse=False):
            if prefix + key in state:
                setattr(self, key, buffer.new_empty(state[prefix + key].shape))
        super()._load_from_state_dict(state, prefix, *args)


class RecentRows(ResizableBuffers):
    """A buffer of the last `limit` rows that were added."""

    rows: Tensor

    def __init__(self, limit: int, like: Tensor) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("rows", like.new_empty(0))

    def add(self, rows: Tensor) -> None:
        self.rows = torch.cat([self.rows, rows])[-self.limit :].clone()


def reservoir_sample(batches: Iterable[Tensor], limit: int) -> Tensor:
    """Return a uniform sample of at most `limit` rows in a random order, reading `batches` once."""
    generator = torch.Generator().manual_seed(derive_seed("sample"))
    kept: list[tuple[float, Tensor]] = []
    for batch in batches:
        keys = torch.rand(len(batch), generator=generator).tolist()
        kept += zip(keys, (row.clone() for row in batch), strict=True)
        kept = sorted(kept, key=lambda pair: pair[0])[:limit]
    return torch.stack([row for _, row in kept]) if kept else torch.empty(0)
