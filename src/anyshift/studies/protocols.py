"""A protocol is all that decides a result, as JSON without paths. Its hash is the result's key."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyshift.adapters import ADAPTERS
from anyshift.core.errors import UserError
from anyshift.core.settings import flatten, validate
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.zoo import PRETRAINED, SCRATCH, create_backbone
from anyshift.methods.learner import components
from anyshift.model.migrations import UNKEYED_SETTINGS
from anyshift.studies.images import file_digest
from anyshift.studies.results import digest
from anyshift.training.settings import TrainSettings, resolve


class Protocol(NamedTuple):
    values: dict[str, Any]  # its "settings" have dotted keys
    at_default: frozenset[str]  # the settings that stand at their defaults

    def for_run(self, seed: int, source: dict[str, Any], limit: int | None) -> "Protocol":
        settings = self.values["settings"] | {"seed": seed}
        values = self.values | {"settings": settings, "source": source, "limit": limit}
        return Protocol(values, self.at_default)


class KeyIndex:
    """An index gives a protocol the key of a stored result that has the same one, or a new key.

    A result from a release that lacked a setting still counts while that setting is at its
    default. A default that changes does not pass, because the stored protocol holds every value.
    """

    def __init__(self, stored: Mapping[str, dict[str, Any]]) -> None:
        self.known = defaultdict(list)
        for key, values in sorted(stored.items()):
            if isinstance(settings := values.get("settings"), dict):
                self.known[digest(values | {"settings": None})].append((key, settings))

    def key(self, protocol: Protocol) -> str:
        new = protocol.values["settings"]
        for key, old in self.known[digest(protocol.values | {"settings": None})]:
            if old.items() <= new.items() and new.keys() - old.keys() <= protocol.at_default:
                return key
        return digest(protocol.values)


@lru_cache(4)
def bare_backbone(name: str, size: int | None) -> Backbone:
    """Build a backbone without weights, which is enough to resolve and check settings."""
    with torch.random.fork_rng(devices=[]):
        return create_backbone(name, size, SCRATCH)


def training_protocol(settings: TrainSettings) -> Protocol:
    """Return a row's protocol. `Protocol.for_run` adds a run's seed and images to it."""
    kinds = components(settings.method)
    resolved = resolve(settings, bare_backbone(settings.backbone, settings.size), images=1)
    # The usual number of epochs follows from the source, which the protocol also names.
    values = flatten(resolved.to_dict()) | {"epochs": settings.epochs}
    values["weights"] = weights_name(settings.weights)
    tables = {kind.name: kind.Settings.model_construct().model_dump(mode="json") for kind in kinds}
    at_default = _at_default(settings.to_dict(), TrainSettings().to_dict() | tables)
    for key in at_default & UNKEYED_SETTINGS:
        del values[key]
    revisions = {kind.name: kind.revision for kind in kinds}
    return Protocol({"settings": values, "revisions": revisions}, at_default)


def scoring_protocol(adapter: str, settings: Mapping[str, Any]) -> Protocol:
    """Return an adapter's protocol. A test of one target adds its images and order to it."""
    kind = ADAPTERS[adapter]
    values = validate(kind.Settings, settings, prefix=f"{adapter}.").model_dump(mode="json")
    at_default = _at_default(values, kind.Settings.model_construct().model_dump(mode="json"))
    about = {"adapter": adapter, "revision": kind.revision, "settings": flatten(values)}
    return Protocol(about, at_default)


def _at_default(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> frozenset[str]:
    usual = flatten(defaults)
    return frozenset(k for k, v in flatten(values).items() if k in usual and usual[k] == v)


def weights_name(weights: str) -> str:
    if weights in (PRETRAINED, SCRATCH):
        return weights
    if not Path(weights).is_file():
        raise UserError(f"{weights}: no such file of weights.")
    return f"sha256:{file_digest(weights)}"
