"""A method joined with its parts, as `--method l2gp+efdmix` asks."""

import dataclasses
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from anyshift.core.errors import UserError
from anyshift.core.importing import import_class
from anyshift.core.settings import validate
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, evaluating
from anyshift.methods.base import (
    METHODS,
    Batch,
    Component,
    Method,
    Part,
    Progress,
    Source,
    Task,
    Update,
)
from anyshift.methods.erm import ERM


def components(name: str) -> list[Any]:
    """Return the method's class and then its parts' classes. Parts alone join ERM."""
    words = [word.strip() for word in name.split("+")]
    found = [_imported(word) if ":" in word else METHODS[word.lower()] for word in words]
    if len({kind.name for kind in found}) < len(found):
        raise UserError(f"Method '{name}' names a part twice.")
    methods = [kind for kind in found if issubclass(kind, Method)] or [ERM]
    if len(methods) > 1:
        parts = ", ".join(word for word in METHODS if not issubclass(METHODS[word], Method))
        raise UserError(
            f"{methods[0].name} and {methods[1].name} each define the training loss, so they "
            f"cannot be combined. Parts that join any method: {parts or 'none'}."
        )
    return [methods[0], *(kind for kind in found if not issubclass(kind, Method))]


def _imported(reference: str) -> Any:
    """Import and register `module:Class`. Without a `name` of its own, it is named as the class."""
    kind = import_class(reference)
    if not issubclass(kind, Method | Part):
        raise UserError(f"{reference} is not a subclass of anyshift.methods.Method or of Part.")
    if "name" not in vars(kind):
        kind.name = kind.__name__.lower()
    first = kind not in METHODS.references
    METHODS.register_import(kind, reference)
    if first and kind in METHODS.references:  # results of the file as it was must not be reused
        with suppress(OSError, TypeError):  # a notebook has no file
            kind.revision = zlib.crc32(inspect.getsource(sys.modules[kind.__module__]).encode())
    return kind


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
