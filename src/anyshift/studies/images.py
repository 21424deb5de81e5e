"""The images of a job: named when the study is planned, and loaded where the job runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet
from anyshift.shifts.benchmarks import BENCHMARKS, Task
from anyshift.studies.protocols import describe_tasks
from anyshift.studies.results import SOURCE


@dataclass(frozen=True)
class Images:
    """A task's source or one of its targets, in a form that can be sent to another machine."""

    benchmark: str
    root: Path
    options: dict[str, Any]
    task: str
    part: str
    limit: int | None
    about: dict[str, Any]


class Loader:
    """Finds a benchmark's files once, and refuses them if they are not the planned ones."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[Task, dict[str, Any]]] = {}

    def load(self, images: Images, decoding: Decoding) -> ImageSet:
        name = repr((images.benchmark, images.options, images.task))
        if name not in self.found:
            benchmark = BENCHMARKS[images.benchmark](images.root, images.options)
            task = benchmark.task(images.task)
            self.found[name] = task, describe_tasks(benchmark, [task])[task.name]
        task, described = self.found[name]
        if described.get(images.part) != images.about:
            raise UserError(
                f"The images of {images.benchmark} ({images.task}) are not those that the study "
                "started with. Run the same command again."
            )
        if images.part == SOURCE:
            return task.source(decoding, images.limit)
        return task.target(images.part, decoding, images.limit)
