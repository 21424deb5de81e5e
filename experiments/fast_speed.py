"""How fast are the fast models? `python experiments/fast_speed.py DATA_ROOT`. Linux only.

Run this on an idle machine. On a busy one, `--processor-time` counts the processor's time on one
thread in place of the clock's. Rivals take turns, and each gets its median.
"""

import http.client
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fast import CPU, OTHER_STUDENTS
from real_pairs import DIRECTIONS, RESULTS, parser

import anyshift
from anyshift.core.files import write_json
from anyshift.encoders.embed import Embedder
from anyshift.exporting.graph import Runtime
from anyshift.studies.provenance import provenance
from anyshift.training.distillation.students import pretrained_student, student_settings

ROUNDS, FILES, CLIENTS = 3, 480, 16
TEACHER_BATCH, BATCH = 4, 16

Rival = tuple[int, Callable[[], Any]]  # how many images, and what classifies them


@contextmanager
def server(run: Path) -> Iterator[tuple[int, int]]:
    command = [sys.executable, "-m", "anyshift", "serve", run, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            line = next(line for line in child.stderr or () if "Serving on" in line)
            yield int(line.rpartition(":")[2]), child.pid
        finally:
            child.terminate()


def processor_seconds(child: int) -> float:
    """Return the processor time of this process and of a running child."""
    ticks = map(int, Path(f"/proc/{child}/stat").read_text().split()[13:15])
    return time.process_time() + sum(ticks) / os.sysconf("SC_CLK_TCK")


def load_server(port: int, files: list[Path]) -> None:
    """Send each file as a request of its own, from several clients at once."""

    def client(number: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for file in files[number::CLIENTS]:
            connection.request("POST", "/predict", file.read_bytes())
            if b"predictions" not in (answer := connection.getresponse().read()):
                raise RuntimeError(answer)
        connection.close()

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


def rates(rivals: dict[str, Rival], clock: Callable[[], float]) -> dict[str, float]:
    found: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + ROUNDS):
        for name, (count, work) in rivals.items():
            time.sleep(0.1)  # until the last rival's threads have stopped spinning
            started = clock()
            work()
            found[name].append(count / (clock() - started))
    return {name: round(statistics.median(x[1:]), 1) for name, x in found.items()}


def on_pixels(work: Callable[[np.ndarray], Any], size: int, batch: int, times: int = 1) -> Rival:
    pixels = np.random.default_rng(0).integers(256, size=(batch, size, size, 3), dtype=np.uint8)
    return batch * times, lambda: [work(pixels) for _ in range(times)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--processor-time", action="store_true")
    given = arguments.parse_args()
    if given.processor_time:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
    pair = next(x for x in DIRECTIONS if x.target == "barcelona")  # it has 1,000 images
    teacher, blood = pair.model("default", given.root, given.runs), given.root / "blood"
    teacher.embed(blood / pair.target)  # into the cache
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clock = time.process_time if given.processor_time else time.perf_counter
        started = clock()
        student = anyshift.distill(teacher, blood / pair.target, out=folder / "student")
        results: dict[str, Any] = {"distilling": round(clock() - started, 1)}

        rivals = {}
        for key, model, *batches in (
            ("teacher", teacher, TEACHER_BATCH),
            ("student", student, BATCH, 4),
        ):
            file = Runtime(anyshift.export(model, folder / f"{key}.onnx").path)
            rivals[key] = on_pixels(Embedder(model.classifier, CPU.device).of_pixels, 224, *batches)
            rivals[f"{key} onnx"] = on_pixels(file.probabilities, 224, *batches)
        for key, values in OTHER_STUDENTS.items():
            network = pretrained_student(student_settings({"size": 224} | values))
            size = network.backbone.spec.size
            rivals[key] = on_pixels(Embedder(network, CPU.device).of_pixels, size, BATCH)
        module = student.classifier.to(memory_format=torch.channels_last)
        x = module.prepare(np.zeros((BATCH, 224, 224, 3), np.uint8))
        rivals["forward"] = on_pixels(torch.inference_mode()(lambda _: module(x)), 224, BATCH, 4)

        files = sorted((blood / pair.target).glob("*/*.jpg"))[:FILES]
        copies = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(1 + ROUNDS)]
        for copy in copies:  # so that no round finds its pixels in the cache
            for number, path in enumerate(files):
                shutil.copy(path, copy / f"{number}.jpg")
        os.environ["ANYSHIFT_CACHE"] = str(folder / "cache")
        rivals["predict"] = FILES, lambda: student.predict(copies.pop(), device="cpu")
        with server(folder / "student") as (port, pid):
            rivals["server"] = FILES, partial(load_server, port, files)
            if given.processor_time:
                clock = partial(processor_seconds, pid)
            results["rates"] = rates(rivals, clock)
    results |= {"processor_time": given.processor_time, "provenance": provenance("cpu")}
    write_json(RESULTS / "fast_speed.json", results)
    print(results)


if __name__ == "__main__":
    main()
