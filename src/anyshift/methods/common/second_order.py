"""Convolution and batch norm with cheap second derivatives, for L2GP's step on a CPU or CUDA.

torch derives these from general formulas, which take several times as long as the arithmetic needs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


class SecondOrder(TorchFunctionMode):
    """A context for layers that will be differentiated exactly twice."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        replacement = _REPLACEMENTS.get(func)
        found = replacement(*args, **kwargs or {}) if replacement else None
        return func(*args, **kwargs or {}) if found is None else found


def _suits(x: Tensor) -> bool:
    return (x.is_cpu or x.is_cuda) and x.ndim == 4


def _conv2d(*args: Any, **keywords: Any) -> Tensor | None:
    if keywords or len(args) != 7:  # not called as `nn.Conv2d` calls it
        return None
    x, weight, bias, *geometry = args
    if not _suits(x) or not all(isinstance(pair, tuple) for pair in geometry[:3]):
        return None
    y = _Conv.apply(x, weight, geometry)
    return y if bias is None else y + bias[:, None, None]


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not (training and _suits(x)) or weight is None or bias is None:
        return None
    return _Norm.apply(x, weight, bias, running_mean, running_var, momentum, eps)


def _max_pool2d(*args: Any, return_indices: bool = False, **keywords: Any) -> Tensor | None:
    """Pool with indices, since the kernel that MPS uses without them has no second derivative."""
    return None if return_indices else F.max_pool2d_with_indices(*args, **keywords)[0]


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: _conv2d,
    F.batch_norm: _batch_norm,
    F.max_pool2d: _max_pool2d,
    torch.max_pool2d: _max_pool2d,
}


def _conv_gradients(
    g: Tensor, x: Tensor, w: Tensor, geometry: Any, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None]:
    stride, padding, dilation, groups = geometry
    shape = (stride, padding, dilation, False, (0, 0), groups)
    found = aten.convolution_backward(g, x, w, None, *shape, (*wanted, False))
    return found[0] if wanted[0] else None, found[1] if wanted[1] else None


class _Conv(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.geometry = geometry
        return F.conv2d(x, w, None, *geometry)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted = ctx.needs_input_grad[:2]
        return *_ConvGradients.apply(grads[0], *ctx.saved_tensors, ctx.geometry, wanted), None


class _ConvGradients(Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, w: Tensor, geometry: Any, wanted: Any) -> Any:
        ctx.save_for_backward(g, x, w)
        ctx.geometry = geometry
        ctx.set_materialize_grads(False)
        return _conv_gradients(g, x, w, geometry, wanted)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u: Tensor | None, v: Tensor | None) -> Any:
        """Return the gradients, which are convolutions, since one is linear in each argument."""
        (g, x, w), geometry = ctx.saved_tensors, ctx.geometry
        pairs = [(a, b) for a, b in ((u, w), (x, v)) if a is not None and b is not None]
        terms = [F.conv2d(a, b, None, *geometry) for a, b in pairs]
        d_g = terms[0].add_(terms[1]) if len(terms) == 2 else next(iter(terms), None)
        needs = ctx.needs_input_grad
        wanted = (needs[1] and v is not None, needs[2] and u is not None)
        u, v = x if u is None else u, w if v is None else v  # then only their shapes are read
        return d_g, *_conv_gradients(g, u, v, geometry, wanted), None, None


class _Norm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, *rest: Any) -> Tensor:
        running_mean, running_var, momentum, eps = rest
        y, mean, r = torch.native_batch_norm(
            x, gamma, beta, running_mean, running_var, True, momentum, eps
        )
        ctx.save_for_backward(x, gamma, mean, r)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_NormGradients.apply(grads[0], *ctx.saved_tensors), None, None, None, None


def _norm_gradients(g: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, r: Tensor) -> Any:
    """Return γ r P(g), Σ g x̂ and Σ g, where x̂ = r (x − mean) and P(g) = g − E[g] − x̂ E[g x̂]."""
    return aten.native_batch_norm_backward(g, x, gamma, None, None, mean, r, True, 0, [True] * 3)


class _NormGradients(Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, r: Tensor) -> Any:
        found = _norm_gradients(g, x, gamma, mean, r)
        ctx.save_for_backward(g, x, gamma, mean, r, *found[1:])
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u: Tensor, a: Tensor, b: Tensor) -> Any:
        """Differentiate γ r ⟨u, P(g)⟩ + a Σ g x̂ + b Σ g, in few passes over the maps."""
        g, x, gamma, mean, r, *g_sums = ctx.saved_tensors
        n = x.numel() // x.shape[1]
        projected, *u_sums = _norm_gradients(u, x, gamma, mean, r)
        gx, g_mean, ux, u_mean = (total / n for total in (*g_sums, *u_sums))
        inner = (u * g).mean((0, 2, 3)) - u_mean * g_mean - ux * gx  # E[u P(g)]

        def of_x(slope: Tensor, offset: Tensor) -> Tensor:
            """Return slope · x̂ + offset."""
            return F.batch_norm(x, mean, torch.ones_like(r), slope * r, offset, eps=1e-30)

        on_g = r * (a - gamma * r * ux)
        d_x = of_x(-gamma * r * r * inner - on_g * gx, -on_g * g_mean)
        d_x.addcmul_(g, on_g[:, None, None]).addcmul_(projected, (-r * gx)[:, None, None])
        return of_x(a, b).add_(projected), d_x, n * r * inner, None, None
