"""What the user asked of the planner, and what it has decided so far."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from anyshift.auto.budget import Clock
from anyshift.core.errors import UserError
from anyshift.core.files import read_json, write_json
from anyshift.core.settings import merge
from anyshift.model.storage import PLAN
from anyshift.training.run_folder import CANDIDATES, RunFolder
from anyshift.training.settings import DECODING, TrainSettings, parse_settings
from anyshift.training.source import Source
from anyshift.training.train import Options, fit

log = logging.getLogger(__name__)

T = TypeVar("T")

# Facts about the data, which hold for every candidate.
ABOUT_THE_DATA = ("seed", "keep_colour", "keep_orientation", "balance", "validation", *DECODING)
_ABOUT_THE_BACKBONE = ("backbone", "weights", "size")
TUNED_METHOD = "camera"


@dataclass(frozen=True)
class Overrides:
    """The user's own settings, dealt to the two candidates, where they override the planner."""

    frozen: dict[str, Any]
    tuned: dict[str, Any]
    settings: TrainSettings  # `tuned`, with the usual defaults

    @property
    def expect_tuning(self) -> bool:
        """Whether the user has named a backbone, or set something that only fine-tuning uses."""
        return bool(self.tuned.keys() - {*ABOUT_THE_DATA, "limit", "precision", "compile"})

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Overrides":
        if "recipe" in values:
            raise UserError("A recipe fixes what auto would choose. Leave out one of the two.")
        if "weights" in values and values["weights"] != "none" and "backbone" not in values:
            raise UserError("With auto, --weights needs the --backbone that they belong to.")
        shared = (
            *ABOUT_THE_DATA,
            "probe",
            "limit",
            *(_ABOUT_THE_BACKBONE if "backbone" in values else ()),
        )
        frozen = {key: value for key, value in values.items() if key in shared}
        tuned = {key: value for key, value in values.items() if key != "probe"}
        # In int8 the two default encoders together are faster on a CPU than the larger one alone.
        precision = values.get("precision", "float32" if "backbone" in values else "int8")
        if precision == "int8":
            frozen["precision"] = "int8"
            tuned.pop("precision", None)
        parse_settings(merge(frozen, {"method": "probe"}))
        return cls(frozen, tuned, parse_settings(merge(tuned, {"method": TUNED_METHOD})))


class Plan:
    """The planner's decisions, which the run folder keeps so that resuming decides alike."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.record = folder, read_json(folder.path / PLAN)
        self.decisions: dict[str, Any] = self.record.setdefault("decisions", {})
        self.reasons: list[str] = []

    def decide(self, key: str, choose: Callable[[], T]) -> T:
        """Return the JSON value that `choose` gives, or that it gave before an interruption."""
        if key not in self.decisions:
            self.decisions[key] = choose()
            write_json(self.folder.path / PLAN, self.record)
        return self.decisions[key]

    def say(self, reason: str) -> None:
        self.reasons.append(reason)
        log.info(reason)

    def candidate(self, name: str) -> Path:
        return self.folder.path / CANDIDATES / name


@dataclass(frozen=True)
class Request:
    source: Source
    overrides: Overrides
    options: Options
    clock: Clock
    plan: Plan
    min_speed: float | None = None

    @property
    def device(self) -> torch.device:
        return self.options.device

    def by_device(self, pair: tuple[T, T]) -> T:
        """Return the first value on a CPU, and else the second."""
        return pair[self.device.type != "cpu"]

    def train(self, name: str, settings: Mapping[str, Any]) -> Path:
        """Train a candidate as an ordinary run, and return its folder."""
        folder = RunFolder(self.plan.candidate(name))
        fit(self.source, folder, parse_settings(settings), self.options)
        return folder.path
