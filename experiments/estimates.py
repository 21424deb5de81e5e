"""How far can `anyshift estimate` be trusted? `python experiments/estimates.py DATA_ROOT RUNS`.

DATA_ROOT holds the real pairs, pacs, office10, digits, bar and cifar10. Models that have no rows in
results/estimates.json are measured, and trained in RUNS if it lacks them. Without arguments, only
the tables are made again.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshift.core.files import read_json, write_text
from anyshift.core.seeds import derive_seed
from anyshift.field.label_free import (
    CONSTANTS,
    FEWEST_IMAGES,
    Constants,
    Evidence,
    Signals,
    expected,
    exposure,
    judge,
    noise,
    signals,
)
from anyshift.heads.neighbours import nearest, unit

if TYPE_CHECKING:
    from estimate_pairs import Pair

RESULTS = Path(__file__).parent / "results" / "estimates.json"
# No estimator can see a broken shortcut, so these are scored but never fitted to.
SHORTCUTS = ("bar-train-erm", "b-cifar-erm")
FITTED_LEVEL = 0.9
AS_IT_IS = "as it is"

Row = dict[str, Any]


def rivals(seen: Evidence, s: Signals) -> dict[str, float]:
    """Other estimates of the accuracy, with no fitted constant."""
    answers, labels = seen.probabilities.argmax(1), seen.source_labels
    confidence = seen.probabilities.max(1).mean()
    drop = seen.source_probabilities.max(1).mean() - confidence
    source, features = (unit(x - x.mean(0)) for x in (seen.source_features, seen.features))
    classes = np.unique(labels)
    means = unit(np.stack([source[labels == label].mean(0) for label in classes]))
    return {
        "source accuracy": s.source_accuracy,
        "mean confidence": confidence,
        "difference of confidences": np.clip(s.source_accuracy - drop, 0, 1),
        "ATC": s.atc,
        "agreement with the unadapted model": np.mean(seen.unadapted.argmax(1) == answers),
        "agreement with the nearest neighbour": np.mean(
            labels[nearest(features, source)[0]] == answers
        ),
        "agreement with the nearest class mean": np.mean(
            classes[nearest(features, means)[0]] == answers
        ),
        "agreement with the clusters": s.agreement,
        "mean of ATC and the clusters": (s.atc + s.agreement) / 2,
    }


def variants(pair: "Pair") -> Iterator[tuple[str, Evidence, np.ndarray]]:
    """The pair itself, then other situations that can be made from its arrays."""
    seen, labels = pair.evidence, pair.labels
    yield AS_IT_IS, seen, labels
    if pair.adapter != "none" or pair.case.name in SHORTCUTS:
        return
    count = seen.probabilities.shape[1]
    rng = np.random.default_rng(derive_seed(pair.case.name, pair.target))
    common = {
        "half of the classes are rare": np.isin(labels, rng.permutation(count)[: count // 2]),
        "one class is most of the field": labels == np.bincount(labels).argmax(),
    }
    for name, kept in common.items():
        kept = kept | (rng.random(len(labels)) < 0.05)
        answers = seen.unadapted[kept]
        part = replace(seen, features=seen.features[kept], unadapted=answers, probabilities=answers)
        yield name, part, labels[kept]
    merge = np.eye(2)[np.arange(count) % 2]
    source = seen.source_features, seen.source_labels % 2, seen.source_probabilities @ merge
    answers = seen.unadapted @ merge
    yield "classes merged into two", Evidence(*source, seen.features, answers, answers), labels % 2
    if pair.target == next(iter(pair.case.targets)):
        ours, theirs = np.array_split(rng.permutation(len(seen.source_labels)), 2)
        features, truth, answers = (
            seen.source_features,
            seen.source_labels,
            seen.source_probabilities,
        )
        halves = features[ours], truth[ours], answers[ours], features[theirs]
        yield "no shift", Evidence(*halves, answers[theirs], answers[theirs]), truth[theirs]


def measure(root: Path, runs: Path, done: set[str]) -> Iterator[Row]:
    from estimate_pairs import cases, pairs

    wanted = (case for case in cases() if case.name not in done)
    for pair in (pair for case in wanted for pair in pairs(case, root, runs)):
        for variant, seen, labels in variants(pair):
            if len(labels) >= FEWEST_IMAGES:
                s = signals(seen)
                yield {
                    "dataset": pair.case.dataset,
                    "kind": pair.case.kind,
                    "model": pair.case.name,
                    "target": pair.target,
                    "adapter": pair.adapter,
                    "variant": variant,
                    "accuracy": round(float(np.mean(seen.probabilities.argmax(1) == labels)), 4),
                    "signals": {key: round(value, 4) for key, value in asdict(s).items()},
                    "rivals": {k: round(float(v), 4) for k, v in rivals(seen, s).items()}
                    if variant == AS_IT_IS
                    else {},
                }


def weighted_quantile(values: np.ndarray, weights: np.ndarray, level: float) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(weights[order].cumsum(), level * weights.sum())])


def equal_weights(rows: list[Row]) -> np.ndarray:
    counts = Counter(row["dataset"] for row in rows)
    return np.array([1 / counts[row["dataset"]] for row in rows])


def fit(rows: list[Row]) -> Constants:
    """The slope of least absolute error, then the least spread that covers `FITTED_LEVEL`.

    Each data set counts equally.
    """
    rows = [r for r in rows if r["variant"] == AS_IT_IS and r["model"] not in SHORTCUTS]
    rows = [r for r in rows if judge(Signals(**r["signals"])).accuracy is not None]
    weights = equal_weights(rows)
    seen, truth = [Signals(**row["signals"]) for row in rows], [row["accuracy"] for row in rows]

    def guesses(slope: float) -> np.ndarray:
        return np.array([expected(s, slope) for s in seen])

    slope = min(np.arange(50, 200) / 100, key=lambda k: weights @ abs(guesses(k) - truth))
    needed = [
        (abs(guess - true) - noise(s, guess)) / max(exposure(s, guess), 0.01)
        for s, guess, true in zip(seen, guesses(slope), truth, strict=True)
    ]
    spread = weighted_quantile(np.array(needed), weights, FITTED_LEVEL)
    return Constants(float(slope), round(max(spread, 0.0), 2))


def held_out(rows: list[Row]) -> list[Row]:
    """Each row with its verdict, from constants fitted on the other data sets."""
    names = {row["dataset"] for row in rows}
    fitted = {name: fit([row for row in rows if row["dataset"] != name]) for name in names}
    return [r | {"verdict": judge(Signals(**r["signals"]), fitted[r["dataset"]])} for r in rows]


def summary(rows: list[Row]) -> dict[str, float | None]:
    """In points. Error, coverage and width are over the pairs that were not declined."""
    told = [row for row in rows if row["verdict"].accuracy is not None]
    return {
        "pairs": len(rows),
        "declined": points(rows, lambda row: row["verdict"].accuracy is None),
        "error": points(told, lambda row: abs(row["verdict"].accuracy - row["accuracy"])),
        "covered": points(told, lambda r: r["verdict"].low <= r["accuracy"] <= r["verdict"].high),
        "width": points(told, lambda row: row["verdict"].high - row["verdict"].low),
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


def compare(rows: list[Row]) -> dict[str, dict[str, float | None]]:
    """Mean errors on the pairs that `estimate` answers."""
    rows = [row for row in rows if row["verdict"].accuracy is not None]

    def errors(guess: Callable[[Row], float]) -> dict[str, float | None]:
        parts = {"all": rows} | grouped(rows, "kind")
        return {k: points(x, lambda r: abs(guess(r) - r["accuracy"])) for k, x in parts.items()}

    table = {name: errors(lambda row, name=name: row["rivals"][name]) for name in rows[0]["rivals"]}
    return table | {"estimate": errors(lambda row: row["verdict"].accuracy)}


def tables(rows: list[Row]) -> dict[str, dict[str, Any]]:
    variants = grouped(held_out(rows), "variant")
    real = variants.pop(AS_IT_IS)
    groups = {"all": real} | grouped(real, "dataset") | grouped(real, "kind")
    return {
        "pairs of": {name: summary(part) for name, part in groups.items()},
        "estimator": compare(real),
        "situation": {name: summary(part) for name, part in variants.items()},
    }


def save(summaries: dict[str, Any], rows: list[Row]) -> None:
    """As JSON with a row to a line."""
    lines = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    text = json.dumps({"format": 1, **summaries, "rows": None}, indent=2)
    write_text(RESULTS, text.replace('"rows": null', f'"rows": [\n{lines}\n  ]') + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="DATA_ROOT RUNS")
    folders = parser.parse_args().folders
    if len(folders) not in (0, 2):
        parser.error("name both folders, or neither")
    rows = read_json(RESULTS)["rows"] if RESULTS.exists() else []
    if folders:
        rows += measure(*folders, {row["model"] for row in rows})
    constants, found = fit(rows), tables(rows)
    save({"constants": asdict(constants), "tables": found}, rows)
    for title, table in found.items():
        header = list(next(iter(table.values())))
        print(f"\n| {' | '.join([title, *header])} |\n|{'---|' * (len(header) + 1)}")
        for name, cells in table.items():
            print(f"| {' | '.join(map(str, [name, *cells.values()]))} |")
    print(f"\nFitted on all data sets: {constants}. Shipped: {CONSTANTS}.")
    return int(constants != CONSTANTS)


if __name__ == "__main__":
    sys.exit(main())
