"""Time: how much was granted, and how fast this machine embeds images."""

import math
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.frozen import FrozenEncoder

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


def seconds_each(backbone: Backbone, device: torch.device) -> float:
    """Time one uncached batch, after one image to warm up, and return the seconds an image."""
    count, size = 4 if device.type == "cpu" else 32, backbone.spec.size
    encoder, pixels = FrozenEncoder(backbone, device), np.zeros((count, size, size, 3), np.uint8)
    encoder.encode(pixels[:1])
    before = now()
    encoder.encode(pixels)
    return max(now() - before, 1e-6) / count
