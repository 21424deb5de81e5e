"""How long a command has been running, which includes the import of torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_started: ContextVar[float | None] = ContextVar("started", default=None)


@contextmanager
def timing_command() -> Iterator[None]:
    """Within the block, `command_seconds` counts from the block's start."""
    token = _started.set(monotonic())
    try:
        yield
    finally:
        _started.reset(token)


def command_seconds() -> float:
    """Return the seconds since the command began, or 0 in a call from Python."""
    started = _started.get()
    return 0.0 if started is None else monotonic() - started
