"""Writing a command that a user can run as it stands."""

import itertools
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from os import PathLike
from typing import Any

from anyshift.data import Manifest


def command_line(*words: str) -> str:
    """Return an `anyshift` command, quoted for a shell."""
    return shlex.join(["anyshift", *words]).encode(errors="replace").decode()


def path_or(value: Any, placeholder: str) -> str:
    """Return the path that was given, or `placeholder` for something that is only in memory."""
    return os.fspath(value) if isinstance(value, str | PathLike) else placeholder


def reading_flags(
    sources: Iterable[Any], names: Mapping[str, str], without: Iterable[str] = ()
) -> list[str]:
    """Return the flags that read these sources, and rename their classes, in the same way again."""
    options: dict[str, str] = {}
    for source in sources:
        if isinstance(source, Manifest):
            options |= {key: value for key, value in asdict(source).items() if value}
    left_out = {"path", *without}
    flags = [(f"--{key.replace('_', '-')}", x) for key, x in options.items() if key not in left_out]
    flags += [("--map", f"{old}={new}") for old, new in names.items()]
    return [word for flag in flags for word in flag]


def unused_name(stem: str) -> str:
    """Return `stem`, or else `stem-2` and so on: the first that the working folder lacks."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(itertools.filterfalse(os.path.lexists, names))
