"""Is the server right, and its memory flat, under load? `python experiments/serving.py [RUN]`.

Starts `anyshift serve` on loopback, on RUN or on a tiny model that it trains. A tenth of the
clients send bad requests. Half of the others adapt streams of their own. Every answer is compared
with the library's, and the server's counters and log with the clients' own counts. The exit code is
1 if any of those differ, or if memory grows. Linux only.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import anyshift
from anyshift.core.files import write_json
from anyshift.data import decode
from anyshift.model.predictor import open_predictor
from anyshift.studies.provenance import provenance
from anyshift.testing import stripes

RESULTS = Path(__file__).parent / "results" / "serving.json"
TURNS, FILES = 3, 4  # requests before a stream is reset, and files in each
MIN_CONFIDENCE = 0.6  # so that some answers are withheld
TOLERANCE = 1e-3  # of a probability
MOST_GROWTH = 0.02  # of resident memory, from the second quarter of the run to the last

Script = list[tuple[list[bytes], np.ndarray]]  # each request's files, and their probabilities


def pictures(client: int) -> list[bytes]:
    """Non-square blends of two classes with the client's own tint, so that no two answers agree."""
    rng = np.random.default_rng(client)
    pixels = stripes(TURNS * FILES, seed=client).pixels(slice(None))
    blends = (0.55 * pixels + 0.45 * np.roll(pixels, 1, axis=0)) * rng.uniform(0.5, 1, 3)
    files = []
    for blend, kind in zip(blends.astype(np.uint8), itertools.cycle(["JPEG", "PNG"])):
        Image.fromarray(blend).resize(rng.integers(40, 200, 2).tolist()).save(
            file := io.BytesIO(), kind
        )
        files.append(file.getvalue())
    return files


def script(model: anyshift.Model, adapt: str, client: int) -> Script:
    adapter = open_predictor(
        model, adapt, "even" if adapt == "auto" else None, device="cpu"
    ).adapter
    files, turns = pictures(client), []
    for start in range(0, len(files), FILES):
        part = files[start : start + FILES]
        x = model.classifier.prepare(np.stack([decode(file, model.decoding) for file in part]))
        turns.append((part, torch.softmax(adapter.predict(x) / model.temperature, 1).numpy()))
    return turns


@contextlib.contextmanager
def server(run: Path, adapt: str, folder: str) -> Iterator[tuple[str, int]]:
    flags = ["--port=0", f"--adapt={adapt}", "--device=cpu", "--max-body-mb=1"]
    flags += [f"--log={folder}/log.jsonl", f"--state={folder}/state", f"--collect={folder}/review"]
    flags += [f"--min-confidence={MIN_CONFIDENCE}"] + ["--shares=even"] * (adapt == "auto")
    command = [sys.executable, "-m", "anyshift", "serve", str(run), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stderr:
                if found := re.match(r"Serving on (\S+)", line):
                    yield found[1], child.pid
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The server did not start.")
        finally:
            child.terminate()
            print(child.stderr.read(), end="", file=sys.stderr)


class Load:
    def __init__(self, url: str, seconds: float, pause: float) -> None:
        self.url, self.pause, self.end = url, pause, time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.seen: Counter[tuple[str, ...]] = Counter()  # named as the server's counters are

    def connect(self) -> httpx.AsyncClient:
        options = {"timeout": 120, "trust_env": False, "event_hooks": {"response": [self.note]}}
        return httpx.AsyncClient(base_url=self.url, verify=False, **options)

    async def note(self, response: httpx.Response) -> None:
        route = "/predict" if response.request.method == "POST" else "/streams/{name}"
        self.seen["requests", route, str(response.status_code)] += 1
        if response.status_code == 200:
            for row in json.loads(await response.aread())["predictions"]:
                self.seen[("abstentions",) if row["abstained"] else ("answers", row["label"])] += 1
        elif response.status_code == 415:
            self.seen["unreadable_files",] += 1

    async def good(self, turns: Script, stream: str | None) -> None:
        async with self.connect() as client:
            while time.monotonic() < self.end:
                for files, expected in turns:
                    response = await client.post(
                        "/predict",
                        params={"stream": stream} if stream else {},
                        files=[("images", file) for file in files],
                    )
                    self.counts["right" if is_right(response, expected) else "wrong"] += 1
                    await asyncio.sleep(self.pause)
                if stream:
                    (await client.delete(f"/streams/{stream}")).raise_for_status()

    async def bad(self, stream: str) -> None:
        """Into a good client's stream, which must not notice."""
        whole = pictures(0)[1]
        bodies = [(b"", 400), (b"text", 415), (whole[:300], 415), (bytes(1_100_000), 413)]
        async with self.connect() as client:
            while time.monotonic() < self.end:
                for body, status in bodies:
                    response = await client.post(f"/predict?stream={stream}", content=body)
                    self.counts["refused" if response.status_code == status else "wrong"] += 1
                    await asyncio.sleep(self.pause)

    async def memory(self, pid: int) -> list[float]:
        """Resident megabytes, twice a second."""
        readings = []
        while time.monotonic() < self.end:
            status = Path(f"/proc/{pid}/status").read_text()
            readings.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024 / 1e6)
            await asyncio.sleep(0.5)
        return readings

    async def run(self, scripts: list[Script], bad: int, pid: int) -> list[float]:
        clients = [self.good(turns, None if n % 2 else f"c{n}") for n, turns in enumerate(scripts)]
        clients += [self.bad(f"c{2 * n}") for n in range(bad)]
        return (await asyncio.gather(self.memory(pid), *clients))[0]


def is_right(response: httpx.Response, expected: np.ndarray) -> bool:
    if response.status_code != 200:
        return False
    rows = response.json()["predictions"]
    found = np.array([list(row["probabilities"].values()) for row in rows])
    labelled = all(
        row["probabilities"][row["label"] or row["guess"]] == top
        and row["abstained"] == (top < MIN_CONFIDENCE)
        for row, top in zip(rows, found.max(1), strict=True)
    )
    return labelled and found.shape == expected.shape and np.allclose(found, expected, 0, TOLERANCE)


def counters(url: str) -> Counter[tuple[str, ...]]:
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return Counter(
        {
            (family.name.removeprefix("anyshift_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.startswith("anyshift_") and sample.name.endswith("_total")
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--adapt", default="ttbn")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--pause", type=float, default=0, help="after each request, in seconds")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.run is None:
            tiny = {"backbone": "test_resnet", "weights": "none", "size": 32, "batch_size": 16}
            anyshift.train(stripes(48), folder, method="erm", epochs=12, **tiny)
        run, bad = given.run or Path(folder), round(given.clients / 10)
        model = anyshift.load(run)
        scripts = [
            script(model, "none" if n % 2 else given.adapt, n) for n in range(given.clients - bad)
        ]
        with server(run, given.adapt, folder) as (url, pid):
            load = Load(url, given.seconds, given.pause)
            readings = asyncio.run(load.run(scripts, bad, pid))
            counted = counters(url)
        logged = len(Path(folder, "log.jsonl").read_text().splitlines())
    quarters = [round(median(part), 1) for part in np.array_split(readings, 4)]
    found = {key: load.counts[key] for key in ("right", "refused", "wrong")} | {
        "abstained": load.seen["abstentions",],
        "counters_agree": counted == load.seen and logged == FILES * load.counts["right"],
        "resident_mb_by_quarter": quarters,
    }
    print(json.dumps(found))
    if not sys.argv[1:]:
        write_json(RESULTS, found | {"provenance": provenance("cpu")})
    grew = quarters[3] > quarters[1] * (1 + MOST_GROWTH)
    sys.exit(1 if found["wrong"] or grew or not found["counters_agree"] else 0)


if __name__ == "__main__":
    main()
