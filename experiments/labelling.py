"""What do a few field labels buy? `python experiments/labelling.py DATA_ROOT`.

Labelling is simulated by revealing a data set's own labels. Each target is split at random, 60% to
label from and 40% to score. DATA_ROOT/unknown has further classes for steel and aerial.
"""

import logging
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from real_pairs import PAIRS, Direction, parser, store, stored
from sklearn.metrics import roc_auc_score

from anyshift import Model, UserError
from anyshift.data import ImageSet, concatenate, load_images, match_classes
from anyshift.data.sampling import random_order
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.field.choose import FIRST_ROUND, ROUND
from anyshift.field.guarantees import Field, fit_rule
from anyshift.field.labels import Labels
from anyshift.field.sheet import Sheet
from anyshift.field.update import updated_model
from anyshift.labelling.session import Answer, Session
from anyshift.model.predictor import Predictor
from anyshift.model.rows import image_ids
from anyshift.model.site import Answers

SEEDS, COUNTS = range(5), (20, 30, 40, 50, 75, 100)
DRAWS, SAMPLE = 200, 100
MAX_NOVELTY = 0.99
GUARANTEES = {
    "error 5%": (0.05, None),
    "error 20%": (0.2, None),
    "recall 80%": (None, 0.8),
    "both": (0.2, 0.8),
}


def halves(images: ImageSet, seed: int) -> tuple[ImageSet, ImageSet]:
    order, cut = random_order(len(images), seed, "halves"), round(0.6 * len(images))
    return images.subset(order[:cut]), images.subset(order[cut:])


def answers(predictor: Predictor, model: Model, images: ImageSet) -> Answers:
    """Return the answers of a model that shares the predictor's encoders."""
    return model.active_site.answer(predictor.embed(images))


def truth(model: Model, images: ImageSet) -> np.ndarray:
    """Return each image's class among the model's, where the others get numbers of their own."""
    known = match_classes(images.classes, model.classes)
    return np.where(known >= 0, known, -1 - np.arange(len(known)))[images.labels]


def score(predictor: Predictor, model: Model, images: ImageSet) -> float:
    return 100 * balanced_accuracy(
        answers(predictor, model, images).labels.numpy(), truth(model, images)
    )


def labelled(
    model: Model, pool: ImageSet, seed: int, counts: tuple[int, ...], random: bool
) -> dict[int, ImageSet]:
    """Return the labelled images at each of `counts`, in the rounds of the page of `label`."""
    rows, sheets = dict(zip(pool.paths, range(len(pool)), strict=True)), {}
    blind, ids = pool.replace(labels=np.full(len(pool), -1), classes=()), image_ids(pool)
    with tempfile.TemporaryDirectory() as folder:
        sheet = Sheet(Path(folder, "labels.csv"))
        session = Session(model, [blind], sheet, {}, seed, "cpu", strict=True)
        for count in range(FIRST_ROUND, max(counts) + 1, ROUND):
            for row in map(rows.__getitem__, session.add(count - len(sheet), random)):
                session.answer([Answer(id=int(ids[row]), label=pool.classes[pool.labels[row]])])
            if count in counts:
                sheets[count] = pool.subset([rows[path] for path in sheet.column("path")])
    return sheets


def frames(size: int) -> ImageSet:
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    return ImageSet.from_arrays(np.stack([0 * noise, 0 * noise + 255, noise]))


def guarantees(predictor: Predictor, model: Model, images: ImageSet) -> dict[str, Any]:
    """Count the samples that give a rule, and those whose rule breaks its promise on all images."""
    table, labels, results = (
        answers(predictor, model, images).probabilities,
        truth(model, images),
        {},
    )
    common = int(np.bincount(labels[labels >= 0]).argmax())
    for name, (error, recall) in GUARANTEES.items():
        recalls, broken, coverage = (
            {} if recall is None else {model.classes[common]: recall},
            [],
            [],
        )
        for draw in range(DRAWS):
            rows = np.random.default_rng(draw).integers(len(labels), size=SAMPLE)
            sample = Labels(rows, labels[rows], np.arange(SAMPLE), np.ones(SAMPLE, bool))
            field = Field(model.classes, table.numpy(), sample, np.arange(len(labels)))
            try:
                rule = fit_rule(field, error, recalls)
            except UserError:
                continue
            given, withheld = (x.numpy() for x in rule.apply(model.classes, table, None))
            wrong = (given != labels) & ~withheld
            errs = error is not None and wrong.sum() > error * (~withheld).sum()
            broken.append(
                errs or (recall is not None and wrong[labels == common].mean() > 1 - recall)
            )
            coverage.append(1 - withheld.mean())
        answered = round(100 * float(np.mean(coverage)), 1) if coverage else None
        results[name] = {
            "draws": DRAWS,
            "rules": len(broken),
            "broken": int(sum(broken)),
            "answered": answered,
        }
    return results


def measure(pair: Direction, root: Path, runs: Path) -> dict[str, Any]:
    model = pair.model("default", root, runs)
    predictor = Predictor(model, device="cpu")
    images, found = pair.field(root, model), defaultdict(list)
    others = [
        other.field(root, model).subset(slice(None, None, 20)) for other in PAIRS if other != pair
    ]
    unknown = root / "unknown" / pair.dataset
    strangers = load_images(unknown, model.decoding) if unknown.exists() else None
    for seed in SEEDS:
        pool, test = halves(images, seed)
        found["start"].append(score(predictor, model, test))
        models = {}
        for way in ("random", "chosen"):
            for count, sheet in labelled(model, pool, seed, COUNTS, way == "random").items():
                models[f"{count} {way}"] = updated_model(predictor, pool, sheet)
        for name, updated in models.items():
            found[name].append(score(predictor, updated, test))
        with_50 = models["50 chosen"]
        own = answers(predictor, with_50, test).novelty.numpy()
        rejected = {
            "own": test,
            "frames": frames(model.decoding.size),
            "others": concatenate(others),
        }
        for name, part in rejected.items():
            found[f"rejected {name}"].append(
                100
                * float((answers(predictor, with_50, part).novelty > MAX_NOVELTY).float().mean())
            )
        if strangers:
            theirs = answers(predictor, with_50, strangers).novelty.numpy()
            found["auroc"].append(
                100 * roc_auc_score(np.arange(len(own) + len(theirs)) >= len(own), [*own, *theirs])
            )
            pool, mixed = halves(concatenate([images, strangers]), seed)
            sheet = labelled(model, pool, seed, (50,), False)[50]
            updated = updated_model(predictor, pool, sheet)
            found["all classes"].append(score(predictor, updated, mixed))
    rounded = {key: [round(x, 1) for x in values] for key, values in found.items()}
    field = concatenate([test, strangers.subset(slice(None, None, 10))]) if strangers else test
    return rounded | {"guarantees": guarantees(predictor, with_50, field)}


def main() -> None:
    given = parser(__doc__).parse_args()
    logging.getLogger("anyshift.field.update").setLevel(logging.ERROR)  # the labels are always few
    for pair in PAIRS:
        if pair.dataset not in stored("labelling"):
            result = measure(pair, given.root.absolute(), given.runs)
            store("labelling", pair.dataset, result, given.runs)
            print(
                pair.dataset,
                {k: round(np.mean(v), 1) for k, v in result.items() if k != "guarantees"},
                flush=True,
            )


if __name__ == "__main__":
    main()
