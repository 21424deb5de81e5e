"""Writes `format-1-field.zip`: `python -m tests.stored.writing_field FILE.zip`.

The archive was written with the `src` of commit 34a6bd7 first on PYTHONPATH, whose internal names
the functions with a leading underscore use. Never write it again: it stands for the files that
users already have. The other functions work in the current folder, which holds the archive's files.
"""

import contextlib
import csv
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import anyshift

ENCODERS = (("siglip", 0), ("dinov2", 0))
SOURCE = {"blue": (90, 90, 170), "green": (90, 170, 90), "red": (170, 90, 90)}
FIELD = {"blue": (170, 80, 140), "green": (175, 140, 75), "red": (230, 70, 65)}
FIELD |= {"white": (200, 190, 190)}
L2GP = {"method": "l2gp", "backbone": "tiny_field_resnet", "weights": "none", "size": 24}
L2GP |= {"epochs": 10, "batch_size": 16, "validation": 0.25}
L2GP |= {"augment.jitter": 0, "augment.hue": 0, "augment.grayscale": 0}
# For each folder that `train` wrote: the source, and the settings.
RUNS = {
    "default": ("images", {}),
    "default-split": ("split", {}),
    "default-field": ("images", {"field": "field"}),
    "l2gp": ("images", L2GP),
    "stopped-embedding": ("images", {}),
    "stopped-tuning": ("stripes", {}),
}
STOP_AFTER = 42  # steps, of 48
STUDY = """\
extends = "compare"
benchmarks = [{ name = "folders", sources = ["home"] }]
rows = ["erm", "l2gp"]
seeds = [0, 1]

[cpu.settings]
backbone = "tiny_field_resnet"
weights = "none"
size = 24
epochs = 8
batch_size = 16
validation = 0.25
augment = { jitter = 0, hue = 0, grayscale = 0 }
"""


@timm.models.register_model
def tiny_field_resnet(pretrained=False, num_classes=0, **_):
    """A network far smaller than timm's own test ones, to keep the archive small."""
    block, shape = timm.models.resnet.BasicBlock, {"channels": (8, 8, 8, 8), "stem_width": 4}
    network = timm.models.ResNet(block, (1, 1, 1, 1), num_classes, stem_type="deep", **shape)
    network.pretrained_cfg = {"architecture": "tiny_field_resnet"}  # by which `wrap` rebuilds it
    return network


def train(run, out=None):
    source, settings = RUNS[run]
    return anyshift.train(source, out or run, settings=settings, device="cpu")


def study(**options):
    return anyshift.study("study.toml", "study", data="domains", device="cpu", **options)


def answers(run, images="field"):
    """Return what the model says of each image when nothing adapts."""
    keys = ("label", "guess", "confidence", "novelty", "probabilities")
    predictions = anyshift.predict(run, images, adapt="none", details=True, device="cpu")
    return [{key: getattr(p, key) for key in keys} for p in predictions]


def stream_answers(state, colour):
    """Start a server on `state`, and send one class's field images to its stream."""
    import uvicorn
    from fastapi.testclient import TestClient

    found = {}

    def run(server, _):
        files = [("images", file.read_bytes()) for file in sorted(Path("field", colour).iterdir())]
        with TestClient(server.config.app) as client:
            found.update(client.post("/predict?stream=gate", files=files).json())
            found["images"] = client.get("/streams/gate").json()["images"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", run)
        anyshift.serve("l2gp", port=0, adapt="ttbn", state=state, device="cpu")
    return found


def _write_colours(folder, colours, count, seed):
    """Write `count` tiny images of each colour. The colours vary, so that some images are hard."""
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = colour + rng.normal(0, 18, 3) + rng.normal(0, 12, (4, 4, 3))
            picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            picture.save(Path(folder, name, f"{index:02d}.png"))


def _write_stripes(folder, count, seed):
    """Write faint stripes on any colour, which frozen untrained encoders tell apart poorly."""
    rng, (rows, columns) = np.random.default_rng(seed), np.mgrid[:24, :24]
    for name, axis in {"level": rows, "slanted": rows + columns, "upright": columns}.items():
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            lines = (axis + rng.integers(12)) // rng.integers(2, 5) % 2
            pixels = rng.integers(40, 200, 3) + 24 * lines[..., None]
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{index:02d}.png"))


def _write_images():
    _write_colours("images", SOURCE, 32, 0)
    _write_colours("field", FIELD, 30, 1)
    _write_colours("split/train", SOURCE, 16, 2)
    _write_colours("split/val", SOURCE, 6, 3)
    _write_colours("domains/home", SOURCE, 16, 4)
    _write_colours("domains/away", FIELD, 8, 5)
    _write_stripes("stripes", 48, 6)
    _write_stripes("stripes-field", 6, 7)


def _shrink_planner(patch):
    """Give the planner tiny encoders, and a tiny rival that needs no download."""
    from anyshift.auto import planner, tuned
    from anyshift.auto.constants import PLANNER
    from tests import hub_models

    for shape in (hub_models._SMALL, hub_models._VISION):
        for key, value in {"hidden_size": 16, "intermediate_size": 16, "mlp_ratio": 1}.items():
            patch.setitem(shape, key, value)
    for kind, _ in ENCODERS:
        hub_models.save_encoder(kind, Path(kind))
    patch.setitem(vars(PLANNER), "encoders", ENCODERS)
    patch.setattr(tuned, "LADDER", (("tiny_field_resnet", 24),))
    real = planner.tuned_settings
    rival = {"weights": "none", "epochs": 12, "validation": 0.25, "camera": {"blur": 0}}
    patch.setattr(planner, "tuned_settings", lambda *arguments: real(*arguments) | rival)


def _fill(file):
    """Give each row of a label file the name of its image's folder."""
    rows = list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))
    with Path(file).open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": Path(row["path"]).parent.name} for row in rows)
    return file


def _sample(run, file, size, seed):
    anyshift.estimate(run, "field", sample=file, sample_size=size, seed=seed, device="cpu")
    return _fill(file)


def _write_models():
    """Write the finished models, and return their folders."""
    for run in ("default", "default-split", "default-field", "l2gp"):
        train(run)
    labels = _sample("default", "labels.csv", 32, 0)
    anyshift.update("default", "field", labels=labels, out="updated", device="cpu")
    anyshift.update("l2gp", "field", labels=labels, out="l2gp-updated", device="cpu")
    sample = {"labels": _sample("updated", "sample.csv", 80, 1), "device": "cpu"}
    anyshift.calibrate("updated", "field", out="updated-max-error", max_error=0.1, **sample)
    anyshift.calibrate(
        "updated", "field", out="updated-min-recall", min_recall={"red": 0.85}, **sample
    )
    anyshift.calibrate("default", "field", out="default-max-error", max_error=0.35, **sample)
    anyshift.adapt("l2gp", "field", out="l2gp-ttbn", adapt="ttbn", device="cpu")
    preprocessing = {"size": 24, "mean": 0.5, "std": 0.25}
    anyshift.wrap(_own_network(), list(SOURCE), source="split/val", **preprocessing).save("wrapped")
    return sorted(card.parent.name for card in Path().glob("*/model.json"))


def _own_network():
    """Return a timm classifier that was trained without anyshift."""
    torch.manual_seed(0)
    network = timm.create_model("tiny_field_resnet", num_classes=len(SOURCE))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    labels = torch.arange(24) % len(SOURCE)
    colours = torch.tensor(list(SOURCE.values()))[labels, :, None, None]
    for _ in range(40):
        pixels = colours + 25 * torch.randn(24, 3, 1, 1) + 8 * torch.randn(24, 3, 24, 24)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network((pixels / 255 - 0.5) / 0.25), labels).backward()
        optimizer.step()
    return network.eval()


def _write_unfinished():
    """Write the two stopped runs, and return the answers that the rival reaches if it goes on."""
    from anyshift.auto import frozen
    from anyshift.training.loop import Loop

    step = Loop.step

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def interrupted(loop, *arguments):
        step(loop, *arguments)
        if loop.state.step + 1 == STOP_AFTER:
            signal.raise_signal(signal.SIGINT)

    stops = {
        "stopped-embedding": (frozen, "embed", interrupt),
        "stopped-tuning": (Loop, "step", interrupted),
    }
    for run, stop in stops.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*stop)
            train(run)
    with tempfile.TemporaryDirectory() as out:
        finished = train("stopped-tuning", out)
        assert finished.info["settings"]["backbone"] == "tiny_field_resnet", "the rival must win"
        return {"classes": finished.classes, "answers": answers(finished, "stripes-field")}


def _describe(run):
    model = anyshift.load(run)
    return {
        "answers": answers(model),
        "classes": model.classes,
        "estimate": anyshift.estimate(model, "field", adapt="none", device="cpu").to_dict(),
        "fingerprint": model.fingerprint,
        "temperature": model.temperature,
        "rule": model.rule and model.rule.model_dump(mode="json"),
        "history": {key: model.info.get(key) for key in ("updates", "adaptations", "calibration")},
    }


def _write_stream():
    """Keep a stream in `state`, and return how it goes on after a restart."""
    stream_answers("state", "red")
    with tempfile.TemporaryDirectory() as copy:
        return stream_answers(shutil.copytree("state", copy, dirs_exist_ok=True), "blue")


def _remove_machine_paths(root):
    for file in [file for file in Path().rglob("*") if file.is_file()]:
        if file.suffix == ".lock" or file.name in (".lock", "examples.png"):
            file.unlink()
        elif file.suffix in (".json", ".md", ".csv"):
            # A label file's paths start from its own folder.
            start = b"" if file.suffix == ".csv" else b"/data/"
            file.write_bytes(file.read_bytes().replace(f"{root}/".encode(), start))
        assert not file.exists() or root.encode() not in file.read_bytes(), file


def write(archive):
    from anyshift.core.files import write_json

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as temporary,
        tempfile.TemporaryDirectory() as cache,
        contextlib.chdir(temporary),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("ANYSHIFT_CACHE", cache)
        _write_images()
        _shrink_planner(patch)
        expected = {"models": {run: _describe(run) for run in _write_models()}}
        expected |= {"stopped-tuning": _write_unfinished(), "stream": _write_stream()}
        Path("study.toml").write_text(STUDY)
        expected["study"] = study().to_dict()
        write_json(Path("expected.json"), expected)
        _remove_machine_paths(temporary)
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
