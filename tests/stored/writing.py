"""Writes the archive of one release: `python -m tests.stored.writing FILE.zip`.

`format-1.zip` was written with the `src` of commit b71cb20 first on PYTHONPATH. Never write it
again: it stands for the files that users already have. A new format gets an archive beside it.
"""

import contextlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn

import anyshift
from anyshift.core.files import write_json
from anyshift.data import load_images
from anyshift.testing import stripes
from anyshift.training.loop import Loop
from tests.tiny import write_folders

SETTINGS = {"weights": "none", "size": 32, "epochs": 12, "batch_size": 8}
STOP_AFTER = 40  # steps, of 48


def own_module():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 6, 3, stride, 1), nn.BatchNorm2d(6), nn.ReLU())
        for inputs, stride in ((3, 1), (6, 2), (6, 2), (6, 2), (6, 2))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def train_own(folder, run, method):
    given = SETTINGS | {"method": method, "backbone": own_module(), "device": "cpu"}
    return anyshift.train(folder / "images", folder / run, **given)


def probabilities(model, folder):
    pixels = load_images(folder / "field", model.decoding).pixels(slice(None))
    with torch.no_grad():
        return model.classifier(model.classifier.prepare(pixels)).softmax(1).tolist()


def write_unfinished(folder):
    step = Loop.step

    def interrupted(loop, *arguments):
        step(loop, *arguments)
        if loop.state.step + 1 == STOP_AFTER:
            signal.raise_signal(signal.SIGINT)

    Loop.step = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        train_own(folder, "unfinished", "erm")
    Loop.step = step


def write_timm(folder):
    model = anyshift.train("images", "timm", method="erm", backbone="test_efficientnet", **SETTINGS)
    for parameter in model.classifier.parameters():  # so that the archive is half the size
        parameter.data = parameter.data.bfloat16().float()
    model.save(folder / "timm")
    return anyshift.load(folder / "timm")


def write(archive):
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        folder = Path()
        write_folders(stripes(33), folder / "images")
        write_folders(stripes(6, seed=1), folder / "field")
        for file in folder.glob("*/*/*.png"):
            Image.open(file).convert("L").resize((20, 16)).save(file)
        models = {"timm": write_timm(folder)}
        models |= {name: train_own(folder, name, name) for name in ("erm", "l2gp", "iai")}
        write_unfinished(folder)
        expected = {name: probabilities(model, folder) for name, model in models.items()}
        write_json(folder / "probabilities.json", expected)
        for extra in [*folder.glob("*/examples.png"), *folder.glob("*/.lock")]:
            extra.unlink()
        for record in [*folder.glob("*/run.json"), *folder.glob("*/model.json")]:
            record.write_text(record.read_text().replace(temporary, "/data"))
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
