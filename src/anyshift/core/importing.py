"""Importing a class that the user names as `module:Class` or as `path/file.py:Class`.

This runs the user's code, so a reference must never come from a saved model or a stored study.
"""

import importlib
import sys
import traceback
from pathlib import Path

from anyshift.core.errors import UserError, suggest


def import_class(reference: str) -> type:
    """Return the class. A module is looked for in the working folder first."""
    place, _, name = reference.rpartition(":")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    module_name = file.stem if file else place
    if file and not file.is_file():
        raise UserError(f"{place}: no such file.")
    if not module_name or not name.isidentifier():
        raise UserError(f"'{reference}' is not written as module:Class or as file.py:Class.")
    sys.path.insert(0, folder := str(file.parent if file else Path.cwd()))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
    except Exception as error:  # the user's code may raise anything
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.name == "<module>"]
        line = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise UserError(f"Cannot import {place}: {type(error).__name__}: {error}{line}.") from error
    finally:
        sys.path.remove(folder)
    meant = file or Path(f"{module_name}.py")
    if (
        meant.is_file()
        and Path(getattr(module, "__file__", None) or "").resolve() != meant.resolve()
    ):
        raise UserError(
            f"{meant}: another module is already called {module_name}. Rename the file."
        )
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        raise UserError(f"{place} has no class '{name}'. {suggest(name, classes)}")
    return classes[name]
