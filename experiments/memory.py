"""Peak memory on the CPU, on Linux: `python experiments/memory.py DATA_ROOT [training|predicting]`.

Each figure comes from a process of its own, in megabytes of resident memory.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from speed_steps import new_loop, take_steps

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, create_backbone
from anyshift.methods import METHODS
from anyshift.model.model import new_model
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results" / "memory.json"


def megabytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return round(int(found[1]) * 1024 / 1e6)


def apart(work: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["speed_steps"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def training_peak(photos: Path, method: str, size: int) -> int:
    """Above the process at rest, over two steps, since the first creates the momentum."""
    at_rest = megabytes("VmRSS")
    take_steps(new_loop(photos, size, torch.device("cpu"), {"method": method}), 2)
    return megabytes("VmHWM") - at_rest


def predicting_peak(folder: Path, size: int) -> int:
    """The whole process, from an empty cache to the CSV file."""
    os.environ["ANYSHIFT_CACHE"] = str(folder.parent / "cache")
    classifier = Classifier(create_backbone(DEFAULT_BACKBONE, size), 7).eval()
    model = new_model(classifier, tuple("abcdefg"), Decoding(size=size))
    anyshift.predict(model, folder, out=folder.parent / "labels.csv", adapt="ttbn", device="cpu")
    return megabytes("VmHWM")


def training(root: Path) -> dict[str, int]:
    cases = [(name, 112) for name in METHODS] + [("erm", 224), ("l2gp", 224)]
    photos = root / "pacs" / "photo"
    return {f"{name} {size}": apart(training_peak, photos, name, size) for name, size in cases}


def predicting(root: Path) -> dict[str, int]:
    rng, peaks, written = np.random.default_rng(0), {}, 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "images")
        folder.mkdir()
        for count, size in ((1000, 224), (1000, 32), (100_000, 32)):
            for number in range(written, count):
                noise = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(noise).save(folder / f"{number:06d}.jpg")
            peaks[f"{count} {size}"], written = apart(predicting_peak, folder, size), count
    return peaks


def main() -> None:
    items = {item.__name__: item for item in (training, predicting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("items", nargs="*")
    given = parser.parse_args()
    for name in given.items or items:
        peaks = items[name](given.root)
        results = read_json(RESULTS) if RESULTS.exists() else {}
        write_json(RESULTS, results | {name: peaks, "provenance": provenance("cpu")})
        print(name, peaks, flush=True)


if __name__ == "__main__":
    main()
