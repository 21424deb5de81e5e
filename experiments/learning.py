"""Does every method learn with its defaults? `python experiments/learning.py DATA_ROOT [RUN ...]`.

DATA_ROOT holds `digits/mnist`. A run is TASK-METHOD, such as `mnist-rsc`; without any, all are
made. A result is kept until a method's revision changes, so the command resumes where it stopped.
The exit code is 1 if a result misses its bar.
"""

import argparse
import logging
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.data import Decoding, ImageSet, load_images, split_validation
from anyshift.datasets import BENCHMARKS
from anyshift.methods import METHODS
from anyshift.methods.learner import components

RESULTS = Path(__file__).parent / "results" / "learning.json"
COMMON = {"size": 32, "epochs": 5, "seed": 0}
DECODING = Decoding(size=32)
HELD_OUT = 600
DEBIASING = ("lff", "ldr")
BAR, DEBIASING_BAR = 0.8, 0.6
TASKS: dict[str, dict[str, Any]] = {
    "mnist": {},
    "coloured": {"keep_colour": True},
    "recoloured": {},  # the same images, under the default augmentation, which changes colours
}


def all_runs() -> list[str]:
    plain = [f"mnist-{method}" for method in METHODS if method != "probe"]
    biased = ("coloured", "recoloured")
    return plain + [f"{task}-{method}" for task in biased for method in ("erm", *DEBIASING)]


def load(task: str, root: Path) -> tuple[ImageSet, ImageSet]:
    """The source, from which training draws its own validation images, and the unseen images."""
    if task == "mnist":
        images = load_images(root / "digits" / "mnist", DECODING, role="train", strict=True)
        return split_validation(images, HELD_OUT / len(images), seed=0)
    (coloured,) = BENCHMARKS["coloured-digits"](root).tasks()
    return coloured.source(DECODING), coloured.target("test", DECODING)


def revisions(run: str) -> dict[str, int]:
    return {kind.name: kind.revision for kind in components(run.partition("-")[2])}


def measure(run: str, root: Path, folder: Path) -> dict[str, Any]:
    task, _, method = run.partition("-")
    source, unseen = load(task, root)
    settings = COMMON | TASKS[task] | {"method": method}
    record = folder / run / "run.json"
    stale = record.exists() and read_json(record)["revisions"] != revisions(run)
    model = anyshift.train(source, folder / run, settings=settings, device="cpu", overwrite=stale)
    (score,) = anyshift.evaluate(model, unseen, adapt=model.adapter, device="cpu").targets
    return {
        "settings": settings,
        "revisions": revisions(run),
        "source": source.fingerprint,
        "source_images": len(source),
        "unseen_images": score.images,
        "adapter": model.adapter,
        "epoch": model.info["epoch"],
        "validation": model.info["validation"]["accuracy"],
        "accuracy": score.accuracy,
        **score.by.get("bias", {}),
        "torch": torch.__version__,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
    }


def passes(run: str, results: dict[str, Any]) -> bool:
    task, _, method = run.partition("-")
    if task == "mnist":
        return results[run]["accuracy"] >= (DEBIASING_BAR if method in DEBIASING else BAR)
    if task == "coloured" and method in DEBIASING and "coloured-erm" in results:
        return results[run]["conflicting"] > results["coloured-erm"]["conflicting"]
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that holds digits/mnist")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="such as mnist-rsc or coloured-lff")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the models go")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON file to add to")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(all_runs()):
        parser.error(f"unknown runs {sorted(unknown)}; choose from {', '.join(all_runs())}")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("anyshift").setLevel(logging.INFO)
    results = read_json(options.results)["runs"] if options.results.exists() else {}
    missed = False
    for run in options.runs or all_runs():
        if results.get(run, {}).get("revisions") != revisions(run):
            results[run] = measure(run, options.root, options.out)
            write_json(options.results, {"format": 1, "runs": dict(sorted(results.items()))})
        result, passed = results[run], passes(run, results)
        exceptions = f", exceptions {result['conflicting']:.1%}" if "conflicting" in result else ""
        verdict = "" if passed else "  MISSED"
        print(f"{run:<28}{result['accuracy']:.1%}{exceptions}{verdict}", flush=True)
        missed |= not passed
    sys.exit(missed)


if __name__ == "__main__":
    main()
