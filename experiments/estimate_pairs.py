"""The pairs of model and target on which `estimates.py` scores, and what is seen of each."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from real_pairs import DIRECTIONS, Direction

import anyshift
from anyshift.data import Decoding, ImageSet, load_images
from anyshift.data.sampling import content_order
from anyshift.datasets import BENCHMARKS
from anyshift.evaluation.metrics import true_labels
from anyshift.field.estimate import observe
from anyshift.field.label_free import Evidence
from anyshift.model.model import open_predictor
from anyshift.training.calibrating import calibrated
from anyshift.training.source import training_split

Load = Callable[[Path, Decoding], ImageSet]

IMAGES = 250  # a target, for the ResNets
SIGLIP, DINOV2 = "google/siglip-base-patch16-224", "facebook/dinov2-small"
PACS = ("photo", "art_painting", "cartoon", "sketch")
# Images of each domain, as source and as target. The encoders are slow on a CPU.
PROBED = {
    ("siglip", "pacs"): dict.fromkeys(PACS, 250),
    ("siglip", "blood"): {"barcelona": 160, "bccd": 160},
    ("siglip", "office10"): {"amazon": 100, "webcam": 90},
    ("siglip", "digits"): {"mnist": 100, "usps": 70},
    ("dinov2", "pacs"): dict.fromkeys(PACS, 200),
    ("dinov2", "blood"): {"barcelona": 240, "bccd": 348},
    ("dinov2", "office10"): {"amazon": 140, "webcam": 120},
    ("dinov2", "digits"): {"mnist": 140, "usps": 120},
}


@dataclass(frozen=True)
class Case:
    dataset: str
    name: str  # of its run folder
    kind: str  # of model
    settings: dict[str, Any]
    adapter: str  # scored beside `none`
    source: Load
    targets: dict[str, Load]
    direction: Direction | None = None  # which makes the model, if it is one of the real pairs


@dataclass(frozen=True)
class Pair:
    case: Case
    target: str
    adapter: str
    evidence: Evidence
    labels: np.ndarray


def files(path: str, limit: int | None, root: Path, decoding: Decoding) -> ImageSet:
    images = load_images(root / path, decoding, role="train")
    return images if limit is None else images.subset(content_order(images)[:limit])


def cifar(name: str, part: str | None, root: Path, decoding: Decoding, **options: Any) -> ImageSet:
    (task,) = BENCHMARKS[name](root, options).tasks()
    return task.target(part, decoding, IMAGES) if part else task.source(decoding, 5000)


def cases() -> Iterator[Case]:
    for (kind, dataset), sizes in PROBED.items():
        loads = {name: partial(files, f"{dataset}/{name}", n) for name, n in sizes.items()}
        backbone = SIGLIP if kind == "siglip" else DINOV2
        settings = {"method": "probe", "backbone": backbone, "validation": 0.3}
        for source, load in loads.items():
            others = {name: other for name, other in loads.items() if name != source}
            yield Case(dataset, f"{dataset}-{source}-{kind}", kind, settings, "none", load, others)
    for direction, kind in itertools.product(DIRECTIONS, ("default", "resnet")):
        name, source, target = direction
        load, targets = (partial(files, f"{name}/{x}", None) for x in (source, target))
        yield Case(
            name, f"{kind}-{direction.name}", kind, {}, "auto", load, {target: targets}, direction
        )
    for method in ("erm", "l2gp"):
        yield resnet("pacs", "photo", PACS[1:], method=method)
    yield resnet("blood", "barcelona", ["bccd"])
    yield resnet("bar", "train.csv", ["test.csv"])
    yield resnet("office10", "webcam", ["amazon", "dslr"], 295, validation=0.2)
    for source, target in [("mnist", "usps"), ("usps", "mnist")]:
        yield resnet("digits", source, [target], 1000, size=32, epochs=4, validation=0.2)
    small = {"method": "erm", "size": 32, "epochs": 8}
    targets = {"clean": partial(cifar, "cifar10", "test")}
    for name in ("fog", "snow", "defocus_blur", "shot_noise", "impulse_noise", "jpeg_compression"):
        targets[name] = partial(cifar, "dg-cifar", name, images="generated")
    source = partial(cifar, "dg-cifar", None)
    yield Case("cifar10", "dg-cifar-erm", "resnet", small, "ttbn", source, targets)
    source, unbiased = (partial(cifar, "b-cifar", part) for part in (None, "test"))
    yield Case("cifar10", "b-cifar-erm", "resnet", small, "ttbn", source, {"unbiased": unbiased})


def resnet(dataset: str, source: str, targets: Any, limit: int | None = None, **given: Any) -> Case:
    settings = {"method": "erm", "size": 64, "epochs": 8} | given
    name = f"{dataset}-{Path(source).stem}-{settings['method']}"
    loads = {Path(one).stem: partial(files, f"{dataset}/{one}", IMAGES) for one in targets}
    load = partial(files, f"{dataset}/{source}", limit)
    return Case(dataset, name, "resnet", settings, "ttbn", load, loads)


def pairs(case: Case, root: Path, runs: Path) -> Iterator[Pair]:
    """Trains the model unless `runs` has it, and keeps what it sees there as arrays."""
    model = None
    for target, load in case.targets.items():
        file = runs / "seen" / f"{case.name}.{target}.{case.adapter}.npz"
        if not file.exists():
            model = model or trained(case, root, runs / case.name)
            images = load(root, model.decoding)
            _, seen = observe(model, open_predictor(model, case.adapter, None, "cpu"), images)
            file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(file, labels=true_labels(images, model.classes), **vars(seen))
        arrays = dict(np.load(file))
        labels = arrays.pop("labels")
        seen = Evidence(**arrays)
        yield Pair(case, target, "none", replace(seen, probabilities=seen.unadapted), labels)
        # An adapter that changes no answer would count the same pair twice.
        if (seen.probabilities.argmax(1) != seen.unadapted.argmax(1)).any():
            yield Pair(case, target, case.adapter, seen, labels)


def trained(case: Case, root: Path, run: Path) -> anyshift.Model:
    if case.direction:
        return case.direction.model(case.kind, root, run.parent)
    source = partial(case.source, root, Decoding(size=case.settings.get("size", 224)))
    if not (run / "model.json").exists():
        return anyshift.train(source(), run, settings=case.settings, device="cpu")
    model = anyshift.load(run)
    if model.classifier.reference is not None:
        return model
    if (split := training_split(model, source())) is None:
        raise SystemExit(f"{run} was trained on other images than {case.name} names.")
    return calibrated(model, split[1])
