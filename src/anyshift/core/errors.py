"""The errors that anyshift raises on purpose."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class AnyshiftError(Exception):
    """Base of every error whose message is written for the user."""


class UserError(AnyshiftError):
    """Input that cannot be used. The message names the input, the cause and, if known, the fix."""


class TrainingError(AnyshiftError):
    """Training started from valid input and could not go on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a mistyped `word` to the nearest choice, or lists them all."""
    choices = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the '{extra}' extra. "
            f'In the anyshift checkout, run: pip install ".[{extra}]"\n'
            f"Without a checkout, run: pip install {_packages(extra)}"
        ) from error


def _packages(extra: str) -> str:
    """Those that `extra` installs, quoted for a shell."""
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("anyshift") or [])
    return " ".join(f'"{name}"' for name, _, marker in lines if f"'{extra}'" in marker)
