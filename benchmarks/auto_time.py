"""How long does the default take? `python benchmarks/auto_time.py DATA_ROOT`, on an idle machine.

It times whole commands from empty caches, downloads included, and needs the models that
benchmarks/auto.py left in `--runs` for the student's speed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from auto_sets import PACS, PACS_SAMPLE, pacs_sample

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.models.devices import place
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results" / "auto_time.json"
ROUNDS, BATCH_SIZE = 3, 8


def timed_training(root: Path, out: Path, caches: dict[str, Path], *flags: str) -> int:
    command = [sys.executable, "-m", "anyshift", "train", root / "pacs" / "photo", "--out", out]
    started = time.monotonic()
    subprocess.run([*command, *flags], env=os.environ | caches, check=True)
    return round(time.monotonic() - started)


def training_times(root: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cold = {"ANYSHIFT_CACHE": folder / "cache", "HF_HUB_CACHE": folder / "hub"}
        seconds = {name: timed_training(root, folder / name, cold) for name in ("cold", "again")}
        cold["ANYSHIFT_CACHE"] = folder / "another"
        seconds["3m"] = timed_training(root, folder / "3m", cold, "--budget", "3m")
        model = anyshift.load(folder / "3m")
    targets = [pacs_sample(root, name, model.decoding, 0, PACS_SAMPLE) for name in PACS[1:]]
    return {"seconds": seconds, "3m_accuracy": anyshift.evaluate(model, *targets).accuracy}


@torch.no_grad()
def images_a_second(*runs: Path) -> list[float]:
    """In eager float32 without the feature cache, taking turns."""
    models = [anyshift.load(run) for run in runs]
    times: list[list[float]] = [[] for _ in models]
    for _ in range(ROUNDS + 1):
        for model, own in zip(models, times, strict=True):
            classifier, size = place(model.classifier, torch.device("cpu")), model.decoding.size
            x = classifier.prepare(np.zeros((BATCH_SIZE, size, size, 3), np.uint8))
            started = time.monotonic()
            classifier(x)
            own.append(time.monotonic() - started)
    return [round(BATCH_SIZE / float(np.median(own[1:])), 1) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--only", choices=("training", "student"))
    given = parser.parse_args()
    results = (read_json(RESULTS) if RESULTS.exists() else {}) | {"provenance": provenance("cpu")}
    if given.only != "student":
        results |= training_times(given.root)
    if given.only != "training":
        speeds = images_a_second(given.runs / "pacs-photo-auto", given.runs / "student")
        results["images_a_second"] = dict(zip(("teacher", "student"), speeds, strict=True))
    write_json(RESULTS, results)
    print(results)


if __name__ == "__main__":
    main()
