"""The same files through Python, the command line, ONNX and HTTP."""

import csv
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image

import anyshift
from anyshift.testing import stripes

MANUAL = Path(__file__).parents[2] / "docs" / "deployment.md"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Non-square blends of the classes, so that the answers hang on every step of the decoding."""
    folder, pixels = tmp_path_factory.mktemp("field"), stripes(9, seed=5).pixels(slice(None))
    blends = (0.55 * pixels + 0.45 * np.roll(pixels, 1, axis=0)).astype(np.uint8)
    pictures = [Image.fromarray(blend) for blend in blends]
    sideways = Image.Exif()
    sideways[0x0112] = 6
    pictures[0].resize((97, 41)).save(folder / "wide.png")
    pictures[1].resize((40, 130)).save(folder / "tall.jpg")
    pictures[2].resize((1500, 1100)).save(folder / "large.jpg")
    pictures[3].resize((80, 50)).save(folder / "sideways.jpg", exif=sideways)
    pictures[4].resize((20, 27)).convert("L").save(folder / "grey.png")
    pictures[5].resize((64, 48)).convert("P").save(folder / "palette.gif")
    pictures[6].resize((50, 70)).save(folder / "lossy.webp")
    pictures[7].resize((90, 60)).convert("CMYK").save(folder / "print.jpg")
    pictures[8].putalpha(150)
    pictures[8].resize((45, 33)).save(folder / "transparent.png")
    return sorted(folder.iterdir())


@contextmanager
def serving(command, monkeypatch, *arguments):
    """A client of `anyshift serve`, which runs in a thread on a free port."""
    started, running, run = threading.Event(), {}, uvicorn.Server.run

    def spy(server, sockets):
        running.update(server=server, address=sockets[0].getsockname())
        started.set()
        run(server, sockets)

    monkeypatch.setattr(uvicorn.Server, "run", spy)
    thread = threading.Thread(target=command, args=("serve", *arguments, "--port", 0), daemon=True)
    thread.start()
    assert started.wait(120)
    host, port = running["address"]
    try:
        assert host == "127.0.0.1"
        with httpx.Client(base_url=f"http://{host}:{port}", timeout=120, trust_env=False) as client:
            yield client
    finally:
        running["server"].should_exit = True
        thread.join()


def test_four_ways_give_the_same_answers(
    tmp_path, monkeypatch, command, files, stripes_run, stripes_onnx
):
    python = anyshift.predict(stripes_run, *files)
    labels, confidences = [p.label for p in python], [p.confidence for p in python]
    assert len(set(labels)) > 1 and min(confidences) < 0.9

    command("predict", stripes_run, *files, "--out", tmp_path / "rows.csv")
    rows = csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines())
    ways = {"command line": [(row["label"], float(row["confidence"])) for row in rows]}

    example = re.search(r"```python\n(import json.*?)```", MANUAL.read_text("utf-8"), re.S)[1]
    monkeypatch.chdir(stripes_onnx.path.parent)
    exec(example, names := {})
    ways["onnx"] = names["classify"](files)

    with serving(command, monkeypatch, stripes_run) as client:
        uploads = [("images", file.read_bytes()) for file in files]
        together = [client.post("/predict?stream=a", files=uploads)]
        singly = [client.post("/predict", content=file.read_bytes()) for file in files]
    for way, responses in {"http, together": together, "http, singly": singly}.items():
        rows = [row for response in responses for row in response.json()["predictions"]]
        ways[way] = [(row["label"], row["confidence"]) for row in rows]

    for way, found in ways.items():
        assert [label for label, _ in found] == labels, way
        assert [confidence for _, confidence in found] == pytest.approx(confidences, abs=1e-4), way
