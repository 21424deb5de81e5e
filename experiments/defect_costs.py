"""What do tiles cost? `python experiments/defect_costs.py DATA_ROOT`, after `defects.py`.

Times are processor seconds for one uncached image, from its file to its answer. The 1,000 frames of
the memory test repeat the 310 of `roads`, so most of their tokens come from the cache.
"""

import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from defects import Benchmark
from memory import apart, megabytes
from PIL import Image
from real_pairs import parser, store

import anyshift
from anyshift.data.tiles import tile_count

FRAMES, TURNS = 1000, 7


def seconds(roads: Benchmark) -> dict[str, float]:
    """Time the whole-image model, and the tiled one on frames that are joined side by side."""
    frame = np.asarray(Image.open(next(roads.field.glob("*/*"))))
    tiled = roads.train("boxes", marks=roads.marks)
    cases = {"whole": (roads.train("whole", tile=0), next(roads.field.glob("*/*")))}
    for count in (1, 2, 4):
        picture = Image.fromarray(np.hstack([frame] * count))
        picture.save(file := roads.runs / f"joined-{count}.jpg")
        cases[f"{tile_count(picture.size, tiled.decoding.tile)} tiles"] = tiled, file
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(TURNS):
        for name, (model, file) in cases.items():
            before = time.process_time()
            model.predict(file)
            times[name].append(time.process_time() - before)
    return {name: float(np.median(values)) for name, values in times.items()}


def training_peak(roads: Benchmark, span: int) -> int:
    files: list[Path] = list(islice(cycle(sorted(roads.folder.glob("*/*/*"))), FRAMES))
    data = files, [file.parent.name for file in files]
    roads.train("memory", data, marks=roads.marks, tile=span, overwrite=True)
    return megabytes("VmHWM")


def main() -> None:
    arguments = parser(__doc__).parse_args()
    roads = Benchmark("roads", arguments.root, arguments.runs)
    span = anyshift.load(arguments.runs / "defects-roads-boxes").decoding.tile
    store("defect_costs", "seconds", seconds(roads), arguments.runs)
    store("defect_costs", "megabytes", apart(training_peak, roads, span), arguments.runs)


if __name__ == "__main__":
    main()
