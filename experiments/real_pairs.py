"""Seven real shifts, each in both directions, and the models that the benchmarks train on them.

DATA_ROOT holds `<set>/<domain>/<class>/`. `docs/benchmarks.md` names the publishers.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.data import ImageSet, load_images
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results"


class Direction(NamedTuple):
    dataset: str
    source: str
    target: str

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.source}"

    def model(self, kind: str, root: Path, runs: Path) -> anyshift.Model:
        """Return the `default` model or the `resnet`, which is trained unless `runs` has it."""
        out, settings = runs / f"{kind}-{self.name}", dict[str, Any]()
        if (out / "model.json").exists():
            return anyshift.load(out)
        if (kind, self.dataset) == ("default", "roads"):  # defects.py measures its tiles
            settings = {"tile": 0}
        if kind == "resnet":  # smaller outside the seven pairs, to save time
            size = 112 if self in PAIRS or self.source == "bccd" else 64
            settings = {"method": "erm", "size": size, "epochs": 10, "batch_size": 32}
        return anyshift.train(root / self.dataset / self.source, out, settings=settings)

    def field(self, root: Path, model: anyshift.Model) -> ImageSet:
        return load_images(root / self.dataset / self.target, model.decoding)


PAIRS = [
    Direction("blood", "barcelona", "bccd"),
    Direction("breast_ultrasound", "egypt", "poland"),
    Direction("maize_leaves", "plantvillage", "plantdoc"),
    Direction("solar_cells", "monocrystalline", "polycrystalline"),
    Direction("traffic_signs", "germany", "belgium"),
    Direction("aerial", "rsscn7", "uc_merced"),
    Direction("steel", "neu", "x_sdd"),
]
DIRECTIONS = PAIRS + [Direction(name, target, source) for name, source, target in PAIRS]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("root", type=Path, metavar="DATA_ROOT")
    made.add_argument("--runs", type=Path, default=Path("runs"), help="folder for the models")
    return made


def stored(name: str) -> dict[str, Any]:
    return read_json(file) if (file := RESULTS / f"{name}.json").exists() else {}


def store(name: str, key: str, value: Any, runs: Path) -> None:
    """Add one result to a file, so that a benchmark that was stopped can go on."""
    with FileLock(runs / ".results.lock"):
        results = stored(name) | {key: value, "provenance": provenance("cpu")}
        write_json(RESULTS / f"{name}.json", dict(sorted(results.items())))
