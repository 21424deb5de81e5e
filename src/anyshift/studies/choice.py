"""The part of a study that one command asks for, and what it adds to the study."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anyshift.adapters import ADAPTERS
from anyshift.core.errors import UserError, suggest
from anyshift.core.settings import flatten
from anyshift.methods.learner import components
from anyshift.studies.spec import RowSpec, StudySpec


@dataclass(frozen=True)
class Choice:
    """What is left empty means all."""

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
            and all(key in point and point[key] == value for key, value in self.point.items())
        )


def among(value: Any, chosen: Sequence[Any]) -> bool:
    return not chosen or value in chosen


def method_name(method: str) -> str:
    """One spelling for each combination."""
    if "auto" in (word.strip().lower() for word in method.split("+")):
        raise UserError(
            "A study cannot use the method auto: it picks its settings from the data and the "
            "machine, so its runs would share no protocol. Name a method, such as erm."
        )
    return "+".join(kind.name for kind in components(method))


def check_names(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = list(dict.fromkeys(known))
    for name in names:
        if name not in known:
            raise UserError(f"There is no {kind} '{name}' in this study. {suggest(name, known)}")


def split_settings(
    spec: StudySpec, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that pick a place in one of the study's grids, and those that change the study."""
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


def extended(spec: StudySpec, added: Mapping[str, Sequence[Any]]) -> StudySpec:
    known = {method_name(row.method) for row in spec.rows}
    methods = [name for name in added.get("methods", ()) if method_name(name) not in known]
    return spec.model_copy(
        update={
            "rows": [*spec.rows, *(RowSpec(method=name) for name in methods)],
            "seeds": sorted({*spec.seeds, *added.get("seeds", ())}),
            "adapters": list(dict.fromkeys([*spec.adapters, *added.get("adapters", ())])),
        }
    )


def additions(
    spec: StudySpec, choice: Choice, before: Mapping[str, Sequence[Any]]
) -> dict[str, list[Any]]:
    """The methods, seeds and adapters that this command or an earlier one added to the study."""
    known = {method_name(row.method) for row in spec.rows}
    methods = {method_name(name): name for name in [*before.get("methods", ()), *choice.methods]}
    added: dict[str, list[Any]] = {
        "methods": [name for spelling, name in methods.items() if spelling not in known],
        "seeds": sorted({*before.get("seeds", ()), *choice.seeds} - set(spec.seeds)),
    }
    offered = {
        adapter
        for row in extended(spec, added).rows
        if any(choice.takes_row(row, *place) for place in row.points())
        for adapter in spec.adapters_of(row)
    }
    new = [ADAPTERS[name].name for name in choice.adapters if name not in offered]
    added["adapters"] = list(dict.fromkeys([*before.get("adapters", ()), *new]))
    return {kind: values for kind, values in added.items() if values}
