"""The papers' exact settings, by name: the TOML files in `papers/`."""

from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError, suggest
from anyshift.core.settings import merge, read_toml

FOLDER = Path(__file__).with_name("papers")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml") if not path.stem.startswith("_"))


def recipe_settings(name: str, method: str | None = None) -> dict[str, Any]:
    """The settings under which the paper `name` trains `method`; by default, its own."""
    if name not in recipe_names():
        raise UserError(f"Unknown recipe '{name}'. {suggest(name, recipe_names())}")
    values = _read(name)
    if own := values.pop("baselines", {}).get(method):
        return merge(values, _read(own), {"size": values["size"]})
    return values


def _read(name: str) -> dict[str, Any]:
    values = read_toml(FOLDER / f"{name}.toml")
    return merge(_read(values.pop("extends")), values) if "extends" in values else values
