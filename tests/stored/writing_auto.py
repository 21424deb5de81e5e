"""Writes `format-1-auto.zip`: `python -m tests.stored.writing_auto FILE.zip`.

The archive was written with the `src` of commit 671d335 first on PYTHONPATH, whose internal names
`write` uses. Never write it again: it stands for the files that users already have.
"""

import contextlib
import itertools
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import timm

import anyshift
from anyshift.core.files import write_json
from anyshift.testing import stripes
from anyshift.training.loop import Loop
from tests.hub_models import save_encoder
from tests.tiny import write_folders

# With a limit, since its sample depends on the size at which the images are decoded.
TUNING = {"keep_orientation": True, "camera.blur": 0, "validation": 0.25, "epochs": 12, "limit": 96}
SETTINGS = {"probe": {}, "fine-tuned": TUNING, "ensemble": TUNING}
STOP_AFTER = 30  # steps, of 36


@timm.models.register_model
def tiny_stored_resnet(pretrained=False, num_classes=0, **_):
    """A network far smaller than timm's own test ones, to keep the archive small."""
    block, shape = timm.models.resnet.BasicBlock, {"channels": (8, 8, 12, 16), "stem_width": 4}
    return timm.models.ResNet(block, (1, 1, 1, 1), num_classes, stem_type="deep", **shape)


def train_auto(run, kind):
    """Train in the current folder, which holds `images` and `encoder`."""
    return anyshift.train("images", run, method="auto", settings=SETTINGS[kind], device="cpu")


def shrink_planner(patch):
    """Give the planner tiny networks, and a clock that ignores the machine."""
    from anyshift.auto import budget, contest, planner, tuned

    ticks, real = itertools.count(), planner.tuned_settings
    patch.setattr(budget, "now", lambda: 0.05 * next(ticks))
    patch.setattr(planner, "ENCODERS", {"encoder": 1})
    patch.setattr(contest, "PARTNER", {"encoder": 1})
    patch.setattr(tuned, "LADDER", (("tiny_stored_resnet", 24),))
    patch.setattr(planner, "tuned_settings", lambda *a: real(*a) | {"weights": "none"})


def _write_runs(patch):
    from anyshift.auto import contest, frozen, planner

    shrink_planner(patch)
    patch.setattr(frozen, "ENOUGH_CLEAN", 0)
    patch.setattr(frozen, "ENOUGH_SHIFTED", 0)
    train_auto("probe", "probe")
    patch.setattr(frozen, "ENOUGH_CLEAN", 2)
    patch.setattr(frozen, "ENOUGH_ANCHORED", 2)
    patch.setattr(planner, "tuning_wins", lambda *_: True)
    train_auto("ensemble", "ensemble")
    patch.setattr(contest, "PARTNER", {})
    train_auto("fine-tuned", "fine-tuned")
    step = Loop.step

    def interrupted(loop, *arguments):
        step(loop, *arguments)
        if loop.state.step + 1 == STOP_AFTER:
            signal.raise_signal(signal.SIGINT)

    patch.setattr(Loop, "step", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        train_auto("unfinished", "fine-tuned")


def _answers(run):
    def confidences(adapt):
        predictions = anyshift.predict(run, "field", adapt=adapt, device="cpu")
        return [[p.label, p.confidence] for p in predictions]

    estimate = anyshift.estimate(run, "field", device="cpu").to_dict()
    return {"none": confidences("none"), "auto": confidences("auto"), "estimate": estimate}


def write(archive):
    with (
        tempfile.TemporaryDirectory() as temporary,
        contextlib.chdir(temporary),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, images in {"images": stripes(192), "field": stripes(48, seed=1)}.items():
            # Few grey levels make small files. The field is dimmer, so that adapters act.
            grey = images.pixels(slice(None))[..., :1] // 64 * (64 if name == "images" else 40)
            pixels = np.repeat(grey, 3, axis=3)
            write_folders(
                type(images).from_arrays(pixels, images.labels, images.classes), Path(name)
            )
        save_encoder("dinov2", Path("encoder"))
        _write_runs(patch)
        write_json(Path("answers.json"), {run: _answers(run) for run in SETTINGS})
        for lock in list(Path().rglob(".lock")):
            lock.unlink()
        for record in Path().rglob("*.json"):
            record.write_text(record.read_text().replace(temporary, "/data"))
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
