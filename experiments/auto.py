"""How good is the default? `python experiments/auto.py DATA_ROOT [RUN ...]`.

A run is PAIR:METHOD, such as `pacs-photo:auto` or `bar:erm`. Without any, all that
have no result yet are made. The adapter `auto` is told each target's class shares, to the nearest
5%.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np
from auto_sets import RIVALS_TARGET_LIMIT, Pair, pairs
from filelock import FileLock

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.data import ImageSet
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results" / "auto.json"
ADAPTERS = {"auto": ("auto", "none"), "erm": ("ttbn",)}


def stated_shares(model: anyshift.Model, images: ImageSet) -> dict[str, float]:
    """Return the target's own class shares to the nearest 5%, as a user might state them."""
    names = np.array(images.classes)[images.labels]
    return {name: round(20 * float(np.mean(names == name))) / 20 for name in model.classes}


def answers(model: anyshift.Model, images: ImageSet, adapter: str) -> dict[str, bool]:
    shares = stated_shares(model, images) if adapter == "auto" else None
    unlabelled = images.replace(labels=np.full(len(images), -1))
    rows = anyshift.predict(model, unlabelled, adapt=adapter, shares=shares)
    truth = dict(zip(images.paths, images.labels, strict=True))
    return {row.path: row.label == images.classes[truth[row.path]] for row in rows}


def score(right: dict[str, bool], images: ImageSet) -> dict[str, Any]:
    hits = np.array([right[path] for path in images.paths])
    recalls = [hits[images.labels == label].mean() for label in np.unique(images.labels)]
    return {"right": "".join("01"[int(hit)] for hit in hits), "balanced": float(np.mean(recalls))}


def measure(pair: Pair, method: str, out: Path) -> dict[str, Any]:
    settings = {} if method == "auto" else {"method": method, **pair.rivals}
    model = anyshift.train(pair.source(), out, settings=settings)
    scores: dict[str, Any] = {}
    for adapter in ADAPTERS[method]:
        for name, load in pair.targets.items():
            scored = load(model.decoding, pair.limit)
            # A rival's adapter sees more images than are scored, which TTBN needs to settle.
            seen = scored if method == "auto" else load(model.decoding, RIVALS_TARGET_LIMIT)
            scores.setdefault(adapter, {})[name] = score(answers(model, seen, adapter), scored)
    kept = ("method", "backbone", "size", "epochs", "probe")
    return {
        "settings": {k: v for k, v in model.info["settings"].items() if k in kept},
        "training_images": model.info["data"]["training_images"],
        "encoders": model.info.get("encoders"),
        "plan": model.info.get("auto"),
        "scores": scores,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("names", nargs="*", metavar="RUN")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="folder for the models")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("anyshift").setLevel(logging.INFO)

    def stored() -> dict[str, Any]:
        return read_json(given.results) if given.results.exists() else {}

    known = pairs(given.root)
    names = given.names
    if not names:
        names = [f"{n}:{m}" for n in known for m in ADAPTERS if m == "auto" or known[n]().rivals]
        names = [name for name in names if name not in stored()]
    for name in names:
        pair, _, method = name.partition(":")
        result = measure(known[pair](), method, given.runs / f"{pair}-{method}")
        result |= {"provenance": provenance("auto")}
        with FileLock(given.runs / ".results.lock"):
            write_json(given.results, dict(sorted((stored() | {name: result}).items())))
        for adapter, targets in result["scores"].items():
            shares = {
                t: round(s["right"].count("1") / len(s["right"]), 3) for t, s in targets.items()
            }
            print(name, adapter, shares, flush=True)


if __name__ == "__main__":
    main()
