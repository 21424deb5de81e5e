"""One optimiser for each of a method's parameter groups, and the rule that applies an update."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from anyshift.methods.base import Group, Update
from anyshift.training.settings import TrainSettings
from anyshift.training.team import Team


def schedule(settings: TrainSettings, start: float, end: float) -> float:
    """The factor on the learning rate for the step that spans these shares of the run."""
    factor = min(1.0, end / settings.warmup) if settings.warmup else 1.0
    if settings.schedule == "cosine":
        return factor * (1 + math.cos(math.pi * start)) / 2
    if settings.schedule == "step":
        return factor * settings.decay ** sum(start >= at - 1e-9 for at in settings.decay_at)
    return factor


class Optimizers:
    def __init__(self, groups: Mapping[str, Group], settings: TrainSettings, team: Team) -> None:
        self.groups, self.settings, self.team = groups, settings, team
        self.parameters = {
            name: [p for p in group.parameters if p.requires_grad] for name, group in groups.items()
        }
        self.optimizers = {name: self._create(name) for name in groups if self.parameters[name]}

    def set_rates(self, start: float, end: float) -> None:
        for name, optimizer in self.optimizers.items():
            factor = 1.0
            if span := self.groups[name].span:
                shares = (
                    min(max((at - span[0]) / (span[1] - span[0]), 0), 1) for at in (start, end)
                )
                factor = schedule(self.settings, *shares)
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor

    def gradients(self, update: Update) -> dict[str, list[Tensor | None]]:
        """Each group's gradients, averaged over processes; None where the loss does not reach."""
        losses: dict[str, list[Tensor]] = {}
        for loss, name in update.losses:
            if self.parameters[name] and loss.requires_grad:
                losses.setdefault(name, []).append(loss)
        gradients: dict[str, list[Tensor | None]] = {}
        for name, terms in losses.items():
            more = len(gradients) < len(losses) - 1
            found = torch.autograd.grad(
                terms, self.parameters[name], retain_graph=more, allow_unused=True
            )
            gradients[name] = self.team.average(found, self.parameters[name])
        return gradients

    def apply(self, update: Update) -> dict[str, Tensor]:
        """Clip and step. Returns each group's gradient norm before clipping."""
        norms = {}
        taken: set[int] = set()
        for name, gradients in self.gradients(update).items():
            parameters, clip = self.parameters[name], self.groups[name].clip
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else _own(gradient, parameter, taken)
            found = [parameter.grad for parameter in parameters if parameter.grad is not None]
            norms[name] = torch.nn.utils.get_total_norm(found)
            if limit := self.settings.clip if clip is None else clip:
                torch.nn.utils.clip_grads_with_norm_(parameters, limit, norms[name])
            self._start_momentum(name)
            self.optimizers[name].step()
            # A fused step does not mark what it wrote, and kept features go by that mark.
            torch.autograd.graph.increment_version([p for p in parameters if p.grad is not None])
            self.optimizers[name].zero_grad()
        return norms

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{index}/{key}": value
            for name, optimizer in self.optimizers.items()
            for index, state in optimizer.state_dict()["state"].items()
            for key, value in state.items()
            if value is not None
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        states: dict[str, dict[int, dict[str, Tensor]]] = {name: {} for name in self.optimizers}
        for path, value in tensors.items():
            name, index, key = path.rsplit("/", 2)
            parameter = self.parameters[name][int(index)]
            if value.shape == parameter.shape:
                value = torch.empty_like(parameter).copy_(value)
            states[name].setdefault(int(index), {})[key] = value
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states[name]})

    def _create(self, name: str) -> torch.optim.Optimizer:
        group, s, parameters = self.groups[name], self.settings, self.parameters[name]
        assert s.lr is not None, "the settings are resolved"
        lr = group.lr_factor * (s.lr if group.lr is None else group.lr)
        momentum = s.momentum if group.momentum is None else group.momentum
        decay = s.weight_decay if group.weight_decay is None else group.weight_decay
        kind = group.optimizer or s.optimizer
        fused = all(parameter.is_cpu or parameter.is_cuda for parameter in parameters)
        if kind != "sgd":
            adam = torch.optim.Adam if kind == "adam" else torch.optim.AdamW
            return adam(parameters, lr, (momentum, group.beta2), weight_decay=decay, fused=fused)
        nesterov = s.nesterov and momentum > 0
        return torch.optim.SGD(
            parameters, lr, momentum, weight_decay=decay, nesterov=nesterov, fused=fused
        )

    def _start_momentum(self, name: str) -> None:
        """Fused SGD cannot start some parameters' momentum later than that of the others."""
        optimizer = self.optimizers[name]
        if optimizer.defaults.get("momentum"):
            for parameter in self.parameters[name]:
                if parameter.grad is not None and not optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _own(gradient: Tensor, parameter: Tensor, taken: set[int]) -> Tensor:
    """Return the gradient in the parameter's layout, and in memory that no other gradient has.

    Autograd may hand out one tensor twice, and clipping would then scale it twice.
    """
    memory = gradient.untyped_storage().data_ptr()
    if memory in taken or gradient.stride() != parameter.stride():
        return torch.empty_like(parameter).copy_(gradient)
    taken.add(memory)
    return gradient
