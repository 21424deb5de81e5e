"""Copies of a classifier that share its weights, and so cost next to no memory."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from anyshift.encoders.architectures.base import Classifier


class SharedParameter(nn.Parameter):
    """A weight that no adapter changes, so that all copies of a classifier hold the same one."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def sharing_weights(classifier: Classifier) -> Classifier:
    """Return a copy that can be moved, whose weights below the head use the original's memory."""
    head = set(classifier.head.parameters())
    shared = {
        id(weight): SharedParameter(weight.detach(), requires_grad=False)
        for weight in classifier.parameters()
        if weight not in head
    }
    return copy.deepcopy(classifier, shared).eval().requires_grad_(False)


def with_tensors(
    classifier: Classifier, head: nn.Linear, overrides: Mapping[str, Tensor]
) -> Classifier:
    """Return `classifier` with another head and some other tensors, by their names in its state."""
    if overrides:
        memo: dict[int, Any] = {}
        for name, tensor in classifier.state_dict(keep_vars=True).items():
            memo[id(tensor)] = overrides.get(name, tensor)
            if name in overrides and isinstance(tensor, nn.Parameter):
                memo[id(tensor)] = nn.Parameter(overrides[name], requires_grad=False)
        classifier = copy.deepcopy(classifier, memo)
    view = copy.copy(classifier)
    view._modules = classifier._modules | {"head": head}
    return view


def changed_tensors(before: Classifier, after: Classifier) -> dict[str, Tensor]:
    """Return copies of the tensors below the head in which `after` differs from `before`."""
    old = before.state_dict()
    return {
        name: tensor.cpu().clone()
        for name, tensor in after.state_dict().items()
        if not name.startswith("head.") and not tensor.cpu().equal(old[name].cpu())
    }
