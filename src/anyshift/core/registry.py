"""Things looked up by name: the built-in ones, and those that other packages add."""

import importlib
import logging
import pkgutil
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from anyshift.core.errors import UserError, suggest

log = logging.getLogger(__name__)

T = TypeVar("T")
Entry = TypeVar("Entry")


class Registry(Generic[T]):
    """Entries by their `name` attribute.

    The first look-up imports every module of `package` and every entry point in `group`, which is
    the package's name by default. So adding an entry means adding one file that calls `register`.
    """

    def __init__(self, kind: str, package: str, group: str | None = None) -> None:
        self.kind = kind
        self.package = package
        self.group = group or package
        self._entries: dict[str, Any] = {}
        self._loaded = False
        self._installed: set[Any] = set()  # those of entry points
        self.references: dict[Any, str] = {}  # the `module:Class` of each that was imported so

    def register(self, entry: Entry) -> Entry:
        name = entry.name  # type: ignore[attr-defined]
        if self._entries.setdefault(name, entry) is not entry:
            raise UserError(f"The {self.kind} name '{name}' is already taken.")
        return entry

    def register_import(self, entry: Any, reference: str) -> None:
        """Register what the user named as `module:Class`. It replaces only another such entry."""
        taken = self._load().get(entry.name)
        if taken is not entry and taken is not None and taken not in self.references:
            raise UserError(
                f"{reference}: the {self.kind} name '{entry.name}' is already taken. "
                "Give the class another `name`."
            )
        self._entries[entry.name] = entry
        if entry not in self._installed and not entry.__module__.startswith(f"{self.package}."):
            self.references[entry] = reference

    def spelling(self, entry: Any) -> str:
        """Return the text by which another process finds `entry`."""
        return self.references.get(entry, entry.name)

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise UserError(f"Unknown {self.kind} '{name}'. {suggest(name, self)}")
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._load()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._load()))

    def _load(self) -> dict[str, Any]:
        if not self._loaded:
            self._loaded = True
            for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
                importlib.import_module(f"{self.package}.{module.name}")
            for point in entry_points(group=self.group):
                try:
                    self._installed.add(self.register(point.load()))
                except Exception as error:  # one broken plug-in must not disable the rest
                    log.warning(f"Could not load the {self.kind} '{point.value}': {error}")
        return self._entries
