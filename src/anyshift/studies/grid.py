"""A study's grid: each row's checked settings, and the part that one command selects or adds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anyshift.adapters import ADAPTERS
from anyshift.core.errors import UserError, suggest
from anyshift.core.settings import flatten, merge
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE
from anyshift.methods import METHODS
from anyshift.methods.learner import components
from anyshift.studies.plan import RowPlan
from anyshift.studies.protocols import Protocol, bare_backbone, training_protocol
from anyshift.studies.published import read_published
from anyshift.studies.spec import BenchmarkSpec, RowSpec, StudySpec
from anyshift.training.settings import TrainSettings, parse_settings


@dataclass(frozen=True)
class Selection:
    """A selection is the part of a study that one command runs. An empty field means all."""

    methods: Sequence[str] = ()
    rows: Sequence[str] = ()
    benchmarks: Sequence[str] = ()
    sources: Sequence[str] = ()
    seeds: Sequence[int] = ()
    adapters: Sequence[str] = ()
    streams: Sequence[str] = ()
    point: Mapping[str, Any] = field(default_factory=dict)

    def takes_row(self, row: RowSpec, label: str, point: Mapping[str, Any]) -> bool:
        return (
            among(method_name(row.method), [method_name(name) for name in self.methods])
            and (among(label, self.rows) or among(row.label or row.method, self.rows))
            and self.point.items() <= point.items()
        )

    def takes_benchmark(self, entry: BenchmarkSpec) -> bool:
        return among(entry.name, self.benchmarks) or among(entry.title, self.benchmarks)


@dataclass(frozen=True)
class ResolvedRow:
    """A resolved row is one point of a row's grid, with all its settings on one benchmark."""

    plan: RowPlan  # the planner fills in its runs
    settings: TrainSettings
    protocol: Protocol
    adapters: list[str]  # those that are selected; none if the row is not

    def check_backbone(self) -> None:
        backbone = bare_backbone(self.settings.backbone, self.settings.size)
        for kind in components(self.settings.method):
            kind.needs.check(kind.name, backbone, f"the backbone {DEFAULT_BACKBONE}")
        for name in self.adapters:
            ADAPTERS[name].needs.check(name, backbone, "--adapt none")


def split_settings(
    spec: StudySpec, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split settings into those that pick a point of a grid and those that change the study."""
    point, changes = {}, {}
    for key, value in flatten(settings).items():
        axis = [step for row in spec.rows for step in row.grid.get(key, [])]
        if not axis:
            changes[key] = value
        elif value in axis:
            point[key] = value
        else:
            raise UserError(f"The grid has no {key} = {value!r}. It has {axis}.")
    return point, changes


def extend_study(
    spec: StudySpec, selection: Selection, before: Mapping[str, Sequence[Any]]
) -> tuple[StudySpec, dict[str, list[Any]]]:
    """Return the study with what this command and earlier ones add to it, and those additions."""
    known = {method_name(row.method) for row in spec.rows}
    # A stored plan may come from anyone, so it cannot have code imported.
    earlier = [name for name in before.get("methods", ()) if ":" not in name]
    asked = {method_name(name): name for name in [*earlier, *selection.methods]}
    methods = [name for spelling, name in asked.items() if spelling not in known]
    rows = [*spec.rows, *(RowSpec(method=name) for name in methods)]
    seeds = sorted({*before.get("seeds", ()), *selection.seeds} - set(spec.seeds))
    taken = [row for row in rows if any(selection.takes_row(row, *at) for at in row.points())]
    offered = {adapter for row in taken for adapter in spec.adapters_of(row)}
    new = [ADAPTERS[name].name for name in selection.adapters if name not in offered]
    adapters = list(dict.fromkeys([*before.get("adapters", ()), *new]))
    whole = {"seeds": sorted({*spec.seeds, *seeds}), "adapters": spec.adapters + adapters}
    spec = spec.model_copy(update={"rows": rows, **whole})
    spec.check_size()
    added: dict[str, list[Any]] = {"methods": methods, "seeds": seeds, "adapters": adapters}
    return spec, {kind: names for kind, names in added.items() if names}


def resolve_rows(
    study: StudySpec, benchmark: BenchmarkSpec, changes: Mapping[str, Any], selection: Selection
) -> list[ResolvedRow]:
    """Resolve each row. Settings rise in rank from benchmark to study to row to `changes`."""
    rows, published = [], read_published(benchmark.published)
    for row in (row for row in study.rows if among(benchmark.title, row.only or ())):
        for label, point in row.points():
            try:
                below = _for_method(merge(benchmark.settings, study.settings), row.method)
                values = merge(below, row.settings, point, _for_method(merge(changes), row.method))
                for key, place in ("method", "rows"), ("seed", "seeds"):
                    if key in values:
                        raise UserError(f"A study sets '{key}' through `{place}` or --{key}.")
                settings = parse_settings(values | {"method": row.method})
                adapters = [ADAPTERS[a].name for a in dict.fromkeys(study.adapters_of(row))]
                protocol = training_protocol(settings)
            except UserError as error:
                raise UserError(f"row '{label}': {error}") from None
            facts: dict[str, Any] = {"point": point, "runs": {}, "published": published.row(label)}
            plan = RowPlan(label=label, method=settings.method, adapters=adapters, **facts)
            taken = selection.takes_benchmark(benchmark) and selection.takes_row(row, label, point)
            selected = [name for name in adapters if taken and among(name, selection.adapters)]
            rows.append(ResolvedRow(plan, settings, protocol, selected))
    if not rows:
        raise UserError(f"No row is for the benchmark '{benchmark.title}'.")
    refuse_repeats("rows", [row.plan.label for row in rows])
    used = {kind.name for row in study.rows for kind in components(row.method)}
    used |= {name for row in study.rows for name in study.adapters_of(row)}
    for key, value in merge(benchmark.settings, study.settings, changes).items():
        if _is_method_or_adapter(key) and key not in used:
            raise UserError(f"'{key}' has settings, but no row uses it.")
        if _is_method_or_adapter(key) and not isinstance(value, Mapping):
            raise UserError(f"'{key}' holds a table of settings, such as {key}.KEY=VALUE.")
    return rows


def _for_method(values: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Drop the settings of adapters and of other methods."""
    own = {kind.name for kind in components(method)}
    return {key: v for key, v in values.items() if key in own or not _is_method_or_adapter(key)}


def _is_method_or_adapter(key: str) -> bool:
    return (key in METHODS or key in ADAPTERS) and key not in TrainSettings.model_fields


def method_name(method: str) -> str:
    """Return the one spelling that all spellings of a combination of methods share."""
    if "auto" in (word.strip().lower() for word in method.split("+")):
        raise UserError(
            "A study cannot use the method auto: it picks its settings from the data and the "
            "machine, so its runs would share no protocol. Name a method, such as erm."
        )
    return "+".join(map(METHODS.spelling, components(method)))


def among(value: Any, chosen: Sequence[Any]) -> bool:
    return not chosen or value in chosen


def check_names(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(dict.fromkeys(known))
    for name in names:
        if name not in known:
            raise UserError(f"There is no {kind} '{name}' in this study. {suggest(name, known)}")


def refuse_repeats(kind: str, labels: Iterable[str]) -> None:
    for label, count in Counter(labels).items():
        if count > 1:
            raise UserError(f"{count} {kind} are called '{label}'. Give each its own `label`.")
