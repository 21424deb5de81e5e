"""Typed settings: the base class, TOML files, `KEY=VALUE` pairs, and errors that name the key."""

import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from anyshift.core.errors import UserError, suggest
from anyshift.core.files import read_text


class Settings(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=BaseModel)


def validate(model: type[S], values: Mapping[str, Any], where: str = "", prefix: str = "") -> S:
    """Build `model`, or raise a `UserError` that starts with `where` and names each bad key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            key = prefix + ".".join(path)
            if problem["type"] == "extra_forbidden":
                hint = suggest(path[-1], known) if (known := _keys(model, path[:-1])) else ""
                problems.append(f"Unknown setting '{key}'. {hint}".rstrip())
            elif problem["type"] == "missing":
                problems.append(f"'{key}' is required.")
            else:
                cause = problem["msg"].removeprefix("Value error, ")
                problems.append(f"{key} = {problem['input']!r}: {cause}." if path else f"{cause}.")
        raise UserError((f"{where}: " if where else "") + " ".join(problems)) from None


def _keys(model: Any, path: list[str]) -> list[str]:
    """The field names of the model that `path` leads to, through lists, tables and unions."""
    if isinstance(model, type) and issubclass(model, BaseModel):
        if not path:
            return list(model.model_fields)
        field = model.model_fields.get(path[0])
        return _keys(field.annotation, path[1:]) if field else []
    if typing.get_origin(model) in (list, tuple, dict):
        path = path[1:]
    return [key for inner in typing.get_args(model) for key in _keys(inner, path)]


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables laid over each other, later ones on top. A key `a.b` means `{a: {b: …}}`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            key, dot, rest = key.partition(".")
            if dot:
                value = {rest: value}
            if isinstance(value, Mapping):
                below = merged.get(key)
                value = merge(below if isinstance(below, Mapping) else {}, value)
            merged[key] = value
    return merged


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables as one table with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: not valid TOML: {error}.") from None


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` strings as nested tables. Values are TOML; anything else is plain text."""
    layers = []
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise UserError(f"'{pair}' is not KEY=VALUE. Write it like lr=0.01.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = None if text == "null" else text
        layers.append({key: value})
    return merge(*layers)
