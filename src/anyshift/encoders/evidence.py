"""Where in an image a network finds the evidence for a class.

A position's evidence is its activations times their gradient, in the last layer that still has
positions (HiResCAM; Draelos and Carin, 2020). Under an average pool, that is the class activation
map. The layers are found by their shapes, so the network may be of any kind.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_CELLS = 4  # along a side; a coarser layer says too little, so an earlier one is used
MOST_PREFIX_TOKENS = 8  # class and register tokens, which stand before the patches
PIXEL_CELLS = 16  # along a side, for a network in which only the input has positions


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds of each row's label, which move even where its probability hardly can."""
    others = logits.scatter(1, labels[:, None], torch.finfo(logits.dtype).min)
    return logits.gather(1, labels[:, None])[:, 0] - others.logsumexp(1)


@torch.inference_mode(False)
def evidence(
    networks: Iterable[nn.Module], score: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> Tensor:
    """Return `(images, side, side)` on the CPU: what each place adds to an image's score.

    `score(*inputs)` passes images or tokens through the `networks`, which get hooks meanwhile and
    so must be the caller's own. A score without a gradient has no evidence anywhere.
    """
    inputs = [x.clone().requires_grad_() for x in inputs]
    recorder = _Recorder(len(inputs[0]))
    with ExitStack() as hooks, torch.enable_grad():
        for layer in nn.ModuleList(networks).modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(recorder.on_output))
        total = score(*(x.clone() for x in inputs)).sum()  # a network may write into its input
        if total.requires_grad:
            total.backward(inputs=inputs)
    grids = recorder.grids or [_of_pixels(x) for x in inputs if x.ndim == 4 and x.grad is not None]
    grids = grids or [torch.zeros(recorder.images, 1, 1)]
    side = max(grid.shape[1] for grid in grids)
    return torch.stack([_resized(grid, side) for grid in grids]).sum(0)


class _Recorder:
    """Collects the evidence of the first layer with positions on each path of the backward pass."""

    def __init__(self, images: int) -> None:
        self.images, self.grids, self.token_counts = images, list[Tensor](), set[int]()

    def on_output(self, _: nn.Module, __: Any, output: Any) -> None:
        if not (isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4)):
            return
        if output.ndim == 3:
            self.token_counts.add(output.shape[1])
        elif output.shape[2] in self.token_counts:  # attention weights, which look like maps
            return
        if len(output) == self.images and _cells(output) is not None:
            output.register_hook(partial(self.on_gradient, output.detach()))

    def on_gradient(self, output: Tensor, gradient: Tensor) -> Tensor:
        rest = gradient.clone()
        cells: Any = _cells(rest)
        if cells.any():  # the patches that a class token has not read yet have no gradient
            grid = (cells * _cells(output)).sum(3).float().cpu()
            self.grids.append(_without_lone_peaks(grid) if output.ndim == 3 else grid)
            cells.zero_()  # so that no earlier layer counts the same evidence
        return rest


def _cells(x: Tensor) -> Tensor | None:
    """View feature maps or tokens as `(images, side, side, channels)`, if they have positions."""
    if x.ndim == 4:
        x = x.movedim(1, 3) if x.shape[2] == x.shape[3] else x
    elif (prefix := x.shape[1] - (side := math.isqrt(x.shape[1])) ** 2) <= MOST_PREFIX_TOKENS:
        x = x[:, prefix:].unflatten(1, (side, side))
    return x if x.ndim == 4 and x.shape[1] == x.shape[2] >= FEWEST_CELLS else None


def _without_lone_peaks(grids: Tensor) -> Tensor:
    """Return the median of each cell and its four neighbours.

    Transformers keep facts about the whole image in a few lone tokens, which say nothing of place.
    """
    wide = F.pad(grids, (1, 1, 1, 1), mode="reflect")
    around = wide[:, :-2, 1:-1], wide[:, 2:, 1:-1], wide[:, 1:-1, :-2], wide[:, 1:-1, 2:]
    return torch.stack([grids, *around]).median(0).values


def _of_pixels(images: Tensor) -> Tensor:
    """Return each pixel's gradient times its departure from the image's mean colour, in cells."""
    assert images.grad is not None
    x = images.detach()
    products = (x - x.mean((2, 3), keepdim=True)) * images.grad
    return F.adaptive_avg_pool2d(products.sum(1).float().cpu(), PIXEL_CELLS)


def _resized(grids: Tensor, side: int) -> Tensor:
    """Return grids of another side, whose sums are about the same."""
    resized = F.interpolate(grids[:, None], (side, side), mode="bilinear")[:, 0]
    return resized * (grids.shape[1] / side) ** 2
