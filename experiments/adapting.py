"""Does `--adapt auto` fail gently? `python experiments/adapting.py DATA_ROOT`.

Each model meets its field as it is, and with one class at 60% and 90%, as a folder and as three
streams. With `--tune`, the head's constants are chosen with each data set left out in turn.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from real_pairs import DIRECTIONS, Direction, parser, store, stored

from anyshift import Model
from anyshift.adapters.auto import tilt
from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.data.sampling import content_order
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.model.predictor import Predictor
from anyshift.transforms.streams import stream_order

PACS = [Direction("pacs", "photo", target) for target in ("art_painting", "cartoon", "sketch")]
FEEDS = ("folder", "shuffled", "sorted", "dirichlet")
SKEWS = (0.6, 0.9)
MOST_IMAGES = 256  # of a ResNet's field, except where it is set beside TTBN
GRID = {"least_tilt": (0.2, 0.3), "skew_doubt": (4.0, 6.0, 9.0), "refit_share": (0.5, 0.75, 1.0)}


def fields(labels: np.ndarray, name: str, classes: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the rows of the field as it is, and with each of some classes made dominant."""
    rng = np.random.default_rng(derive_seed("skew", name))
    yield "as it is", np.arange(len(labels))
    for share in SKEWS:
        for label in rng.permutation(np.unique(labels))[:classes]:
            ours, rest = (
                rng.permutation(np.flatnonzero(x)) for x in (labels == label, labels != label)
            )
            count = int(min(len(ours) / share, len(rest) / (1 - share)))
            common = round(count * share)
            yield f"{share:.0%}", np.concatenate([ours[:common], rest[: count - common]])


def figures(answers: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return the balanced and the plain accuracy, in percent."""
    both = balanced_accuracy(answers, labels), float(np.mean(answers == labels))
    return [round(100 * value, 1) for value in both]


def measure(model: Model, images: ImageSet, name: str, feeds: tuple[str, ...]) -> dict[str, Any]:
    plain, auto = (Predictor(model.classifier, adapter) for adapter in ("none", "auto"))
    unadapted, cases = plain.predict(images).labels, {}
    for (skew, rows), feed in itertools.product(fields(images.labels, name, 1), feeds):
        whole = skew == "as it is" and (feed == "folder" or name.startswith("pacs"))
        if not (model.classifier.frozen_features or whole):
            rows = rows[content_order(images.subset(rows))[:MOST_IMAGES]]
        part = images.subset(rows)
        order = None if feed == "folder" else stream_order(feed, part.labels, 0)
        answers = auto.predict(part, order, survey=feed == "folder").labels
        before, after = (figures(x, part.labels) for x in (unadapted[rows], answers))
        cases[f"{skew}, {feed}"] = {"none": before, "auto": after}
    if not model.classifier.frozen_features:
        answers = Predictor(model.classifier, "ttbn").predict(images).labels
        cases["as it is, folder"]["ttbn"] = figures(answers, images.labels)
    return cases


def tune(root: Path, runs: Path) -> dict[str, Any]:
    """Score each point of the grid on folders, by its mean gain plus its worst twentieth."""
    grid = [
        replace(tilt.CONSTANTS, **dict(zip(GRID, x, strict=True)))
        for x in itertools.product(*GRID.values())
    ]
    rows: list[tuple[str, str, list[float]]] = []
    for direction in DIRECTIONS:
        model = direction.model("default", root, runs)
        if not model.classifier.frozen_features:
            continue
        images, head = direction.field(root, model), model.classifier.head_matrix()
        z, source = (
            Predictor(model.classifier).embed(images),
            tilt.Source.of(model.classifier.reference, head),
        )
        before = balanced_accuracy(tilt.scores_of(head, z).argmax(1), images.labels)
        for skew, part in fields(images.labels, direction.name, 2):
            heads = [
                tilt.corrected_head(
                    head, z[part], tilt.measure_tilt(head, z[part], source, False, c), c
                )
                for c in grid
            ]
            # Scored on the whole target, since a skewed field has few images of most classes.
            after = [
                balanced_accuracy(tilt.scores_of(x, z).argmax(1), images.labels) for x in heads
            ]
            rows.append((direction.dataset, skew, [100 * (x - before) for x in after]))
    sets, skews, gains = (np.array(column) for column in zip(*rows, strict=True))

    def best(kept: np.ndarray) -> int:
        mean, low = gains[kept & (skews == "as it is")].mean(0), np.quantile(gains[kept], 0.05, 0)
        return int((mean + low).argmax())

    held_out = np.array([row[best(sets != name)] for name, row in zip(sets, gains, strict=True)])
    chosen = best(np.ones(len(sets), bool))
    return {
        "constants": asdict(grid[chosen]),
        **{
            name: {"gain": round(x[skews == "as it is"].mean(), 1), "worst": round(x.min(), 1)}
            for name, x in {"all sets": gains[:, chosen], "each left out": held_out}.items()
        },
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--kinds", nargs="+", default=["default", "resnet"])
    arguments.add_argument("--tune", action="store_true")
    given = arguments.parse_args()
    if given.tune:
        store("adapting", "tuning", found := tune(given.root, given.runs), given.runs)
        return print(found, f"\nShipped: {tilt.CONSTANTS}")
    for kind, direction in itertools.product(given.kinds, [*DIRECTIONS, *PACS]):
        key = f"{kind} {direction.name} {direction.target}"
        if key in stored("adapting") or (kind == "default" and direction in PACS):
            continue
        model = direction.model(kind, given.root, given.runs)
        images = direction.field(given.root, model)
        if direction in PACS:
            images = images.subset(content_order(images)[:500])
        cases = measure(model, images, direction.name, FEEDS[:2] if direction in PACS else FEEDS)
        store("adapting", key, cases, given.runs)
        print(key, cases["as it is, folder"], flush=True)


if __name__ == "__main__":
    main()
