"""Work through the GPU's list for a while: `python experiments/gpu.py DATA_ROOT --minutes 60`.

It needs no network once `--download` has fetched the weights. At the time limit each run saves a
checkpoint, and the same command goes on from there. The checks and the speed benchmark have the
card to themselves, and the studies then share it, the most telling runs first.
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[1]
WEIGHTS = ("timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k")
DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
BASELINES = ("RSC", "InfoDrop", "ADA", "ME-ADA", "SagNet", "L2D", "Spectral Decoupling")
ABLATIONS = {
    "l2gp-ablations": (
        "A: two heads only",
        "B: detached",
        "C: second head predicts",
        "D: one head",
    ),
    "iai-components": ("with branches", "and the cosine loss"),
    "iai-regularisers": ("L1 distance", "L2 distance", "KL divergence"),
}
TINY = {"size": 32, "epochs": 1, "limit": 28, "batch_size": 14, "weights": "none"}

Command = list[str]


def checks(data: Path) -> list[Command]:
    speed = [
        "experiments/speed.py",
        str(data),
        "whole_run",
        "steps",
        "training",
        "pipeline",
        "ttbn",
    ]
    return [["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider"], speed]


def runs(study: str, rows: tuple[str, ...], seed: int, *flags: str) -> Iterator[Command]:
    return ([study, "--row", row, "--seed", str(seed), *flags] for row in rows)


def from_pacs(
    study: str, rows: tuple[str, ...], seed: int, source: str = "photo"
) -> Iterator[Command]:
    return runs(study, rows, seed, "--benchmark", "pacs", "--source", source)


def study_runs() -> Iterator[Command]:
    """Yield the arguments of `anyshift study` for one run at a time, the most telling first."""
    recipe = ("ERM", "L2GP, averaged", "L2GP, summed")
    for seed in range(3):
        yield from runs(
            "experiments/studies/l2gp-recipe.toml", recipe, seed, "--benchmark", "100 epochs"
        )
        yield from runs("iai-pacs", ("ERM", "L2D", "IAI"), seed)
        for source in DOMAINS:
            yield from from_pacs("l2gp-main", ("ERM", "L2GP", "EFDMix"), seed, source)
        for study in ("iai-dg-cifar", "iai-b-cifar"):
            yield from runs(study, ("ERM", "L2D", "IAI"), seed)
    others = ("ADA", "ME-ADA", "LfF", "LDR", "UBNet", "Tent-C", "Tent-B", "T3A")
    for seed, source in itertools.product(range(3), DOMAINS):
        yield from from_pacs("l2gp-main", BASELINES, seed, source)
        for study, rows in ABLATIONS.items():
            if source == "photo" or study == "l2gp-ablations":
                yield from from_pacs(study, rows, seed, source)
        if source == "photo":
            for study in ("iai-pacs", "iai-dg-cifar", "iai-b-cifar"):
                yield from runs(study, others, seed)


class Queue:
    """Runs Python commands until a deadline, and remembers in `folder` those that succeeded."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.deadline = folder, time.monotonic() + seconds
        self.journal, self.lock = folder / "finished.jsonl", threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self.journal.touch()
        self.finished = set(self.journal.read_text(encoding="utf-8").splitlines())

    def run(self, command: Command) -> str:
        """Return `finished`, `failed` or, if time ran out, `left`."""
        if (line := json.dumps(command)) in self.finished:
            return "finished"
        if (seconds := self.deadline - time.monotonic()) <= 0:
            return "left"
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(
            [sys.executable, *command],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as child:
            try:
                output, _ = child.communicate(timeout=seconds)
                status = "failed" if child.returncode else "finished"
            except subprocess.TimeoutExpired:
                child.terminate()  # a run saves its checkpoint first
                output, status = child.communicate()[0], "left"
        with self.lock, (self.folder / "output.log").open("ab") as log:
            log.write(f"\n$ python {shlex.join(command)}\n".encode() + output)
            if status == "finished":
                with self.journal.open("a", encoding="utf-8") as journal:
                    journal.write(line + "\n")
            print(f"{status}: {shlex.join(command)}", flush=True)
        return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA_ROOT")
    parser.add_argument("--minutes", type=float, default=60, help="the time limit")
    parser.add_argument("--workers", type=int, default=4, help="runs that share the card")
    parser.add_argument("--out", type=Path, default=ROOT / "experiments" / "studies")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--download", action="store_true", help="only fetch the weights")
    parser.add_argument("--tiny", action="store_true", help="rehearse the studies on a few images")
    given = parser.parse_args()
    if given.download:
        print(*(hf_hub_download(name, "model.safetensors") for name in WEIGHTS), sep="\n")
        return 0
    data, out = given.root.absolute(), given.out.absolute()
    flags = ["--data", str(data), "--out", str(out), "--scale", "paper", "--workers", "1"]
    flags += ["--device", given.device]
    flags += [f"--set={key}={value}" for key, value in TINY.items()] * given.tiny
    queue = Queue(out / "runs" / "gpu", 60 * given.minutes)
    statuses = [] if given.tiny else [queue.run(command) for command in checks(data)]
    with ThreadPoolExecutor(given.workers) as pool:
        commands = (["-m", "anyshift", "study", *words, *flags] for words in study_runs())
        statuses += pool.map(queue.run, commands)
    counts = ", ".join(f"{statuses.count(x)} {x}" for x in ("finished", "failed", "left"))
    print(f"{counts}. The commands' output is in {queue.folder / 'output.log'}.")
    return int("failed" in statuses)


if __name__ == "__main__":
    sys.exit(main())
