"""Small networks and batches for testing methods and adapters without a training run."""

import torch
from PIL import Image
from torch import nn

from anyshift.encoders.backbones.base import Backbone, BackboneSpec, Stage
from anyshift.methods import Batch, Progress, Task
from anyshift.methods.learner import Learner
from anyshift.training.optimizers import Optimizers
from anyshift.training.settings import parse_settings, resolve
from anyshift.training.team import Team

CLASSES, SIZE = 3, 16
MIDWAY = Progress(step=50, epoch=5.0, epochs=10)

# Settings for a training run of a few seconds that needs no download.
QUICK = {"backbone": "test_resnet", "weights": "none", "size": 32, "epochs": 2, "batch_size": 16}


def tiny_backbone(*, dropout=0.0, activation=nn.Tanh, size=SIZE):
    """Five convolutions with batch norm; smooth by default, so finite differences apply."""

    def block(inputs, outputs, stride):
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return Stage(conv, nn.BatchNorm2d(outputs), activation(), nn.Dropout(dropout))

    spec = BackboneSpec(name="tiny", library="custom", size=size, mean=(0.5,) * 3, std=(0.25,) * 3)
    parts = [block(3, 4, 2), block(4, 4, 1), block(4, 4, 2), block(4, 4, 1), block(4, 6, 2)]
    return Backbone(spec, [*parts, Stage(nn.AdaptiveAvgPool2d(1), nn.Flatten())])


def tiny_batch(count=8, *, seed=0, dtype=torch.float32, size=SIZE):
    generator = torch.Generator().manual_seed(seed)
    index = torch.arange(count)
    x, other = torch.randn(2, count, 3, size, size, generator=generator).to(dtype)
    second = Batch(other, index % CLASSES, index, index % 2)
    return Batch(x, index % CLASSES, index, index % 2, second)


def tiny_learner(method, settings=None, *, make_backbone=tiny_backbone, count=8, **task):
    """The same initial weights for every call. `settings` are dotted, as for `--set`."""
    torch.manual_seed(0)
    parsed = parse_settings({"method": method, **(settings or {})})
    index = torch.arange(count)
    task = Task(CLASSES, index % CLASSES, make_backbone, index % 2, **task)
    return Learner(parsed.method, make_backbone(), task, parsed.components)


def tiny_optimizers(learner, team=Team(), **settings):  # noqa: B008
    resolved = resolve(parse_settings({"lr": 0.1, **settings}), learner.backbone, 8)
    return Optimizers(learner.method.groups(), resolved, team)


def first_update(learner, batch, progress=MIDWAY, seed=0):
    torch.manual_seed(seed)
    steps = learner.step(batch, progress)
    update = next(steps)
    steps.close()
    return update


def take_step(learner, batch, progress=MIDWAY, seed=0, **settings):
    optimizers = tiny_optimizers(learner, **settings)
    torch.manual_seed(seed)
    for update in learner.step(batch, progress):
        optimizers.apply(update)


def weights(module):
    return {name: value.detach().clone() for name, value in module.named_parameters()}


def changed(module, before):
    """The names of the parameters that differ from `weights(module)` taken earlier."""
    return {name for name, value in module.named_parameters() if not value.equal(before[name])}


def write_folders(images, root):
    for index, label in enumerate(images.labels):
        folder = root / images.classes[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images.pixels([index])[0]).save(folder / f"{index:03d}.png")
    return root
