"""Are small defects found, and where? `python experiments/defects.py DATA_ROOT [--only NAME...]`.

Every model has the default settings. Marks and field labels are simulated from each set's own
`boxes.csv` and labels. The other sets are generated into the folder of the runs.
"""

import csv
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from defect_images import write_set
from real_pairs import parser, store, stored
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import anyshift
from anyshift.data import ImageSet, load_images
from anyshift.data.marks import with_marks
from anyshift.data.sampling import random_order
from anyshift.data.tiles import tile_count
from anyshift.field.update import updated_model
from anyshift.model.predictor import Predictor

SEEDS, LABELS, GOOD_IMAGES, PATCHES_A_TILE = range(5), 50, 16, 16
GENERATED = {
    "frames": ((2048, 2048), ["pit"]),
    "strips": ((4096, 256), ["scratch"]),
    "kinds": ((1024, 256), ["pit", "scratch"]),
}
DOMAINS = {"roads": ("rio_grande", "federal_district")}

Figures = dict[str, Any]


class Benchmark:
    def __init__(self, name: str, root: Path, runs: Path) -> None:
        self.name, self.runs, self.folder = name, runs, root / name
        if name in GENERATED:
            self.folder, (size, kinds) = runs / "generated" / name, GENERATED[name]
            if not (self.folder / "boxes.csv").exists():
                write_set(self.folder, size, {"train": 60, "field": 25}, kinds)
        self.source, self.field = (self.folder / x for x in DOMAINS.get(name, ("train", "field")))
        self.marks, self.boxes = self.folder / "boxes.csv", dict[Path, list[np.ndarray]]()
        with self.marks.open() as file:
            for path, *box in list(csv.reader(file))[1:]:
                self.boxes.setdefault(self.folder / path, []).append(np.array(box, float))
        self.good = next(x for x in self.source.iterdir() if next(x.iterdir()) not in self.boxes)

    def train(self, row: str, data: Any = None, **settings: Any) -> anyshift.Model:
        out = self.runs / f"defects-{self.name}-{row}"
        return anyshift.train(data or self.source, out, **settings)

    def points(self) -> Path:
        """Write one mark for each defective image: the centre of its largest box."""
        largest = {p: max(x, key=lambda b: np.prod(b[2:] - b[:2])) for p, x in self.boxes.items()}
        rows = [(path.resolve(), *np.tile(b[:2] + b[2:], 2) / 2) for path, b in largest.items()]
        with (marks := self.runs / f"{self.name}-points.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "left", "top", "right", "bottom"), *rows])
        return marks

    def score(self, model: anyshift.Model, images: ImageSet | None = None) -> Figures:
        images = images or load_images(self.field, model.decoding)
        found, good = model.predict(images, details=True), self.good.name
        truth = [Path(x.path) in self.boxes for x in found]
        names = [Path(x.path).parent.name for x in found]
        names = [name if name in model.classes else model.classes[1] for name in names]
        figures = {
            "auroc": roc_auc_score(truth, [-x.probabilities[good] for x in found]),
            "balanced_accuracy": balanced_accuracy_score(names, [x.label for x in found]),
            "false_alarms": np.mean([x.label != good for x in found], where=~np.array(truth)),
        }
        if span := model.decoding.tile:
            near = [
                self._near(x, span / PATCHES_A_TILE) for x in found if Path(x.path) in self.boxes
            ]
            figures |= {"on_defect": np.mean(near), "tiles": tile_count(images.typical_size, span)}
        return {key: float(value) for key, value in figures.items()}

    def good_parts(self, seed: int) -> Figures:
        paths = sorted(self.good.iterdir())
        chosen = [paths[row] for row in random_order(len(paths), seed, "good")[:GOOD_IMAGES]]
        return self.score(self.train(f"good-{seed}", (chosen, [self.good.name] * len(chosen))))

    def updated(self, model: anyshift.Model, marks: Path, seed: int) -> Figures:
        """Label and mark a random part of the field, and score the rest."""
        field = load_images(self.field, model.decoding)
        order = random_order(len(field), seed, "defects")
        sheet = with_marks(field.subset(np.sort(order[:LABELS])), marks)
        model = updated_model(Predictor(model, device="cpu"), field, sheet)
        return self.score(model, field.subset(np.sort(order[LABELS:])))

    def _near(self, prediction: anyshift.Prediction, patch: float) -> bool:
        """Return whether the place is in a box, or within one patch of it."""
        place, boxes = (prediction.x, prediction.y), self.boxes[Path(prediction.path)]
        return any((b[:2] - patch <= place).all() and (place <= b[2:] + patch).all() for b in boxes)


def over_seeds(measure: Callable[[int], Figures]) -> Figures:
    rows = [measure(seed) for seed in SEEDS]
    means = {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}
    return means | {"aurocs": [row["auroc"] for row in rows]}


ROWS: dict[str, Callable[[Benchmark], Figures]] = {
    "whole": lambda b: b.score(b.train("whole", tile=0)),
    "default": lambda b: b.score(b.train("default")),
    "good": lambda b: over_seeds(b.good_parts),
    "points": lambda b: b.score(b.train("points", marks=b.points())),
    "boxes": lambda b: b.score(b.train("boxes", marks=b.marks)),
    "points, updated": lambda b: over_seeds(
        lambda seed: b.updated(b.train("points", marks=b.points()), b.points(), seed)
    ),
    "boxes, updated": lambda b: over_seeds(
        lambda seed: b.updated(b.train("boxes", marks=b.marks), b.marks, seed)
    ),
}
MEASURED = {
    "commutators": ["whole", "default", "good"],
    "roads": [row for row in ROWS if row != "good"],
    "frames": ["whole", "default"],
    "strips": ["whole", "default"],
    "kinds": ["default", "boxes"],
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", metavar="SET[/ROW]", help="measure these again")
    arguments = options.parse_args()
    only = set(arguments.only or ())
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("anyshift.auto").setLevel(logging.INFO)
    for name, rows in MEASURED.items():
        for row in rows:
            key = f"{name}/{row}"
            if {key, name} & only if only else key not in stored("defects"):
                figures = ROWS[row](Benchmark(name, arguments.root, arguments.runs))
                print(key, figures, flush=True)
                store("defects", key, figures, arguments.runs)


if __name__ == "__main__":
    main()
