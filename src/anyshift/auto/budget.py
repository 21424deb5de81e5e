"""Time: how much was granted, how much is left, and how fast this machine is."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from anyshift.core.errors import UserError
from anyshift.core.progress import duration, progress
from anyshift.core.stopwatch import command_seconds

log = logging.getLogger(__name__)

STEP = 16  # images between two looks at the clock
NOTABLE = 10  # seconds; a shorter wait is not announced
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
    """Counts down a budget. Without one, `seconds` is infinite.

    A command's start-up counts too, since importing torch takes long on a busy machine.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, now() - command_seconds()
        self._reserved = 0.0, 0  # seconds, and the images that they are for

    @property
    def limited(self) -> bool:
        return math.isfinite(self.seconds)

    @property
    def spent(self) -> float:
        return now() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def affords(self, seconds_each: float) -> float:
        """Return how many more images fit into the time that is left, at this speed."""
        seconds, images = self._reserved
        return (self.left - max(images * seconds_each - seconds, 0)) / max(seconds_each, 1e-9)

    @contextmanager
    def reserving(self, share: float, images: int = 0) -> Iterator[None]:
        """Within the block, this share of the time that is left is out of reach.

        If `images` that must be embedded afterwards will take longer, `affords` keeps that much.
        So it does within an inner block, whose share then counts towards those images too.
        """
        seconds = share * max(self.left, 0) if self.limited else 0
        self.seconds -= seconds
        outer = held, waiting = self._reserved
        self._reserved = seconds + (held if waiting else 0), images + waiting
        try:
            yield
        finally:
            self.seconds += seconds
            self._reserved = outer

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """For downloads: a slow connection must not buy a worse model."""
        before = now()
        try:
            yield
        finally:
            self.started += now() - before


class Pace:
    """Hands out work on images in small steps, for as long as the last step's speed allows.

    Cached images take next to no time, and a machine that gets busy slows down. Both are noticed
    within one step. Without a budget all the work is done, and its time is only announced.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock, self.seconds_each = clock, 0.0

    @property
    def affordable(self) -> float:
        """How many more images the time that is left would take."""
        return self.clock.affords(self.seconds_each)

    def steps(self, done: int, least: int, wanted: int) -> Iterator[slice]:
        """Yield the next slice of the work, from `done` to `wanted`, and to `least` at any cost."""
        expected_end = math.inf if self.clock.limited else 0.0
        with progress("Embedding", wanted, done) as advance:
            while done < wanted:
                step = int(min(STEP, wanted - done, max(self.affordable, least - done)))
                if step < 1:
                    return
                before = self.clock.spent
                yield slice(done, done := done + step)
                self.seconds_each = (self.clock.spent - before) / step
                advance(step)
                # It is announced again if it was far too low, as when the first images were cached.
                seconds = self.seconds_each * (wanted - done)
                if seconds > NOTABLE + 1.5 * max(expected_end - self.clock.spent, 0):
                    log.info(f"The other {wanted - done} images should take {duration(seconds)}.")
                    expected_end = self.clock.spent + seconds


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
