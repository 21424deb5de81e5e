"""How long do the default and its update take? `python experiments/auto_time.py DATA_ROOT`.

Run this on an idle machine. Commands are timed whole. Parts that have a result are skipped.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from real_pairs import DIRECTIONS, PAIRS, parser, store, stored
from speed import in_turns

import anyshift
from anyshift.auto.constants import SIGLIP
from anyshift.data import Decoding
from anyshift.data.sampling import content_order
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.embed import even_batches
from anyshift.exporting.graph import Pipeline
from anyshift.field.choose import Chooser
from anyshift.field.refit import Examples
from anyshift.field.update import field_space
from anyshift.model.model import new_model
from anyshift.model.predictor import Predictor

BATCH_SIZE = 8
ROUNDING_IMAGES = 200
BUDGET = 180  # seconds


def seconds(work: Callable[[], Any]) -> float:
    started = time.monotonic()
    work()
    return round(time.monotonic() - started, 1)


def command(*words: Any, **variables: str) -> float:
    line = [sys.executable, "-m", "anyshift", *map(str, words)]
    return seconds(lambda: subprocess.run(line, env=os.environ | variables, check=True))


def training(root: Path, runs: Path) -> dict[str, float]:
    """Time the default on 1,000 images, with the weights downloaded and no other cache."""
    with tempfile.TemporaryDirectory() as cache:
        words = "train", root / "blood" / "barcelona", "--out", runs / "timed", "--overwrite"
        return {name: command(*words, ANYSHIFT_CACHE=cache) for name in ("cold", "cached")}


@contextmanager
def every_core_filled() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            stack.callback(spinner.kill)
        yield


def busy_budget(root: Path, runs: Path) -> dict[str, Any]:
    """Train on blood cells with a budget on full cores, and return the time and the plan."""
    field, out = ("--field", root / "blood" / "bccd", "--shares", "even"), runs / "budget"
    words = root / "blood" / "barcelona", "--out", out, "--overwrite", *field
    with every_core_filled(), tempfile.TemporaryDirectory() as cache:
        taken = command("train", *words, "--budget", f"{BUDGET}s", ANYSHIFT_CACHE=cache)
    return {"seconds": taken, "plan": anyshift.load(out).info["auto"]["reasons"]}


def field_work(root: Path, runs: Path) -> dict[str, float]:
    """Time `label` and `update` on 1,000 cached images, and their arithmetic on many more."""
    direction = next(x for x in DIRECTIONS if x.target == "barcelona")
    model, field = direction.model("default", root, runs), root / "blood" / "barcelona"
    features, site = model.embed(field), model.active_site
    with tempfile.TemporaryDirectory() as folder:
        labels = Path(folder, "labels.csv")
        given = runs / f"default-{direction.name}", field, "--labels", labels
        files = anyshift.label(model, field, labels=labels, count=40, page=False)
        labels.write_text("path,label\n" + "".join(f"{x},{Path(x).parent.name}\n" for x in files))
        found = {"label": command("label", *given, "--no-page", "--count", 10)}
        found["update"] = command("update", *given, "--out", Path(folder, "updated"))
    for count in (10_000, 100_000):
        z = np.tile(features, (count // len(features), 1))
        z += 0.01 * np.random.default_rng(0).standard_normal(z.shape, np.float32)
        rows = np.arange(50) * 20
        known = Examples(z[rows], rows // 20 % len(site.classes)), rows, len(site.classes)
        found[f"choose {count}"] = seconds(
            lambda z=z, known=known: Chooser(field_space(site, z), 0).choose(
                10, *known, np.ones(len(z), bool)
            )
        )
        found[f"refit {count}"] = seconds(
            lambda z=z, known=known: field_space(site, z).refit(*known)
        )
    return found


def speeds(root: Path, runs: Path) -> dict[str, float]:
    """Return the images a second of each model, from pixels and without the feature cache."""
    siglip = Probe(create_backbone(SIGLIP), 2).eval()
    models = {
        "siglip": new_model(siglip, ("a", "b"), Decoding(size=224)),
        "default": PAIRS[0].model("default", root, runs),
    }

    def rival(model: anyshift.Model) -> Callable[[], Any]:
        predictor, rng = Predictor(model, cache=False), np.random.default_rng(0)
        shape = BATCH_SIZE, model.decoding.size, model.decoding.size, 3
        return lambda: predictor.step(rng.integers(256, size=shape, dtype=np.uint8))

    times = in_turns({name: rival(model) for name, model in models.items()}, 3)
    return {name: round(BATCH_SIZE / value, 1) for name, value in times.items()}


def rounding(root: Path, runs: Path) -> dict[str, float]:
    """Compare the default's answers in int8 with those of its rounded weights, as on a GPU."""
    model = PAIRS[0].model("default", root, runs)
    images = PAIRS[0].field(root, model)
    images = images.subset(content_order(images)[:ROUNDING_IMAGES])
    int8, graph = Predictor(model).predict(images).probabilities.numpy(), Pipeline(model)
    exported = np.concatenate(
        [graph.probabilities(images.pixels(x)) for x in even_batches(len(images), 8)]
    )
    gaps = np.abs(int8 - exported).max(1)
    found = {"images": len(images), "same": int((int8.argmax(1) == exported.argmax(1)).sum())}
    return found | {"mean": round(float(gaps.mean()), 3), "largest": round(float(gaps.max()), 3)}


def main() -> None:
    given = parser(__doc__).parse_args()
    for part in (training, busy_budget, field_work, speeds, rounding):
        if part.__name__ not in stored("auto_time"):
            store(
                "auto_time",
                part.__name__,
                found := part(given.root.absolute(), given.runs),
                given.runs,
            )
            print(found, flush=True)


if __name__ == "__main__":
    main()
