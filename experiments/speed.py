"""Times anyshift beside its baselines: `python experiments/speed.py DATA_ROOT [ITEM...]`.

Run it on an idle machine. Rivals take turns in one process, and each gets its median time.
"""

import argparse
import copy
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from speed_peers import BATCH_SIZE, PlainLoop, loader
from speed_steps import CLASSES, convolution_flops, new_loop, take_steps

import anyshift
from anyshift.adapters import create_adapter
from anyshift.core.files import read_json, write_json
from anyshift.data import Decoding, load_images
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, create_backbone
from anyshift.encoders.devices import pick_device, place
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results"
ENCODER = "google/siglip-base-patch16-224"
ERM = {"method": "erm"}
DEVICE = pick_device()

Work = Callable[[], Any]


def in_turns(rivals: dict[str, Work], rounds: int = 3, warm_up: int = 1) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(warm_up + rounds):
        for name, work in rivals.items():
            started = time.perf_counter()
            work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[warm_up:]) for name, own in seconds.items()}


def rates(count: int, seconds: dict[str, float]) -> dict[str, float]:
    return {name: count / taken for name, taken in seconds.items()}


def best_workers(use: Callable[[int], Any]) -> int:
    counts = [n for n in (0, 1, 2, 4, 8, 16) if n <= (os.cpu_count() or 1)]
    seconds = in_turns({str(n): partial(use, n) for n in counts}, rounds=1, warm_up=0)
    return int(min(seconds, key=seconds.__getitem__))


def training(photos: Path) -> dict[str, float]:
    """ERM at 64 px, in images a second."""
    steps = 12 if DEVICE.type == "cpu" else 26
    loop, count = new_loop(photos, 64, DEVICE, ERM), steps * BATCH_SIZE
    ready = [loop.feed.batch(row, 0, second=False) for row in loop.feed.plan(0)[:steps]]
    same = PlainLoop(copy.deepcopy(loop.learner.method.network), DEVICE)
    network = timm.create_model(DEFAULT_BACKBONE, pretrained=True, num_classes=CLASSES)
    peer = PlainLoop(network.to(memory_format=torch.channels_last), DEVICE)
    peer([(ready[0].x, ready[0].y)])
    workers = best_workers(lambda n: peer(loader(photos, 64, count, n)))
    rivals = {
        "anyshift": partial(take_steps, loop, steps),
        "baseline": partial(peer, loader(photos, 64, count, workers)),
        "ready-made": partial(same, [(batch.x, batch.y) for batch in ready]),
    }
    return rates(count, in_turns(rivals)) | {"workers": workers}


def whole_run(photos: Path, size: int = 224, epochs: int = 10) -> dict[str, float]:
    """ERM in bfloat16 with its validation and saving, beside a bare loop, in images a second."""
    settings = ERM | {"size": size, "epochs": epochs, "precision": "mixed"}
    with tempfile.TemporaryDirectory() as folder:
        model = anyshift.train(photos, folder, settings=settings, device=str(DEVICE))
    steps = epochs * math.ceil(model.info["data"]["training_images"] / BATCH_SIZE)
    feed = new_loop(photos, size, DEVICE, ERM).feed
    batch = feed.batch(feed.plan(0)[0], 0, second=False)
    bare = PlainLoop(place(copy.deepcopy(model.classifier), DEVICE).train(), DEVICE)
    # Without its cache, autocast casts the weights anew after each step.
    bfloat16 = torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True), bfloat16:
        seconds = in_turns({"ready-made": partial(bare, [(batch.x, batch.y)] * steps)}, 1)
    return rates(steps * BATCH_SIZE, seconds | {"anyshift": model.info["seconds"]})


def pipeline(photos: Path) -> dict[str, float]:
    """Augmented batches at 224 px on the device, in images a second."""
    feed = new_loop(photos, 224, DEVICE, ERM).feed
    plan = feed.plan(0)[:16]
    count = len(plan) * BATCH_SIZE

    def ours() -> None:
        for step, row in enumerate(plan):
            feed.batch(row, step, second=False)
            if DEVICE.type != "cpu" and step + 1 < len(plan):
                feed.prefetch(plan[step + 1], second=False)

    def theirs(batches: Any) -> None:
        deque((x.to(DEVICE, non_blocking=True) for x, _ in batches), maxlen=0)

    workers = best_workers(lambda n: theirs(loader(photos, 224, count, n)))
    rivals = {"anyshift": ours, "baseline": partial(theirs, loader(photos, 224, count, workers))}
    return rates(count, in_turns(rivals)) | {"workers": workers}


def steps(photos: Path) -> dict[str, float]:
    """Seconds a step at 112 px, and IAI's arithmetic in ERM steps."""
    kinds = {name: ({"method": name}, 1) for name in ("erm", "l2gp", "iai")}
    kinds["l2gp-every-4"] = ({"method": "l2gp", "l2gp.every": 4}, 4)
    rivals = {
        name: partial(take_steps, new_loop(photos, 112, DEVICE, settings), count)
        for name, (settings, count) in kinds.items()
    }
    seconds = {name: taken / kinds[name][1] for name, taken in in_turns(rivals).items()}
    iai, erm = (convolution_flops(photos, 112, kinds[name][0]) for name in ("iai", "erm"))
    return seconds | {"iai-arithmetic": iai / erm}


def ttbn(photos: Path) -> dict[str, float]:
    """Batches of 32 at 112 px, in images a second."""
    loop = new_loop(photos, 112, DEVICE, ERM)
    x, network = next(loop.feed.source(32)).x, loop.learner.method.network
    rivals = {name: partial(create_adapter(name, network).predict, x) for name in ("none", "ttbn")}
    return rates(len(x), in_turns(rivals, rounds=15))


@torch.no_grad()
def features(photos: Path) -> dict[str, float]:
    """The default encoder on the CPU without the cache, in images a second."""
    cpu, rivals = torch.device("cpu"), {}
    pixels = load_images(photos, Decoding(size=224)).pixels(range(8))
    for name in ("float32", "int8"):
        encoder = place(create_backbone(ENCODER, int8=name == "int8"), cpu)
        encoder.freeze_all()
        rivals[name] = partial(FrozenEncoder(encoder, cpu).encode, pixels)
    return rates(len(pixels), in_turns(rivals, rounds=7))


def start(photos: Path) -> dict[str, float]:
    """Seconds for a whole command."""
    commands = {"help": ["-m", "anyshift", "--help"], "python": ["-c", "pass"]}
    run = partial(subprocess.run, check=True, capture_output=True)
    return in_turns({k: partial(run, [sys.executable, *words]) for k, words in commands.items()}, 9)


ITEMS = {
    item.__name__: item for item in (training, pipeline, steps, ttbn, features, start, whole_run)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("items", nargs="*", help=f"any of: {', '.join(ITEMS)}")
    given = parser.parse_args()
    path = RESULTS / f"speed-{DEVICE.type}.json"
    results = read_json(path) if path.exists() else {}
    for name in given.items or [
        name for name in ITEMS if name != "whole_run" or DEVICE.type == "cuda"
    ]:
        torch.manual_seed(0)
        figures = {k: round(v, 4) for k, v in ITEMS[name](given.root / "pacs" / "photo").items()}
        results[name] = figures | {"provenance": provenance(DEVICE.type)}
        write_json(path, results)
        print(name, figures, flush=True)


if __name__ == "__main__":
    main()
