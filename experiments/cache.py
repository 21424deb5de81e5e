"""How caching scales: `python experiments/cache.py [--count 200000] [--size 32]`.

Writes `count` small JPEG files to a temporary folder, a tenth first. Each step runs in a fresh
process, so its peak memory is its own. Needs Linux or macOS.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CLASSES = 10


def write_images(folder: Path, start: int, stop: int) -> None:
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(start)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
    for index in range(start, stop):
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((32, 32))
        image.save(folder / str(index % CLASSES) / f"{index}.jpg")


def measure(step: str, folder: Path, count: int, size: int) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    from anyshift.data import Decoding, load_images, split_validation

    started = time.perf_counter()  # after the imports, whose fixed cost would flatter the ratio
    images = load_images(folder, Decoding(size=size), role="train", strict=True)
    if len(images) != count:
        raise RuntimeError(f"read {len(images)} of {count} images")
    if step == "reopen and split":  # the search for duplicates reads every image
        split_validation(images, 0.1, seed=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200_000, help="images in the larger set")
    parser.add_argument("--size", type=int, default=32, help="side of the cached images")
    options = parser.parse_args()
    small, large = options.count // 10, options.count
    seconds = {}
    print(f"{'images':>8}  {'step':<18}{'seconds':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        for written, count in ((0, small), (small, large)):
            write_images(folder, written, count)
            os.environ["ANYSHIFT_CACHE"] = str(Path(scratch, f"cache-{count}"))
            for step in ("index and cache", "reopen", "reopen and split"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    took, peak = pool.submit(measure, step, folder, count, options.size).result()
                seconds[count, step] = took
                print(f"{count:>8}  {step:<18}{took:>8.1f}{peak:>9.0f}", flush=True)
    ratio = seconds[large, "index and cache"] / seconds[small, "index and cache"]
    print(f"Ten times the images took {ratio:.1f} times as long to index and cache.")


if __name__ == "__main__":
    main()
