"""What the user asked of the default method, and what it has decided so far."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from anyshift.auto import budget
from anyshift.core.errors import UserError
from anyshift.core.progress import duration
from anyshift.core.settings import merge
from anyshift.encoders.backbones.zoo import SCRATCH
from anyshift.field.update import check_false_alarms
from anyshift.methods import METHODS
from anyshift.model.shares import SHARES_NEEDED, Shares
from anyshift.model.tiled import FALSE_ALARMS
from anyshift.training.distillation.students import ABOUT_THE_IMAGES, check_speed, student_settings
from anyshift.training.settings import DECODING, TrainSettings, parse_settings

log = logging.getLogger(__name__)

# The settings that no other method takes.
OWN = ("budget", "field", "shares", "min_speed", "marks", "tile", "max_false_alarms")
# Facts about the data, which do not say how to train.
ABOUT_THE_DATA = ("seed", "keep_colour", "keep_orientation", "balance", "validation", *DECODING)
SMALLEST_TILE = 16
_ABOUT_THE_BACKBONE = ("backbone", "weights", "size")


@dataclass
class Request:
    given: dict[str, Any]  # the user's settings, without `OWN`
    values: dict[str, Any]  # those that apply, as settings of the method `probe`
    device: torch.device
    seconds: float  # of the budget, or infinity
    field_images: Any
    shares: Shares
    min_speed: float | None
    started: float
    student: dict[str, Any]  # the settings for the student of `min_speed`
    marks: Any  # a marks file
    tile: int | None  # the side of a tile in the original's pixels, or 0 for no tiles
    stated_false_alarms: float | None
    reasons: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, values: Mapping[str, Any], device: torch.device) -> "Request":
        given = {key: value for key, value in values.items() if key not in (*OWN, "method")}
        limit, images, shares, speed, marks, tile, false_alarms = map(values.get, OWN)
        _check_tiles(tile, marks, false_alarms)
        check_speed(speed)
        student = {key: given[key] for key in ("seed", *ABOUT_THE_IMAGES) if key in given}
        if str(values.get("method", "auto")).strip().lower() != "auto":  # it trains the student
            student_settings(student := given | {"method": values["method"]})
            given = {key: value for key, value in given.items() if key in ABOUT_THE_DATA}
        if images is not None and shares is None:
            raise UserError(SHARES_NEEDED)
        if images is None and shares is not None:
            raise UserError("--shares describes the images of --field. Add those, or leave it out.")
        seconds = math.inf if limit is None else budget.parse_budget(limit)
        own = seconds, images, shares, speed, budget.now(), student, marks, tile, false_alarms
        return cls(given, _applied(given), device, *own)

    @property
    def max_false_alarms(self) -> float:
        return self.stated_false_alarms or FALSE_ALARMS

    @property
    def settings(self) -> TrainSettings:
        return parse_settings(self.values)

    @property
    def spent(self) -> float:
        return budget.now() - self.started

    def asked(self) -> dict[str, Any]:
        """Return the settings by which the same command finds its run again."""
        checked = self.settings.model_dump(mode="json")
        asked = {
            key: checked.get(key)
            for key in self.given.keys() & self.values.keys() - {"probe", "precision"}
        }
        return asked | {
            "probe": self.given.get("probe"),
            "given": sorted(self.given),
            "int8": self.settings.precision == "int8",
            "min_speed": self.min_speed,
            "student": str(sorted(self.student.items())) if "method" in self.student else None,
            "tile": self.tile,
            "max_false_alarms": self.stated_false_alarms,
            "shares": self.shares if self.shares is None else str(self.shares),
            "budget": duration(self.seconds) if math.isfinite(self.seconds) else None,
        }

    def warn_of_unused_settings(self) -> None:
        if unused := sorted(self.given.keys() - {*self.values, "precision", "compile"}):
            log.warning(
                f"auto does not fine-tune, so these settings have no effect: {', '.join(unused)}. "
                "To fine-tune, name another method, such as --method camera."
            )

    def say(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
            log.info(reason)


def _check_tiles(tile: Any, marks: Any, false_alarms: Any) -> None:
    if tile is not None and not (type(tile) is int and (tile == 0 or tile >= SMALLEST_TILE)):
        raise UserError(
            f"--tile is a tile's side in the image's own pixels, from {SMALLEST_TILE}, or 0 for "
            f"no tiles, and not {tile}."
        )
    if tile == 0 and marks is not None:
        raise UserError("--marks teaches a patch head, which needs tiles. Leave out --tile 0.")
    check_false_alarms(false_alarms)


def _applied(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that bear on frozen encoders. The others are only checked."""
    if "recipe" in given:
        raise UserError("A recipe fixes what auto would choose. Leave out one of the two.")
    if given.get("weights") == SCRATCH:
        raise UserError("auto needs pretrained weights. To train from scratch, add --method erm.")
    if "weights" in given and "backbone" not in given:
        raise UserError("With auto, --weights needs the --backbone that they belong to.")
    parse_settings(merge({k: v for k, v in given.items() if k not in METHODS}))
    keys = (*ABOUT_THE_DATA, "probe", "limit", *_ABOUT_THE_BACKBONE * ("backbone" in given))
    values = {key: value for key, value in given.items() if key in keys}
    # In int8 the two default encoders together are faster on a CPU than the larger one alone.
    if given.get("precision", "float32" if "backbone" in given else "int8") == "int8":
        values["precision"] = "int8"
    parse_settings(values := merge({"validation": 0}, values, {"method": "probe"}))
    return values
