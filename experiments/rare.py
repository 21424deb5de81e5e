"""Are rare classes still caught after an update? `python experiments/rare.py DATA_ROOT`.

One class is 95% of each field, and 50 images are chosen as the page of `label` chooses them.
Labelling is simulated by revealing a data set's own labels. The target's other images are scored.
"""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
from labelling import labelled, truth
from real_pairs import PAIRS, Direction, parser, store, stored

from anyshift.data import ImageSet, concatenate
from anyshift.data.sampling import random_order
from anyshift.field.update import updated_model
from anyshift.model.predictor import Predictor

SEEDS, LABELS, KNOWN_DEFECTS = range(40), 50, 10
COMMON_SHARE, IN_FIELD = 0.95, 0.7  # of the field, and of the common class's images
ROADS = Direction("roads", "rio_grande", "federal_district")
COMMON = {
    "blood": "neutrophil",
    "breast_ultrasound": "benign",
    "maize_leaves": "northern_leaf_blight",
    "solar_cells": "functional",
    "traffic_signs": "speed_limit",
    "aerial": "farmland",
    "steel": "scratch",
    "roads": "no_pothole",
}


def split(images: ImageSet, common: str, seed: int) -> list[ImageSet]:
    """Return a field, some more images of its rare classes, and all others to score."""
    order = random_order(len(images), seed, "rare")
    usual = images.labels[order] == images.classes.index(common)
    good, bad = order[usual], order[~usual]
    count = round(IN_FIELD * len(good))
    rare = round(count * (1 - COMMON_SHARE) / COMMON_SHARE)
    field, known = np.sort(np.r_[good[:count], bad[:rare]]), bad[rare : rare + KNOWN_DEFECTS]
    rest = np.setdiff1d(order, np.r_[field, known])
    return [images.subset(rows) for rows in (field, known, rest)]


def measure(pair: Direction, root: Path, runs: Path) -> dict[str, list[float]]:
    model = pair.model("default", root, runs)
    predictor = Predictor(model, device="cpu")
    images, found = pair.field(root, model), defaultdict(list)
    common = model.classes.index(COMMON[pair.dataset])
    for seed in SEEDS:
        field, known, test = split(images, COMMON[pair.dataset], seed)
        sheet = labelled(model, field, seed, (LABELS,), random=False)[LABELS]
        models = {
            "start": model,
            "labels": updated_model(predictor, field, sheet),
            "known defects": updated_model(predictor, field, concatenate([sheet, known])),
            "2%": updated_model(predictor, field, sheet, max_false_alarms=0.02),
            "10%": updated_model(predictor, field, sheet, max_false_alarms=0.1),
        }
        features, good = predictor.embed(test), truth(model, test) == common
        for name, updated in models.items():
            passed = updated.active_site.answer(features).labels.numpy() == common
            found[f"{name} passed"].append(100 * passed[good].mean())
            found[f"{name} caught"].append(100 - 100 * passed[~good].mean())
        found["rare in the field"].append(np.sum(truth(model, field) != common))
        found["rare labelled"].append(np.sum(truth(model, sheet) != common))
    return {key: [round(float(x), 1) for x in values] for key, values in found.items()}


def main() -> None:
    given = parser(__doc__).parse_args()
    logging.getLogger("anyshift.field.update").setLevel(logging.ERROR)  # the labels are always few
    for pair in [*PAIRS, ROADS]:
        if pair.dataset not in stored("rare"):
            result = measure(pair, given.root.absolute(), given.runs)
            store("rare", pair.dataset, result, given.runs)
            print(pair.dataset, {k: f"{np.mean(v):.1f}" for k, v in result.items()}, flush=True)


if __name__ == "__main__":
    main()
