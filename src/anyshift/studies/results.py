"""What a study folder keeps in `results/`, and reading it back without data or weights.

A file's name follows from its protocol, so two folders merge by copying one over the other.
"""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from anyshift.core.errors import UserError
from anyshift.core.files import read_json, write_json
from anyshift.core.settings import validate
from anyshift.studies.outcomes import unpack

FORMAT = 1
RESULTS, RUNS, PLANS = "results", "runs", "results/studies"
STREAMS = "results/streams"
SOURCE, VALIDATION = "(source)", "(validation)"  # stand beside the names of targets
TRAINING = "(training)"  # stands beside the names of adapters


class Record(BaseModel):
    # A later release may add fields without raising the format.
    model_config = ConfigDict(extra="ignore", frozen=True)


class Stored(Record):
    format: int = FORMAT

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))


class Training(Stored):
    """`KEY.json`: one finished run."""

    protocol: dict[str, Any]
    epoch: int  # the one selected
    seconds: float
    held_out: int | None = None  # validation images
    parameters: int
    metrics: list[dict[str, Any]]
    branches: list[float] | None = None  # each branch's mean activation on the training images
    provenance: dict[str, Any]


class Score(Record):
    """One model on one target under one adapter."""

    protocol: dict[str, Any]
    images: int
    accuracy: float
    balanced_accuracy: float
    worst_group_accuracy: float | None = None
    by: dict[str, dict[str, float]] = {}
    branches: list[float] | None = None


class Scores(Stored):
    """`KEY.ADAPTER.HASH.json`: the scores of a run that were made together, by their test's key."""

    scores: dict[str, Score]
    provenance: dict[str, Any]


class Passes(Stored):
    """`streams/KEY.ADAPTER.HASH.json`: the passes over streams that were made together."""

    key: str  # of the protocol
    protocol: dict[str, Any]  # the adapter's
    images: dict[str, dict[str, Any]] = {}  # what each key in a pass's name stands for
    outcomes: dict[str, str] = {}  # by the pass's name, packed
    refusals: dict[str, str] = {}
    provenance: dict[str, Any]

    @field_validator("outcomes")
    @classmethod
    def _undamaged(cls, outcomes: dict[str, str]) -> dict[str, str]:
        for text in outcomes.values():
            unpack(text)
        return outcomes


class Failure(Stored):
    """`KEY.failed.json`: the error of `TRAINING`, or of each adapter that failed."""

    errors: dict[str, str]


class Row(Record):
    label: str
    method: str
    adapters: list[str]
    point: dict[str, Any] = {}  # its place in a grid
    runs: dict[str, dict[int, str]]  # task → seed → key
    published: dict[str, dict[str, str]] = {}  # adapter → column → figure


class Streams(Record):
    """All that names the passes of a section."""

    names: list[str]
    seeds: list[int]
    batch_size: int
    limit: int | None
    adapters: dict[str, str]  # name → key
    surveyors: list[str]  # the adapters that make use of a whole folder
    images: dict[str, dict[str, str]]  # task → `VALIDATION` or a target → key
    pools: dict[str, dict[str, str]]  # the same for skewed streams


class Section(Record):
    """A study's part on one benchmark."""

    label: str
    targets: dict[str, list[str]] = {}  # of each task; empty if the data was never found
    families: dict[str, str] = {}
    tests: dict[str, dict[str, dict[str, str]]] = {}  # task → adapter → target → key
    rows: list[Row] = []
    differs: list[str] = []  # how its protocol departs from the published one
    notes: list[str] = []
    group: str = ""
    streams: Streams | None = None  # in place of `tests`


class Plan(Stored):
    """`studies/NAME.json`: which results make up a study's tables."""

    name: str
    title: str
    baseline: str | None = None
    show: list[str] = []
    added: dict[str, list[Any]] = {}  # methods, seeds and adapters that were asked for besides
    sections: list[Section]


@dataclass
class Results:
    """Everything in `results/`, by run key."""

    trainings: dict[str, Training] = field(default_factory=dict)
    scores: dict[str, dict[str, Score]] = field(default_factory=dict)
    errors: dict[str, dict[str, str]] = field(default_factory=dict)
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # protocols, by their key
    # By the run's key, the adapter's and the name of the pass.
    outcomes: dict[tuple[str, str, str], str] = field(default_factory=dict)
    refusals: dict[tuple[str, str, str], str] = field(default_factory=dict)

    def score(self, run: str, test: str) -> Score | None:
        return self.scores.get(run, {}).get(test)

    def error(self, run: str, adapter: str) -> str | None:
        errors = self.errors.get(run, {})
        return errors.get(adapter) or errors.get(TRAINING)


def read_results(folder: str | PathLike[str], key: str = "") -> Results:
    """The results in a study folder; with `key`, those of one run."""
    results = Results()
    for path in _json_files(Path(folder, RESULTS), f"{key}*"):
        run, *rest = path.stem.split(".")
        if not rest:
            results.trainings[run] = _read(Training, path)
        elif rest == ["failed"]:
            results.errors[run] = _read(Failure, path).errors
        else:
            results.scores.setdefault(run, {}).update(_read(Scores, path).scores)
    for path in _json_files(Path(folder, STREAMS), f"{key}*"):
        try:
            passes = _read(Passes, path)
        except UserError:
            if path.exists():
                raise
            continue  # a worker has just replaced it with a longer one
        run = path.stem.partition(".")[0]
        results.adapters[passes.key] = passes.protocol
        results.outcomes |= {(run, passes.key, n): text for n, text in passes.outcomes.items()}
        results.refusals |= {(run, passes.key, n): text for n, text in passes.refusals.items()}
    return results


def read_plan(folder: str | PathLike[str], name: str) -> Plan | None:
    path = Path(folder, PLANS, f"{name}.json")
    return _read(Plan, path) if path.is_file() else None


def read_plans(folder: str | PathLike[str]) -> list[Plan]:
    """Every study that was started in a folder."""
    if not is_study_folder(folder):
        raise UserError(f"{folder}: not a study folder; it has nothing in {PLANS}/.")
    return [_read(Plan, path) for path in _json_files(Path(folder, PLANS))]


def is_study_folder(folder: str | PathLike[str]) -> bool:
    return bool(_json_files(Path(folder, PLANS)))


def _json_files(folder: Path, pattern: str = "*") -> list[Path]:
    # Hidden files are what copying from macOS leaves behind.
    return sorted(p for p in folder.glob(f"{pattern}.json") if not p.name.startswith("."))


S = TypeVar("S", bound=Stored)


def _read(kind: type[S], path: Path) -> S:
    content = read_json(path)
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path}: not a result of a study. Move it elsewhere.")
    if version > FORMAT:
        raise UserError(f"{path}: format {version} is newer than this anyshift. Upgrade anyshift.")
    return validate(kind, content, str(path))
