"""The sources and targets on which experiments/auto.py measures `--method auto`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from anyshift.data import Decoding, ImageSet, load_images
from anyshift.data.sampling import content_order
from anyshift.datasets import BENCHMARKS
from anyshift.datasets.sampling import sample

PACS = ("photo", "art_painting", "cartoon", "sketch")
PACS_SAMPLE = 250  # images of each target
SOURCE_LIMIT, RIVALS_TARGET_LIMIT = 1000, 500
LARGE = Decoding(size=224)

Load = Callable[[Decoding, int | None], ImageSet]


@dataclass(frozen=True)
class Pair:
    """A source and its targets. `auto` is scored on `limit` images of each, to save time."""

    source: Callable[[], Any]
    targets: dict[str, Load]
    limit: int | None
    rivals: dict[str, Any] = field(default_factory=dict)  # their settings, if they are run


def pacs_sample(root: Path, domain: str, decoding: Decoding, start: int, stop: int) -> ImageSet:
    """A slice of one fixed shuffle of a domain."""
    folder = root / "pacs" / domain
    order = content_order(load_images(folder, LARGE))
    return load_images(folder, decoding).subset(order[start:stop])


def pairs(root: Path) -> dict[str, Callable[[], Pair]]:
    corruptions = ("fog", "defocus_blur", "shot_noise", "jpeg_compression")  # one of each family
    return {
        "pacs-photo": partial(_pacs, root, "photo", False),
        "renamed-photo": partial(_pacs, root, "photo", True),
        "office10": partial(_benchmark, root, "office10", "amazon", 64, 100),
        "digits": partial(_benchmark, root, "digits", "mnist", 32, 200, keep_orientation=True),
        "bar": partial(_bar, root / "bar"),
        "dg-cifar": partial(_benchmark, root, "dg-cifar", None, 32, 50, targets=corruptions),
        "b-cifar": partial(_benchmark, root, "b-cifar", None, 32, 200),
    }


def _pacs(root: Path, domain: str, renamed: bool) -> Pair:
    def named(images: ImageSet) -> ImageSet:
        return images.replace(classes=[f"c{i}" for i in range(7)]) if renamed else images

    def target(name: str) -> Load:
        return lambda decoding, limit: named(pacs_sample(root, name, decoding, 0, PACS_SAMPLE))

    def source() -> Any:
        folder = root / "pacs" / domain
        return named(load_images(folder, LARGE)) if renamed else folder

    return Pair(source, {name: target(name) for name in PACS if name != domain}, PACS_SAMPLE)


def _files(path: Path) -> Load:
    return lambda decoding, limit: sample(load_images(path, decoding), limit)


def _bar(folder: Path) -> Pair:
    source = partial(_files(folder / "train.csv"), LARGE, SOURCE_LIMIT)
    return Pair(source, {"test": _files(folder / "test.csv")}, 200, {"size": 64, "epochs": 8})


def _benchmark(
    root: Path,
    name: str,
    source: str | None,
    size: int,
    limit: int,
    targets: tuple[str, ...] = (),
    **settings: Any,
) -> Pair:
    benchmark = BENCHMARKS[name](root)
    task = benchmark.task(source) if source else benchmark.tasks()[0]
    return Pair(
        partial(task.source, LARGE if size > 32 else Decoding(size=size), SOURCE_LIMIT),
        {target: partial(task.target, target) for target in targets or task.targets},
        limit,
        {"size": size, "epochs": 8, **settings},
    )
