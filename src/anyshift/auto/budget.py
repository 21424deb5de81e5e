"""Time: how much was granted, how much is left, and how fast this machine is."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from anyshift.core.errors import UserError

DEFAULT_BUDGET = "10m"
_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"

now: Callable[[], float] = time.monotonic


def parse_budget(budget: Any) -> float:
    """Seconds, from text such as `90s`, `10m` or `1h30m`. A bare number would be ambiguous."""
    text = str(budget).strip().lower()
    if re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(amount) * _UNITS[unit[0]] for amount, unit in re.findall(_PART, text))
        if 0 < seconds < math.inf:
            return seconds
    raise UserError(f"The budget '{budget}' is not a time with a unit, such as 90s, 10m or 1h30m.")


class Clock:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, now()

    @property
    def spent(self) -> float:
        return now() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def affords(self, seconds: float) -> bool:
        return seconds <= self.left

    @contextmanager
    def reserving(self, seconds: float) -> Iterator[None]:
        """Within the block, `seconds` count as spent."""
        self.started -= seconds
        try:
            yield
        finally:
            self.started += seconds

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """For downloads: a slow connection must not buy a worse model."""
        before = now()
        try:
            yield
        finally:
            self.started += now() - before


def seconds_for(work: Callable[[], torch.Tensor]) -> float:
    """The time of one call, after another to warm up. Reading the result waits for a GPU."""
    work().sum().item()
    before = now()
    work().sum().item()
    return max(now() - before, 1e-6)


def gigaflops(device: torch.device) -> float:
    side = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)
    return 2 * side**3 / 1e9 / min(seconds_for(lambda: matrix @ matrix) for _ in range(3))


def rung(count: float) -> int:
    """`count` rounded down to 2ⁿ or 1.5·2ⁿ, so that a little noise in a timing changes no plan."""
    if count < 2:
        return 1
    power = 2 ** int(math.log2(count))
    return power * 3 // 2 if count >= 1.5 * power else power
