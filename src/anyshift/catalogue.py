"""The lists behind `anyshift list`: everything that can be asked for by name."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

from anyshift.adapters import ADAPTERS
from anyshift.core.errors import UserError, suggest
from anyshift.core.registry import Registry
from anyshift.methods import METHODS
from anyshift.studies import list_studies
from anyshift.training.recipes import recipe_names, recipe_settings
from anyshift.training.settings import TrainSettings

Entries = list[dict[str, Any]]

OVERVIEW = ("methods", "adapters", "benchmarks", "studies", "recipes")
_AUTO = {
    "name": "auto",
    "summary": "A linear head on two frozen, pretrained encoders.",
    "citation": "",
    "settings": [
        {"name": "budget", "default": "null", "summary": "how long it may take, such as 3m"},
        {"name": "min_speed", "default": "null", "summary": "the least images a second"},
        {"name": "field", "default": "null", "summary": "unlabelled images to adapt to"},
        {"name": "shares", "default": "null", "summary": "each class's share of those images"},
        {"name": "marks", "default": "null", "summary": "a file that says where the defects are"},
        {"name": "tile", "default": "null", "summary": "a tile's side in pixels, or 0 for none"},
        {"name": "max_false_alarms", "default": "null", "summary": "0.05, for good parts alone"},
    ],
}


def catalogue(kind: str) -> Entries:
    """Return the entries of one kind, each with at least a `name` and a `summary`."""
    if kind not in _KINDS:
        raise UserError(f"Cannot list '{kind}'. {suggest(kind, _KINDS)}")
    return _KINDS[kind]()


def _registered(registry: Registry[Any]) -> Entries:
    return [
        {
            "name": name,
            "summary": (registry[name].__doc__ or "").strip().partition("\n")[0],
            "citation": registry[name].citation,
            "settings": list(_fields(registry[name].Settings)),
        }
        for name in registry
    ]


def _benchmarks() -> Entries:
    from anyshift.datasets import BENCHMARKS

    return [{"name": name, "summary": BENCHMARKS[name].summary} for name in BENCHMARKS]


def _recipes() -> Entries:
    summary = "{method} on {backbone} for {epochs} epochs"
    recipes = {name: recipe_settings(name) for name in recipe_names()}
    return [{"name": n, "summary": summary.format(**s), "settings": s} for n, s in recipes.items()]


def _settings() -> Entries:
    entries = [entry for entry in _fields(TrainSettings) if entry["name"] != "components"]
    return entries + [e for name in METHODS for e in _fields(METHODS[name].Settings, f"{name}.")]


def _fields(model: type[BaseModel], prefix: str = "") -> Iterator[dict[str, Any]]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            default = json.dumps(field.get_default(call_default_factory=True), default=str)
            yield {"name": prefix + name, "default": default, "summary": field.description or ""}


_KINDS: dict[str, Callable[[], Entries]] = {
    "methods": lambda: [_AUTO, *_registered(METHODS)],
    "adapters": lambda: _registered(ADAPTERS),
    "benchmarks": _benchmarks,
    "studies": list_studies,
    "recipes": _recipes,
    "settings": _settings,
}
