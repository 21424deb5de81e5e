"""Reading and checking study files, and finding the built-in ones."""

import itertools
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from anyshift.core.errors import UserError, suggest
from anyshift.core.settings import Settings, flatten, merge, read_toml, validate
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.studies.plan import UNADAPTED, Order, Stream

BUILT_IN = Path(__file__).with_name("builtin")
SCALES = ("cpu", "paper")
MAX_RUNS, MAX_STREAM_SEEDS = 10_000, 100  # runs are counted for one source of each benchmark

Names = Annotated[list[str], Field(min_length=1)]


class BenchmarkSpec(Settings):
    name: str
    label: str = ""
    group: str = ""  # in a study of streams, each group also gets a table of its mean
    options: dict[str, Any] = Field(default_factory=dict)
    sources: Names | None = None
    targets: Names | None = None
    source_limit: PositiveInt | None = None
    target_limit: PositiveInt | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    published: str | None = None  # a set of figures in published.toml
    differs: list[str] = Field(default_factory=list)

    @property
    def title(self) -> str:
        return self.label or self.name


class RowSpec(Settings):
    method: str
    label: str = ""
    settings: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    adapters: Names | None = None
    only: Names | None = None  # the benchmarks that have this row

    @field_validator("grid", mode="before")
    @classmethod
    def _dotted(cls, grid: Any) -> Any:
        return flatten(grid) if isinstance(grid, Mapping) else grid

    def points(self) -> list[tuple[str, dict[str, Any]]]:
        """List the label and the settings of each point of the row's grid."""
        name, grid = self.label or self.method, self.grid
        points = [dict(zip(grid, at, strict=True)) for at in itertools.product(*grid.values())]
        return [(" ".join([name, *(f"{k}={v}" for k, v in p.items())]), p) for p in points]


class StudySpec(Settings):
    summary: str = ""
    benchmarks: list[BenchmarkSpec] = Field(min_length=1)
    rows: list[RowSpec] = Field(min_length=1)
    seeds: list[NonNegativeInt] = Field([0, 1, 2], min_length=1)
    adapters: Names = Field(["none"])
    settings: dict[str, Any] = Field(default_factory=dict)
    source_limit: PositiveInt | None = None
    target_limit: PositiveInt | None = None
    order: Order = "shuffled"
    test_batch_size: PositiveInt = BATCH_SIZE
    baseline: str | None = None
    show: list[Literal["mad", "weight-shift", "parameters"]] = Field(default_factory=list)
    streams: list[Stream] = Field(default_factory=list)
    stream_seeds: list[NonNegativeInt] = Field([0, 1, 2], min_length=1)

    @model_validator(mode="after")
    def _no_key_without_effect(self) -> Self:
        given = self.model_fields_set
        if self.streams and (unused := given & {"order", "baseline", "show"}):
            raise ValueError(f"a study with `streams` has no use for `{min(unused)}`")
        if not self.streams and "stream_seeds" in given:
            raise ValueError("`stream_seeds` needs `streams`")
        return self

    def check_size(self, where: str = "") -> None:
        """Refuse a study that is too large, before any of its grids is written out."""
        rows = sum(
            math.prod(map(len, row.grid.values())) * len(row.only or self.benchmarks)
            for row in self.rows
        )
        if rows * len(self.seeds) > MAX_RUNS or len(self.stream_seeds) > MAX_STREAM_SEEDS:
            raise UserError(
                f"{where}A study may have at most {MAX_RUNS:,} runs (rows × grid points × seeds × "
                f"benchmarks) and {MAX_STREAM_SEEDS} stream seeds. Split it into several studies."
            )

    def adapters_of(self, row: RowSpec) -> list[str]:
        """List a row's adapters. On streams, every adapter is compared with no adaptation."""
        return [*([UNADAPTED] if self.streams else []), *(row.adapters or self.adapters)]


class StudyFile(NamedTuple):
    name: str
    where: str  # for messages
    scale: str | None  # None if it is the same at every scale
    spec: StudySpec


def list_studies() -> list[dict[str, str]]:
    """List the name and the summary of each built-in study."""
    return [
        {"name": name, "summary": read_toml(BUILT_IN / f"{name}.toml")["summary"]}
        for name in _built_in_names()
    ]


def read_study(study: str | PathLike[str], scale: str = "cpu") -> StudyFile:
    """Read a built-in study or a TOML file at one scale. It must be valid at both."""
    if scale not in SCALES:
        raise UserError(f"Unknown scale '{scale}'. {suggest(scale, SCALES)}")
    path = _locate(str(study), Path())
    where = path.stem if path.parent == BUILT_IN else str(path)
    values = _with_parents(path, [])
    specs = {one: validate(StudySpec, _at_scale(values, one), where) for one in SCALES}
    specs[scale].check_size(f"{where}: ")
    scaled = specs["cpu"] != specs["paper"]
    return StudyFile(path.stem, where, scale if scaled else None, specs[scale])


def _built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("[!_]*.toml"))


def _locate(study: str, beside: Path) -> Path:
    if study in _built_in_names():
        return BUILT_IN / f"{study}.toml"
    path = beside / Path(study).expanduser()
    if path.exists() or path.suffix or len(Path(study).parts) > 1:
        return path
    raise UserError(f"'{study}' is no file or built-in study. {suggest(study, _built_in_names())}")


def _with_parents(path: Path, children: list[Path]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path}: extends itself.")
    values = read_toml(path)
    if "extends" not in values:
        return values
    parent = _locate(str(values.pop("extends")), path.parent)
    return merge(_with_parents(parent, [*children, path.resolve()]), values)


def _at_scale(values: Mapping[str, Any], scale: str) -> dict[str, Any]:
    """Lay `cpu` or `paper` over the table that holds it, and write out the short forms."""
    values = _overlaid(values, scale)
    presets = read_toml(BUILT_IN / "_benchmarks.toml")
    long_forms = {
        "benchmarks": lambda name: presets.get(name, {"name": name}),
        "rows": lambda name: {"method": name},
    }
    for key, long_form in long_forms.items():
        if isinstance(entries := values.get(key), list):
            entries = [long_form(entry) if isinstance(entry, str) else entry for entry in entries]
            values[key] = [_overlaid(e, scale) if isinstance(e, dict) else e for e in entries]
    return values


def _overlaid(values: Mapping[str, Any], scale: str) -> dict[str, Any]:
    layers = {k: v for k, v in values.items() if k in SCALES and isinstance(v, Mapping)}
    return merge({k: v for k, v in values.items() if k not in layers}, layers.get(scale, {}))
