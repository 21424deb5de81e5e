"""Checks that a method or an adapter keeps its contract, for built-in ones and plug-ins alike."""

import copy
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from anyshift.adapters import Adapter, create_adapter
from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import evaluating
from anyshift.encoders.backbones.zoo import SCRATCH, create_backbone
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.evaluation.evaluate import evaluate
from anyshift.model.model import Model
from anyshift.model.predict import predict
from anyshift.training.interrupts import Interrupted
from anyshift.training.loop import Loop
from anyshift.training.train import train

__all__ = ["check_adapter", "check_method", "stripes"]

SIZE, CLASSES = 32, 3
BATCHES = (4, 4, 3, 1)  # two before the save and two after, for an optimiser's state to show
_SMALL_RUN = {"weights": "none", "size": SIZE, "batch_size": 16, "keep_orientation": True}
_PREDICT = """
import sys, numpy, anyshift
rows = anyshift.predict(sys.argv[1], numpy.load(sys.argv[2]), device="cpu")
numpy.savez(sys.argv[3], labels=[r.label for r in rows], confidence=[r.confidence for r in rows])
"""


def stripes(count: int, seed: int = 0) -> ImageSet:
    """Make a small, easy task: 32 px images of noisy stripes that run across, down or both ways.

    Parameters
    ----------
    count
        The number of images. The three classes take turns.
    seed
        The seed of the stripes' phases, the noise and the `subgroup` column.

    Returns
    -------
    ImageSet
        Labelled images that `anyshift.train` accepts, in two subgroups unrelated to the class.

    Examples
    --------
    >>> stripes(96).classes
    ('across', 'down', 'grid')
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % CLASSES
    waves = np.sin(np.arange(SIZE) * np.pi / 4 + rng.uniform(-0.7, 0.7, (count, 1)))
    across, down = waves[:, :, None], waves[:, None, :]
    pattern = np.choose(labels[:, None, None], np.broadcast_arrays(across, down, across * down))
    pixels = 128 + 90 * pattern[..., None] + rng.normal(0, 15, (count, SIZE, SIZE, 3))
    return ImageSet.from_arrays(
        pixels.clip(0, 255).astype(np.uint8),
        labels,
        ("across", "down", "grid"),
        name="stripes",
        columns={"subgroup": rng.choice(["a", "b"], count)},
    )


def check_method(
    name: str,
    *,
    backbone: str = "test_resnet",
    settings: Mapping[str, Any] | None = None,
    epochs: int = 10,
) -> None:
    """Raise `AssertionError` unless the registered method or part `name` keeps the contract.

    It must learn a small task, repeat exactly under one seed, end with the same weights when it is
    interrupted mid-epoch and resumed, and predict the same in a new process.

    Parameters
    ----------
    name
        The method's or part's name, as for `--method`.
    backbone
        A timm model, built without a download. One that the method cannot use raises `UserError`.
    settings
        Training settings, with keys as for `--set`.
    epochs
        The epochs in which the method must reach 80% on `stripes`.

    Examples
    --------
    >>> check_method("rsc", settings={"rsc.mirror": False})
    """
    values = _SMALL_RUN | {"method": name, "backbone": backbone, "select": "last"}
    values |= dict(settings or {})
    source, unseen = stripes(96), stripes(48, seed=1)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)

        def run(folder: str, images: ImageSet, epochs: int) -> Model:
            return train(images, root / folder, settings=values, epochs=epochs, device="cpu")

        with _trained_models() as models:
            model = run("learn", source, epochs)
        accuracy = evaluate(model, unseen, adapt="none", device="cpu").accuracy
        require(accuracy >= 0.8, f"{name} scored {accuracy:.0%} on an easy task")
        _check_new_process(name, models[0], root, unseen.pixels(np.arange(len(unseen))))

        few = source.subset(np.arange(36))  # three steps an epoch at most
        first, second = run("first", few, 4), run("second", few, 4)
        require(_same_weights(first, second), f"{name} did not repeat under one seed")
        for step in (1, 6):  # early and late, for methods that work in phases
            with _interrupt_after(step), suppress(Interrupted):
                run("resumed", few, 4)
                raise AssertionError(f"{name} ran on through an interrupt")
        resumed = run("resumed", few, 4)
        require(_same_weights(first, resumed), f"{name} ended elsewhere after being resumed")


def _check_new_process(name: str, live: Model, root: Path, pixels: np.ndarray) -> None:
    np.save(root / "images.npy", pixels)
    arguments = [root / "learn", root / "images.npy", root / "answers.npz"]
    child = subprocess.run(
        [sys.executable, "-c", _PREDICT, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    require(child.returncode == 0, f"{name}'s model failed in a new process:\n{child.stderr}")
    here = predict(live, pixels, device="cpu")
    with np.load(root / "answers.npz") as there:
        same = [row.label for row in here] == list(there["labels"]) and np.allclose(
            [row.confidence or 0 for row in here], there["confidence"], atol=1e-5
        )
    require(same, f"{name}'s model predicted differently after saving and loading")


@contextmanager
def _trained_models() -> Iterator[list[Any]]:
    """Collect each model as training left it, before it has been through a file."""
    models, save = [], Model.save

    def spy(model: Model, folder: Any) -> None:
        models.append(model)
        save(model, folder)

    with patch.object(Model, "save", spy):
        yield models


@contextmanager
def _interrupt_after(step: int) -> Iterator[None]:
    take_step = Loop.step

    def step_then_interrupt(loop: Loop, plan: np.ndarray) -> None:
        take_step(loop, plan)
        if loop.state.step + 1 >= step and loop.state.position + 1 < len(plan):
            signal.raise_signal(signal.SIGINT)

    with patch.object(Loop, "step", step_then_interrupt):
        yield


def _same_weights(a: Model, b: Model) -> bool:
    ours, theirs = a.classifier.state_dict(), b.classifier.state_dict()
    return all(torch.equal(ours[key], theirs[key]) for key in ours)


def check_adapter(
    name: str, *, backbone: str = "test_resnet", settings: Mapping[str, Any] | None = None
) -> None:
    """Raise `AssertionError` unless the registered adapter `name` keeps the contract.

    It must answer every batch, also one of one image, leave the caller's model and images alone,
    repeat exactly, forget everything on `reset`, and go on unchanged from a saved state. If it
    can be frozen, that must give a classifier whose weights alone decide its answers.

    Parameters
    ----------
    name
        The adapter's name, as for `--adapt`.
    backbone
        A timm model, built without a download. One that the adapter cannot use raises `UserError`.
    settings
        The adapter's settings, such as `{"lr": 1e-4}`.

    Examples
    --------
    >>> check_adapter("t3a", backbone="test_vit", settings={"supports": 5})
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        classifier = Classifier(create_backbone(backbone, SIZE, SCRATCH), CLASSES)
        check_on(classifier, name, settings)


def check_on(classifier: Classifier, name: str, settings: Mapping[str, Any] | None = None) -> None:
    """Run the checks of `check_adapter` on a given classifier of three classes."""
    x = classifier.prepare(stripes(sum(BATCHES)).pixels(np.arange(sum(BATCHES))))
    batches, original = x.split(list(BATCHES)), x.clone()
    before = _snapshot(classifier, original)
    create = partial(create_adapter, name, classifier, settings)

    adapter = create()
    answers = _feed(adapter, batches)
    require(x.equal(original), f"{name} changed the caller's images")
    require(_same(_snapshot(classifier, original), before), f"{name} changed the caller's model")
    other = create()
    with torch.inference_mode():
        repeated = _feed(other, [batch.clone() for batch in batches])
    require(_same(repeated, answers), f"{name} did not repeat on the same stream")

    adapter.reset()
    require(_same(_feed(adapter, batches), answers), f"{name} remembered something after reset")
    adapter.reset()
    _feed(adapter, x[:2].split(1))
    _check_saving(name, create, batches, answers)

    adapter.survey(lambda: iter(batches))
    _feed(adapter, batches)
    require(isinstance(adapter.decision(), str), f"{name} must give its decision as text")
    _check_frozen(adapter, classifier, x)
    require(x.equal(original), f"{name} changed the caller's images")
    adapter.reset()
    require(_same(_feed(adapter, batches), answers), f"{name} remembered its survey after reset")


def _check_frozen(adapter: Adapter, classifier: Classifier, x: Tensor) -> None:
    try:
        frozen = adapter.frozen()
    except UserError:
        return
    rebuilt = copy.deepcopy(classifier).eval()
    rebuilt.load_state_dict(frozen.state_dict())
    with torch.no_grad():
        plain = torch.allclose(frozen(x), rebuilt(x), atol=1e-5)
    require(plain, f"{adapter.name} froze into a classifier that its weights do not describe")


def _check_saving(
    name: str, create: Callable[[], Adapter], batches: Sequence[Tensor], answers: list[Tensor]
) -> None:
    first, second = create(), create()
    _feed(first, batches[:2])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        write_tensors(path, first.state_dict())
        second.load_state_dict(read_tensors(path)[0])
    require(_same(_feed(second, batches[2:]), answers[2:]), f"{name} lost state when it was saved")
    second.reset()
    require(_same(_feed(second, batches[:2]), answers[:2]), f"{name} kept loaded state after reset")


def _feed(adapter: Adapter, batches: Sequence[Tensor]) -> list[Tensor]:
    answers = []
    for batch in batches:
        message = f"{adapter.name} failed on a batch of {len(batch)}"
        try:
            logits = adapter.predict(batch)
        except Exception as error:
            raise AssertionError(f"{message}: {error}") from error
        valid = logits.shape == (len(batch), CLASSES) and bool(logits.isfinite().all())
        require(valid, f"{message}: it must give a finite logit for each image and class")
        answers.append(logits)
    return answers


def _snapshot(classifier: Classifier, x: Tensor) -> list[Tensor]:
    """Return a model's modes, gradient flags, state and output, to tell whether any changed."""
    flags = [layer.training for layer in classifier.modules()]
    flags += [flag for p in classifier.parameters() for flag in (p.requires_grad, p.grad is None)]
    state = copy.deepcopy(classifier.state_dict())
    with evaluating(classifier):
        return [torch.tensor(flags), *state.values(), classifier(x)]


def _same(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def require(condition: bool, message: str) -> None:
    """Assert `condition`, also under `python -O`."""
    if not condition:
        raise AssertionError(message)
