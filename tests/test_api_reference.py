"""The API reference, as its builder parses it, agrees with the signatures."""

import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parents[1]
SITE = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))
OPTIONS = SITE["project"]["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]
LISTED = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)


@pytest.fixture(scope="module")
def package():
    return griffe.load("anyshift", search_paths=[ROOT / "src"])


def entries(found, kind):
    style, options = OPTIONS["docstring_style"], OPTIONS["docstring_options"]
    sections = found.docstring.parse(style, **options) if found.docstring else []
    return [entry for section in sections if section.kind.value == kind for entry in section.value]


def shown(package, name):
    """Yield what the page shows under one name: the object itself, and its public members."""
    yield (found := package[name.removeprefix("anyshift.")]), pkgutil.resolve_name(name)
    for key, member in found.members.items():
        if member.is_function and not key.startswith("_"):
            yield member, pkgutil.resolve_name(f"{name}.{key}")


@pytest.mark.parametrize("name", LISTED)
def test_each_parameter_is_shown_once_with_its_own_type_and_default(name, package):
    for found, real in shown(package, name):
        if documented := entries(found, "parameters"):
            actual = [key for key in inspect.signature(real).parameters if key != "self"]
            assert sorted(entry.name.lstrip("*") for entry in documented) == sorted(actual)
        for entry in documented:
            parameter = found.parameters[entry.name]
            said = str(entry.annotation), str(entry.default)
            assert said == (str(parameter.annotation), str(parameter.default)), entry.name
            assert entry.description, entry.name
        for entry in entries(found, "attributes"):
            assert entry.name.isidentifier(), f"Give each of '{entry.name}' its own entry."


def test_no_docstring_entry_names_several_parameters():
    """Names with the same type and default would pass above, but share one description."""
    grouped = re.compile(r"^( +)[\w*]+(, [\w*]+)+( : .*)?\n\1    \S", re.MULTILINE)
    for path in (ROOT / "src").rglob("*.py"):
        text = path.read_text("utf-8")
        for section in re.findall(r"(?:Parameters|Attributes)\n +-+\n(?:.+\n)+", text):
            assert not grouped.search(section), path
