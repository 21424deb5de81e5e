"""Copying a user's module, which may refuse `copy.deepcopy` or maps that are channels last."""

import copy
from contextlib import suppress
from typing import Any, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
Memo = dict[int, Any]

_FAILED = object()


def copy_module(module: M, memo: Memo | None = None) -> M:
    """Return a deep copy. What cannot be copied, such as a lock or an open file, is shared."""
    memo = {} if memo is None else memo
    if (result := _try_copy(module, memo)) is not _FAILED:
        return result
    # Each attribute of each layer is copied apart, so that one that fails does not stop the others.
    layers = [layer for layer in module.modules() if id(layer) not in memo]
    memo.update({id(layer): object.__new__(type(layer)) for layer in layers})
    for layer in layers:
        state = nn.Module.__getstate__(layer)
        memo[id(layer)].__dict__.update({key: _copy(value, memo) for key, value in state.items()})
    return memo[id(module)]


def runnable_copy(module: M) -> M:
    """Return a copy on the CPU whose maps stay contiguous, as code that calls `view` needs."""
    network = copy_module(module)
    network.cpu()
    for layer in network.modules():
        if layer is network or isinstance(layer, nn.Conv2d):
            layer.keeps_layout = True  # type: ignore[assignment]
            layer.register_forward_pre_hook(_contiguous)
    return network


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.contiguous() if isinstance(x, Tensor) else x for x in inputs)


def _copy(value: Any, memo: Memo) -> Any:
    if isinstance(value, Tensor) and not value.is_leaf:  # as weight norm and kept activations are
        return value.detach().clone()
    if (result := _try_copy(value, memo)) is not _FAILED:
        return result
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _copy(item, memo) for key, item in value.items()})
        return result
    return [_copy(item, memo) for item in value] if type(value) is list else value


def _try_copy(value: Any, memo: Memo) -> Any:
    known = len(memo)
    with suppress(Exception):  # the value's own code decides what is raised
        return copy.deepcopy(value, memo)
    while len(memo) > known:  # these copies were left unfinished
        memo.popitem()
    return _FAILED
