"""How far can `estimate` be trusted without labels? `python experiments/estimates.py DATA_ROOT`.

Each case is a model and its target, whole or with one class made common. Models that have no rows
in results/estimates.json are measured. Without a data root, only the tables are made again.
"""

import argparse
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

import anyshift
from anyshift.core.files import read_json, write_text
from anyshift.core.seeds import derive_seed
from anyshift.data import load_images
from anyshift.evaluation.metrics import true_labels
from anyshift.field.estimate import WIDEST_USEFUL, evidence, observe
from anyshift.field.label_free import (
    CONSTANTS,
    Constants,
    Signals,
    expected,
    exposure,
    judge,
    noise,
    signals,
)
from anyshift.model.predictor import open_predictor
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results" / "estimates.json"
FITTED_LEVEL = 0.9
SKEWS = {"one class is 60%": 0.6, "one class is 95%": 0.95}
FEWEST_IMAGES = 32  # that the adapter needs
STEP = 0.05  # to which the stated shares are rounded
# Small networks, which are scored but never fitted to.
RESNETS = {"aerial": "rsscn7", "blood": "barcelona", "solar_cells": "monocrystalline"}
RESNET = {"method": "erm", "size": 64, "epochs": 5}

Row = dict[str, Any]


def fields(labels: np.ndarray, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the rows of the whole target, and of subsamples with each class in turn common."""
    rng = np.random.default_rng(derive_seed(name))
    yield "as it is", np.arange(len(labels))
    for label in np.unique(labels):
        own, others = (
            rng.permutation(np.flatnonzero(x)) for x in (labels == label, labels != label)
        )
        for field, share in SKEWS.items():
            few = others[: max(1, round(len(own) * (1 - share) / share))]
            rows = np.concatenate([own[: round(len(few) * share / (1 - share))], few])
            if len(rows) >= FEWEST_IMAGES:
                yield field, rows


def roughly(shares: np.ndarray) -> np.ndarray:
    """Return shares as a user states them: rounded, with the smallest left to share the rest."""
    stated = STEP * np.round(shares / STEP)
    rest = stated == 0
    stated[rest] = max(1 - stated.sum(), 0) / max(rest.sum(), 1)
    return stated / stated.sum()


def measure(root: Path, runs: Path, done: set[str]) -> Iterator[Row]:
    from real_pairs import DIRECTIONS, Direction

    roads = "rio_grande", "federal_district"
    directions = [*DIRECTIONS, Direction("roads", *roads), Direction("roads", *roads[::-1])]
    cases = [("default", x) for x in dict.fromkeys(directions)]
    cases += [("small-resnet", x) for x in DIRECTIONS if RESNETS.get(x.dataset) == x.source]
    for kind, (dataset, source, target) in cases:
        if (name := f"{kind}-{dataset}-{source}") in done:
            continue
        if not (runs / name / "model.json").exists():
            whole_frames = {"tile": 0} if dataset == "roads" else {}
            settings = whole_frames if kind == "default" else RESNET
            anyshift.train(root / dataset / source, runs / name, settings=settings)
        model = anyshift.load(runs / name)
        images = load_images(root / dataset / target, model.decoding)
        labels, plain = true_labels(images, model.classes), open_predictor(model, device="cpu")
        whole, features = observe(model, plain, images)
        for field, rows in fields(labels, name):
            shares = roughly(np.bincount(labels[rows], minlength=len(model.classes)) / len(rows))
            answered = {"none": whole.rows(rows)}
            if kind == "default":
                stated = dict(zip(model.classes, shares.tolist(), strict=True))
                adapted = open_predictor(model, "auto", stated, device="cpu")
                answered["auto"] = adapted.predict(images.subset(rows))
            for adapter, answers in answered.items():
                seen = evidence(model.active_site, features[rows], answers, shares)
                yield {
                    "dataset": dataset,
                    "kind": kind,
                    "model": name,
                    "field": field,
                    "adapter": adapter,
                    "accuracy": round(float(np.mean(seen.answers == labels[rows])), 4),
                    "signals": {
                        k: np.round(v, 4).tolist() for k, v in asdict(signals(seen)).items()
                    },
                }
        print(name, flush=True)


def without_shares(row: Row) -> Signals:
    return replace(Signals(**row["signals"]), bounds=None)


def weighted_quantile(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(weights[order].cumsum(), level * weights.sum())])


def equal_weights(rows: list[Row]) -> np.ndarray:
    """Give each data set's cases of each kind of field the same weight in all."""
    counts = Counter((row["dataset"], row["field"]) for row in rows)
    return np.array([1 / counts[row["dataset"], row["field"]] for row in rows])


def fit(rows: list[Row]) -> Constants:
    """The slope of least absolute error, then the least spread that covers `FITTED_LEVEL`.

    Both are fitted to the default models, without an adapter and without stated shares.
    """
    rows = [r for r in rows if (r["kind"], r["adapter"]) == ("default", "none")]
    rows = [r for r in rows if judge(without_shares(r)).accuracy is not None]
    weights = equal_weights(rows)
    seen, truth = list(map(without_shares, rows)), [row["accuracy"] for row in rows]

    def guesses(slope: float) -> np.ndarray:
        return np.array([expected(s, slope) for s in seen])

    slope = min(np.arange(50, 200) / 100, key=lambda k: weights @ abs(guesses(k) - truth))
    needed = [
        (abs(guess - true) - noise(s, guess)) / max(exposure(s, guess), 0.01)
        for s, guess, true in zip(seen, guesses(slope), truth, strict=True)
    ]
    spread = weighted_quantile(np.array(needed), weights, FITTED_LEVEL)
    return Constants(float(slope), round(max(spread, 0.0), 2))


def held_out(rows: list[Row]) -> Iterator[Row]:
    """Yield each way to call `estimate` on each row, with constants from the other data sets."""
    names = {row["dataset"] for row in rows}
    fitted = {name: fit([row for row in rows if row["dataset"] != name]) for name in names}
    for row in rows:
        constants, stated = fitted[row["dataset"]], Signals(**row["signals"])
        if row["adapter"] == "none":
            yield row | {"flags": "none", "verdict": judge(without_shares(row), constants)}
        flags = "--shares" if row["adapter"] == "none" else "--adapt auto --shares"
        yield row | {"flags": flags, "verdict": judge(stated, constants)}


def summary(rows: list[Row]) -> dict[str, float | None]:
    """In points. Errors, coverage and width are over the cases that were not declined."""

    def covered(row: Row) -> bool:
        return row["verdict"].low <= row["accuracy"] <= row["verdict"].high

    def useful(row: Row) -> bool:
        return row["verdict"].high - row["verdict"].low <= WIDEST_USEFUL

    told = [row for row in rows if row["verdict"].accuracy is not None]
    return {
        "cases": len(rows),
        "declined": points(rows, lambda row: row["verdict"].accuracy is None),
        "error": points(told, lambda row: abs(row["verdict"].accuracy - row["accuracy"])),
        "atc": points(told, lambda row: abs(row["signals"]["atc"] - row["accuracy"])),
        "covered": points(told, covered),
        "width": points(told, lambda row: row["verdict"].high - row["verdict"].low),
        "useful": points(rows, useful),
        "misleading": points(rows, lambda row: useful(row) and not covered(row)),
    }


def points(rows: list[Row], value: Callable[[Row], float]) -> float | None:
    """Return the mean in points, with each data set counted equally."""
    if not rows:
        return None
    return round(100 * float(np.average([value(r) for r in rows], weights=equal_weights(rows))), 1)


def grouped(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {
        name: [r for r in rows if r[key] == name] for name in dict.fromkeys(r[key] for r in rows)
    }


def tables(rows: list[Row]) -> dict[str, Any]:
    kinds = grouped(list(held_out(rows)), "kind")
    plain = [row for row in kinds["default"] if row["flags"] == "none"]
    return {
        "default": {
            flags: {field: summary(x) for field, x in grouped(part, "field").items()}
            for flags, part in grouped(kinds["default"], "flags").items()
        },
        "resnet": {k: summary(x) for k, x in grouped(kinds["small-resnet"], "flags").items()},
        "by data set": {name: summary(x) for name, x in grouped(plain, "dataset").items()},
    }


def save(summaries: dict[str, Any], rows: list[Row]) -> None:
    """As JSON with a row to a line."""
    lines = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    text = json.dumps({"format": 1, **summaries, "rows": None}, indent=2)
    write_text(RESULTS, text.replace('"rows": null', f'"rows": [\n{lines}\n  ]') + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, metavar="DATA_ROOT")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="folder for the models")
    given = parser.parse_args()
    logging.disable(logging.INFO)
    stored = read_json(RESULTS) if RESULTS.exists() else {"rows": []}
    rows = stored["rows"]
    if given.root:
        rows += measure(given.root, given.runs, {row["model"] for row in rows})
        stored["provenance"] = provenance("cpu")
    constants = fit(rows)
    summaries = {"constants": asdict(constants), "tables": tables(rows)}
    save(summaries | {"provenance": stored["provenance"]}, rows)
    print(f"Fitted on all data sets: {constants}. Shipped: {CONSTANTS}.")
    return int(constants != CONSTANTS)


if __name__ == "__main__":
    sys.exit(main())
