"""How good are the fast models? `python experiments/fast.py DATA_ROOT [PART ...]`.

The teacher is the default model, updated with 50 chosen labels from 60% of a target, and the other
40% are scored. Labelling is simulated by revealing the data set's own labels. Each row is recorded
as it arrives, and rows that are there are skipped. Times are processor seconds on one thread.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from auto_sets import PACS, PACS_SAMPLE, pacs_sample
from labelling import halves, labelled
from real_pairs import PAIRS, Direction, parser, store, stored

import anyshift
from anyshift import Model
from anyshift.data import Decoding, ImageSet, concatenate, load_images
from anyshift.data.sampling import balanced_sample
from anyshift.field.sites import site_to_write
from anyshift.field.update import updated_model
from anyshift.model.predictor import Predictor
from anyshift.model.site import SOURCE
from anyshift.training.distillation.students import (
    FINE_TUNING,
    LARGE,
    SMALL,
    source_fine_tuning,
    student_settings,
)
from anyshift.training.distillation.teaching import Lesson, teach
from anyshift.training.run_folder import METRICS, RunFolder
from anyshift.training.train import Options

LABELS = 50
OTHER_STUDENTS: dict[str, Any] = {"large": {"backbone": LARGE}, "96": {"size": 96}}
CPU = Options(torch.device("cpu"))
# The methods compete at a reduced cost. These epochs take each of them about the same time.
EPOCHS = {"probe": None, "erm": 5, "efdmix": 4, "iai": 1, "l2gp": 1}
RIVAL_SIZE, RIVAL_SOURCE = 128, 200
PLAIN_EPOCHS = 1  # which takes at least as long as `distill`

Row = dict[str, Any]


@cache
def split(pair: Direction, root: Path, runs: Path, seed: int) -> tuple[Any, ...]:
    """Return the updated teacher, its field without labels, its labels, and the images to score."""
    model = pair.model("default", root, runs)
    pool, test = halves(pair.field(root, model), seed)
    sheet = labelled(model, pool, seed, (LABELS,), random=False)[LABELS]
    teacher = updated_model(Predictor(site_to_write(model, None)), pool, sheet)
    return teacher, pool.replace(labels=np.full(len(pool), -1), classes=()), sheet, test


def accuracy(model: Model, targets: list[ImageSet]) -> float:
    scores = anyshift.evaluate(model, *targets).targets
    return round(100 * float(np.mean([x.balanced_accuracy for x in scores])), 1)


def measured(make: Callable[[Path], Model], targets: list[ImageSet]) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        model = make(Path(folder))
        seconds = round(time.process_time() - started, 1)
        row = {"accuracy": accuracy(model, targets), "seconds": seconds}
        if Path(folder, METRICS).exists():
            row["steps"] = RunFolder(folder).read_metrics()[-1]["step"]
    return row


def source_and_targets(name: str, root: Path, size: int) -> tuple[ImageSet, list[ImageSet]]:
    decoding = Decoding(size=size)
    if name == "pacs":
        targets = [pacs_sample(root, x, decoding, 0, PACS_SAMPLE) for x in PACS[1:]]
        return load_images(root / "pacs" / "photo", decoding), targets
    pair = next(x for x in PAIRS if x.dataset == name)
    source, target = (load_images(root / name / x, decoding) for x in (pair.source, pair.target))
    return source, [target]


def student(pair: Direction, root: Path, runs: Path, seed: int, **values: Any) -> Row:
    teacher, pool, _, test = split(pair, root, runs, seed)
    row = measured(lambda out: anyshift.distill(teacher, pool, out=out, **values), [test])
    return row | {"teacher": accuracy(teacher, [test]), "field": len(pool)}


def plain(pair: Direction, root: Path, runs: Path) -> Row:
    """Fine-tune the student's network on the source and the same labels, as the usual tools do."""
    _, _, sheet, test = split(pair, root, runs, 0)
    images = concatenate([source_and_targets(pair.dataset, root, 224)[0], sheet])
    settings = FINE_TUNING | {"backbone": SMALL, "epochs": PLAIN_EPOCHS, "validation": 0}
    return measured(partial(anyshift.train, images.replace(columns={}), settings=settings), [test])


def without_field(name: str, root: Path, limit: int | None = None, **values: Any) -> Row:
    """Train the student that `train --min-speed` gives without a field, at a fixed size."""
    settings = student_settings({"size": 224} | values)
    source, targets = source_and_targets(name, root, settings.size or 0)
    source, lessons = balanced_sample(source, limit, 0), {SOURCE: Lesson(source.classes)}
    nothing = source.subset([])
    return measured(
        lambda out: teach(source, nothing, lessons, SOURCE, settings, out, CPU), targets
    )


def fine_tuned(name: str, root: Path) -> Row:
    count = len(source_and_targets(name, root, 224)[0])
    return without_field(name, root, **source_fine_tuning(count))


def rows(root: Path, runs: Path) -> Iterator[tuple[str, Callable[[], Row]]]:
    """Yield each row's name, which starts with its part, and what measures it."""
    names = [*(pair.dataset for pair in PAIRS), "pacs"]
    for pair in PAIRS:
        yield f"student {pair.dataset} 0", partial(student, pair, root, runs, 0)
    for name in names:
        yield f"source {name}", partial(without_field, name, root)
        yield f"tuned {name}", partial(fine_tuned, name, root)
    for pair in PAIRS:
        yield f"plain {pair.dataset}", partial(plain, pair, root, runs)
    for name, values in OTHER_STUDENTS.items():
        for pair in PAIRS:
            yield f"other {pair.dataset} {name}", partial(student, pair, root, runs, 0, **values)
    for name, pair in zip(names, [*PAIRS, None], strict=True):
        for method, epochs in EPOCHS.items():
            values = {"method": method, "epochs": epochs, "size": RIVAL_SIZE, "limit": RIVAL_SOURCE}
            if pair:
                yield f"with {name} {method}", partial(student, pair, root, runs, 0, **values)
            yield f"without {name} {method}", partial(without_field, name, root, **values)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", metavar="PART", help="the start of some rows' names")
    given = arguments.parse_intermixed_args()
    torch.set_num_threads(1)
    logging.getLogger("anyshift").setLevel(logging.ERROR)
    for name, measure in rows(given.root.absolute(), given.runs):
        if name.startswith(tuple(given.parts) or "") and name not in stored("fast"):
            store("fast", name, row := measure(), given.runs)
            print(name, row, flush=True)


if __name__ == "__main__":
    main()
