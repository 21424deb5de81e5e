"""Turning Ctrl-C and SIGTERM into a checkpoint at the end of the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped after step {step}. Run the same command again to resume.")
        self.number = number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals. A second Ctrl-C stops at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        yield received
        return

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
