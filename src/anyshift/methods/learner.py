"""A method joined with its parts, as `--method l2gp+efdmix` asks."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from anyshift.core.errors import UserError
from anyshift.core.settings import validate
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, evaluating
from anyshift.methods.base import METHODS, Batch, Component, Method, Progress, Source, Task, Update
from anyshift.methods.erm import ERM


def components(name: str) -> list[Any]:
    """Return the method's class and then its parts' classes. Parts alone join ERM."""
    names = [word.strip().lower() for word in name.split("+")]
    if len(set(names)) < len(names):
        raise UserError(f"Method '{name}' names a part twice.")
    found = [METHODS[word] for word in names]
    methods = [kind for kind in found if issubclass(kind, Method)] or [ERM]
    if len(methods) > 1:
        parts = ", ".join(word for word in METHODS if not issubclass(METHODS[word], Method))
        raise UserError(
            f"{methods[0].name} and {methods[1].name} each define the training loss, so they "
            f"cannot be combined. Parts that join any method: {parts or 'none'}."
        )
    return [methods[0], *(kind for kind in found if not issubclass(kind, Method))]


def component_settings(kind: type[Component], values: Mapping[str, Any]) -> Any:
    if not isinstance(values, Mapping):
        raise UserError(f"'{kind.name}' holds a table of settings, such as {kind.name}.KEY=VALUE.")
    return validate(kind.Settings, values, prefix=f"{kind.name}.")


class Learner(nn.Module):
    """A method and its parts as one module, which the loop trains."""

    def __init__(
        self, name: str, backbone: Backbone, task: Task, settings: Mapping[str, Mapping[str, Any]]
    ) -> None:
        super().__init__()
        kinds = components(name)
        for kind in kinds:
            if kind.needs_groups and task.groups is None:
                raise UserError(
                    f"{kind.name} needs to know each image's group. Train on a manifest with a "
                    "'group' or 'domain' column, or on several sources."
                )
        method, *parts = [(k, component_settings(k, settings.get(k.name, {}))) for k in kinds]
        self.method: Method = method[0](backbone, task, method[1])
        self.parts: Any = nn.ModuleDict({k.name: k(self.method, values) for k, values in parts})

    @property
    def backbone(self) -> Backbone:
        return self.method.network.backbone

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        with ExitStack() as hooks:
            for part in self.parts.values():
                for hook in part.attach(self.backbone, progress):
                    hooks.enter_context(hook)
            yield from self.method.step(self._augmented(batch), progress)
        for part in self.parts.values():
            part.after_step(self.method, progress)

    def classifier(self, source: Source) -> Classifier:
        method = self.method
        for part in self.parts.values():
            method = part.deployed(method)
        with evaluating(method):
            return method.classifier(source)

    def _augmented(self, batch: Batch) -> Batch:
        x = batch.x
        for part in self.parts.values():
            x = part.augment(x, self.backbone)
        other = batch.other and self._augmented(batch.other)
        return dataclasses.replace(batch, x=x, other=other)
