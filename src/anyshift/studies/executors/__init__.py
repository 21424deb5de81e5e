"""Where a study's jobs run. Each executor calls `run_job`, so all give the same results."""

from anyshift.core.errors import UserError, suggest
from anyshift.studies.executors.base import Executor
from anyshift.studies.executors.local import Local
from anyshift.studies.executors.ray import Ray
from anyshift.studies.executors.slurm import Slurm

__all__ = ["Executor", "executor_kind"]

_EXECUTORS: dict[str, type[Executor]] = {"local": Local, "ray": Ray, "slurm": Slurm}


def executor_kind(name: str) -> type[Executor]:
    if name not in _EXECUTORS:
        raise UserError(f"Unknown executor '{name}'. {suggest(name, _EXECUTORS)}")
    return _EXECUTORS[name]
