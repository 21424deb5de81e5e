"""What anyshift adds to a model's own time: `python experiments/latency.py RUN DATA_ROOT`.

RUN is the default model, from `anyshift train DATA_ROOT/blood/barcelona --out RUN`. Run this on an
idle machine. Rivals take turns, each gets its median time, and no single image is ever in a cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from speed import RESULTS, in_turns

import anyshift
from anyshift.core.files import write_json
from anyshift.data import decode
from anyshift.encoders.embed import Embedder
from anyshift.studies.provenance import provenance

ROUNDS = 24
CACHED_IMAGES = 300


def one_image(run: Path, files: list[Path]) -> dict[str, float]:
    """Return the seconds for one image, by each way of asking."""
    model, unseen = anyshift.load(run), iter(files)
    pixels = np.stack([decode(files[0], model.decoding)])
    embedder = Embedder(model.classifier)  # in int8, as the model runs
    command = [sys.executable, "-m", "anyshift", "serve", run, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr or () if "Serving on" in line).split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:

                def post(route: str) -> None:
                    client.post(route, content=next(unseen).read_bytes()).raise_for_status()

                rivals = {
                    "forward": lambda: embedder.of_pixels(pixels),
                    "picture": lambda: model.predict(Image.open(next(unseen)), device="cpu"),
                    "file": lambda: model.predict(next(unseen), device="cpu"),
                    "request": partial(post, "/predict"),
                    "stream": partial(post, "/predict?stream=camera"),
                }
                # The first call after another process's turn is slower, so it is not the one timed.
                turns = {f"{name}{x}": work for name, work in rivals.items() for x in ("?", "")}
                seconds = in_turns(turns, ROUNDS)
                return {name: seconds[name] for name in rivals}
        finally:
            server.terminate()


def whole_command(run: Path, files: list[Path], folder: Path) -> dict[str, float]:
    """Return the seconds for `predict` on cached images, whose warm-up fills the caches."""
    (field := folder / "field").mkdir()
    for number, file in enumerate(files):
        shutil.copy(file, field / f"{number}{file.suffix}")
    commands = {
        "import": ["-c", "import torch, timm"],
        "predict": ["-m", "anyshift", "predict", run, field, "--out", folder / "predictions.csv"],
    }
    start = partial(subprocess.run, check=True, capture_output=True)
    return in_turns(
        {k: partial(start, [sys.executable, *words]) for k, words in commands.items()}, 3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("root", type=Path)
    given = parser.parse_args()
    files = sorted((given.root / "pacs" / "art_painting").glob("*/*"))[::6]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANYSHIFT_CACHE"] = folder
        seconds = one_image(given.run, files)
        seconds |= whole_command(given.run, files[:CACHED_IMAGES], Path(folder))
    results = {name: round(value, 4) for name, value in seconds.items()}
    write_json(RESULTS / "latency.json", results | {"provenance": provenance("cpu")})
    print(results)


if __name__ == "__main__":
    main()
