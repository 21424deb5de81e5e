"""What does adapting to stated shares gain and cost? `python experiments/adapting.py DATA_ROOT`.

Each model meets its field as it is, and with each class in turn at 60%, 90% and 100%. The user's
statement is simulated from each data set's own labels, which the adapter never sees.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from real_pairs import DIRECTIONS, PAIRS, Direction, parser, store, stored

import anyshift
from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.data.sampling import content_order
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.heads import shares as matching
from anyshift.model.predictor import Predictor, open_predictor
from anyshift.transforms.streams import stream_order

PACS = [Direction("pacs", "photo", target) for target in ("art_painting", "cartoon", "sketch")]
SMALL_PAIRS = [pair for pair in PAIRS if pair.dataset in ("blood", "solar_cells", "aerial")]
SMALL_RESNET = {"method": "erm", "size": 64, "epochs": 5}
RESNET_IMAGES, RESNET_SKEWED_IMAGES = 500, 128
WHOLE, SKEWS = "as it is", (0.6, 0.9, 1.0)
GRID = {"spread": (2.0, 4.0, 8.0), "tolerance": (0.01, 0.025, 0.05), "power": (1.0, 2.0)}


class Field(NamedTuple):
    skew: str
    common: int  # the commonest class
    rows: np.ndarray
    shares: np.ndarray  # as the user states them

    @property
    def name(self) -> str:
        return WHOLE if self.skew == WHOLE else f"{self.skew} of class {self.common}"


def fields(labels: np.ndarray, name: str, most: int | None = None) -> Iterator[Field]:
    """Yield the field as it is, with its shares to the nearest 5%, and then the skewed fields.

    For those, only the commonest class's share is stated, and the others split the rest evenly.
    """
    rng, counts = np.random.default_rng(derive_seed("skew", name)), np.bincount(labels)
    stated = np.round(20 * counts / len(labels))
    yield Field(WHOLE, int(counts.argmax()), np.arange(len(labels)), stated / stated.sum())
    for share, label in itertools.product(SKEWS, range(len(counts))):
        ours, rest = (
            rng.permutation(np.flatnonzero(x)) for x in (labels == label, labels != label)
        )
        count = int(min(len(ours) / share, len(rest) / max(1 - share, 1e-9), most or np.inf))
        common = round(count * share)
        rows = np.concatenate([ours[:common], rest[: count - common]])
        yield Field(f"{share:.0%}", label, rows, with_share(np.ones(len(counts)), label, share))


def with_share(shares: np.ndarray, label: int, share: float) -> np.ndarray:
    """Give one class this share, and the others the rest in their present proportions."""
    rest = np.where(np.arange(len(shares)) == label, 0, shares + 1e-9)
    return np.where(rest, (1 - share) * rest / rest.sum(), share)


def figures(answers: Any, labels: np.ndarray) -> list[float]:
    """Return the balanced and the plain accuracy, in percent."""
    answers = np.asarray(answers)
    both = balanced_accuracy(answers, labels), float(np.mean(answers == labels))
    return [round(100 * value, 1) for value in both]


def adapted(
    model: anyshift.Model, images: ImageSet, shares: np.ndarray, stream: str | None = None
) -> list[float]:
    """Score `--adapt auto` on a folder, as `adapt` runs it, or on a stream in the named order."""
    predictor = open_predictor(model, "auto", dict(zip(model.classes, shares, strict=True)))
    order = stream_order(stream, images.labels, 0) if stream else None
    return figures(predictor.predict(images, order, survey=not stream).labels, images.labels)


def default(direction: Direction, root: Path, runs: Path) -> dict[str, Any]:
    model = direction.model("default", root, runs)
    images, cases = direction.field(root, model), {}
    unadapted = Predictor(model).predict(images).labels
    for field in fields(images.labels, direction.name):
        part = images.subset(field.rows)
        case = cases[field.name] = {"images": len(part)} | {
            "none": figures(unadapted[field.rows], part.labels),
            "auto": adapted(model, part, field.shares),
        }
        for error in (-0.1, 0.1):
            if (share := round(field.shares[field.common] + error, 6)) <= 1:
                wrong = with_share(field.shares, field.common, share)
                case[f"{error:+.0%}"] = adapted(model, part, wrong)
        if field.skew == WHOLE:
            for order in ("shuffled", "sorted"):
                case[order] = adapted(model, part, field.shares, order)
    return cases


def resnet(direction: Direction, root: Path, runs: Path) -> dict[str, Any]:
    """Measure a ResNet that is quick to train, on a sample of its field. PACS is stated as even."""
    if not ((out := runs / f"small-resnet-{direction.name}") / "model.json").exists():
        anyshift.train(root / direction.dataset / direction.source, out, settings=SMALL_RESNET)
    model = anyshift.load(out)
    images, cases = direction.field(root, model), {}
    images = images.subset(content_order(images)[:RESNET_IMAGES])
    unadapted = Predictor(model).predict(images).labels
    for field in fields(images.labels, direction.name + direction.target, RESNET_SKEWED_IMAGES):
        part, even = images.subset(field.rows), direction in PACS and field.skew == WHOLE
        shares = np.full_like(field.shares, 1 / len(field.shares)) if even else field.shares
        case = cases[field.name] = {"images": len(part)} | {
            "none": figures(unadapted[field.rows], part.labels),
            "auto": adapted(model, part, shares),
        }
        if field.skew == WHOLE:
            case["ttbn"] = figures(Predictor(model, "ttbn").predict(part).labels, part.labels)
        if even:
            case["shuffled"] = adapted(model, part, shares, "shuffled")
    return cases


def baseline(direction: Direction, root: Path, runs: Path) -> dict[str, Any]:
    """Score plain fine-tuning on the whole target, without and with TTBN."""
    model = direction.model("resnet", root, runs)
    images = direction.field(root, model)
    answers = {name: Predictor(model, name).predict(images).labels for name in ("none", "ttbn")}
    return {WHOLE: {name: figures(x, images.labels) for name, x in answers.items()}}


def tuning(root: Path, runs: Path) -> dict[str, Any]:
    """Choose the constants with each data set left out, on the default model's logits.

    A choice scores its mean gain in balanced accuracy on the fields as they are, plus its worst
    change of plain accuracy on a skewed field.
    """
    grid = [dict(zip(GRID, x, strict=True)) for x in itertools.product(*GRID.values())]
    rows = []
    for direction in DIRECTIONS:
        model = direction.model("default", root, runs)
        images = direction.field(root, model)
        all_logits = Predictor(model).predict(images).logits
        for field in fields(images.labels, direction.name):
            logits, labels = all_logits[field.rows], images.labels[field.rows]
            biases = (matching.share_bias(logits, torch.tensor(field.shares), **x) for x in grid)
            after = [figures((logits + bias).argmax(1), labels) for bias in biases]
            gains = np.subtract(after, figures(logits.argmax(1), labels))
            rows.append((direction.dataset, field.skew == WHOLE, gains))
    sets, whole, gains = (np.array(column) for column in zip(*rows, strict=True))

    def best(kept: np.ndarray) -> int:
        return int((gains[kept & whole, :, 0].mean(0) + gains[kept & ~whole, :, 1].min(0)).argmax())

    def summary(x: np.ndarray) -> dict[str, float]:
        return {"gain": round(x[whole, 0].mean(), 1), "worst": round(x[~whole, 1].min(), 1)}

    shipped = grid.index({name: getattr(matching, name.upper()) for name in GRID})
    left_out = np.array([row[best(sets != name)] for name, row in zip(sets, gains, strict=True)])
    return {
        "best": grid[best(np.ones(len(sets), bool))],
        "shipped": summary(gains[:, shipped]),
        "each left out": summary(left_out),
        "grid": [x | summary(gains[:, index]) for index, x in enumerate(grid)],
    }


PARTS = {
    "default": (default, DIRECTIONS),
    "resnet": (resnet, [*PACS, *SMALL_PAIRS]),
    "baseline": (baseline, PAIRS),
}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="*", default=[*PARTS, "tuning"])
    given = arguments.parse_args()
    for part in given.parts:
        if part == "tuning":
            store("adapting", part, found := tuning(given.root, given.runs), given.runs)
            print(found)
            continue
        measure, directions = PARTS[part]
        for direction in directions:
            if (key := f"{part} {direction.name} {direction.target}") not in stored("adapting"):
                cases = measure(direction, given.root, given.runs)
                store("adapting", key, cases, given.runs)
                print(key, cases[WHOLE], flush=True)


if __name__ == "__main__":
    main()
