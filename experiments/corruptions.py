"""Time generating DG-CIFAR's twelve test sets: `python experiments/corruptions.py`.

The time includes writing each set to an empty cache. Without `--data` the images are random
blocks of colour.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from anyshift.data import ImageSet
from anyshift.datasets.cifar10 import find_splits
from anyshift.datasets.cifar10_c import FAMILIES
from anyshift.transforms.corruptions import corrupt_set


def clean_images(count: int, data: Path | None) -> ImageSet:
    if data:
        test = find_splits(data)[1].native(None)
        return ImageSet.from_arrays(test.pixels(np.arange(count) % len(test)))
    coarse = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    return ImageSet.from_arrays(coarse.repeat(4, axis=1).repeat(4, axis=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--severity", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a data root that holds CIFAR-10")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSHIFT_CACHE"] = cache
        images = clean_images(arguments.images, arguments.data)
        total = 0.0
        for name in FAMILIES:
            started = time.perf_counter()
            corrupt_set(images, name, arguments.severity)
            seconds = time.perf_counter() - started
            total += seconds
            print(f"{name:<18}{seconds:6.1f} s")
    print(f"{len(FAMILIES)} x {len(images):,} images: {total:.1f} s on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
