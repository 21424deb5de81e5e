"""Cutting a network into a stem, four stages and a pool.

No architecture is listed here. A network is cut where its resolution drops, or into four equal
runs of blocks if it never does, and a cut counts only if the pieces compute what the whole does.
"""

import copy
from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from anyshift.encoders.backbones.base import Layout, Stage, evaluating

Cuts = tuple[tuple[str, ...], ...]

# These names stand for pieces that are not modules of the network. Stored models hold them.
WHOLE, EMBED, READ_OUT = "@whole", "@embed", "@read_out"
UNCUT: Cuts = ((WHOLE,), (), (), (), (), ())


def assemble(network: nn.Module, cuts: Cuts) -> list[Stage]:
    """Return the stem, the four stages and the pool that `cuts` names in `network`."""
    special = {WHOLE: _Pooled, EMBED: _Embed, READ_OUT: _Head}

    def piece(name: str) -> tuple[str, nn.Module]:
        module = special[name](network) if name in special else network.get_submodule(name)
        return name.lstrip("@").replace(".", "_"), module

    return [Stage(OrderedDict(map(piece, names))) for names in cuts]


def find_cuts(network: nn.Module, size: int) -> tuple[Cuts, Layout] | None:
    """Return where to cut `network`, which accepts `size` pixels, or None if it is no chain."""
    x = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    with evaluating(network):
        found = _cut_blocks(network) or _cut_resolutions(_trace(network, x))
        if found is None:
            return None
        try:
            pieces, whole = nn.Sequential(*assemble(network, found[0]))(x), network(x)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            return None
    same = pieces.ndim == 2 and pieces.shape == whole.shape
    return found if same and torch.allclose(pieces, whole, atol=1e-5) else None


def _cut_blocks(network: nn.Module) -> tuple[Cuts, Layout] | None:
    if not isinstance(network, VisionTransformer) or len(network.blocks) < 4:
        return None
    edges = [len(network.blocks) * quarter // 4 for quarter in range(5)]
    stages = [tuple(f"blocks.{i}" for i in range(*span)) for span in pairwise(edges)]
    return ((EMBED,), *stages, (READ_OUT,)), "tokens"


def _cut_resolutions(calls: list[tuple[str, bool, torch.Size]]) -> tuple[Cuts, Layout] | None:
    names = [name for name, _, _ in calls]
    sides = [
        min(shape[2], max(shape[1], shape[3])) if len(shape) == 4 else 1 for *_, shape in calls
    ]
    end = sides.index(1) if 1 in sides else 0  # the first pooled output
    starts = [i for i in range(end) if i == 0 or sides[i] < sides[i - 1]][-4:]
    if len(starts) < 4 or len(set(names)) < len(names):
        return None
    # The stem runs to the first composite block at stage 1's resolution.
    first = starts[0]
    while first < starts[1] - 1 and (first == 0 or calls[first][1]):
        first += 1
    edges = [0, first, *starts[1:], end, len(names)]
    shape = calls[end - 1][2]
    layout: Layout = "maps" if shape[2] == shape[3] else "tokens"
    return tuple(tuple(names[a:b]) for a, b in pairwise(edges)), layout


def _trace(network: nn.Module, x: Tensor) -> list[tuple[str, bool, torch.Size]]:
    """List each top-level call as its name, whether it is one layer, and its output's shape."""

    def pieces(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
        found: dict[str, nn.Module] = {}
        for name, child in module.named_children():
            if type(child) in (nn.Sequential, nn.ModuleList):
                found |= pieces(child, f"{prefix}{name}.")
            else:
                found[prefix + name] = child
        return found

    calls = []
    names = {module: name for name, module in pieces(network, "").items()}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            calls.append((names[module], not list(module.children()), output.shape))

    hooks = [module.register_forward_hook(record) for module in names]
    try:
        network(x)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


class _Pooled(nn.Module):
    """Runs a whole network, and averages its output over space unless it is already pooled."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        x = self.network(x)
        return x.mean((2, 3)) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x


class _VitPart(nn.Module):
    """Holds a shallow copy of a ViT with only `keeps`, so that timm's own code runs that part."""

    keeps: tuple[str, ...]

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        shell = copy.copy(network)
        shell._modules = {k: v if k in self.keeps else None for k, v in network._modules.items()}
        if "patch_embed" not in self.keeps:  # the tokens and positions belong to the embedding
            shell._parameters = dict.fromkeys(network._parameters)
        self.vit: Any = shell


class _Embed(_VitPart):
    keeps = ("patch_embed", "pos_drop", "patch_drop", "norm_pre")

    def forward(self, x: Tensor) -> Tensor:
        vit = self.vit
        return vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(x))))


class _Head(_VitPart):
    keeps = ("norm", "attn_pool", "fc_norm", "head_drop", "head")

    def forward(self, x: Tensor) -> Tensor:
        return self.vit.forward_head(self.vit.norm(x))
