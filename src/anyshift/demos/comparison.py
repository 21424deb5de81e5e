"""ERM, L2GP and IAI in miniature, under three kinds of shift.

In training, a bar beside nine digits in ten gives the class away by where it stands.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from anyshift.data import ImageSet
from anyshift.datasets.bias import assign_attributes, unbiased_share
from anyshift.demos.digits import CLASSES, SIZE, digits
from anyshift.evaluation.evaluate import evaluate
from anyshift.training.train import train
from anyshift.transforms.corruptions import corrupt

TRAINING_IMAGES, CONFLICTING = 1200, 0.1
SETTINGS = {
    "weights": "none",
    "size": SIZE,
    "epochs": 6,
    "batch_size": 32,
    "keep_orientation": True,
}
METHODS: dict[str, dict[str, Any]] = {"erm": {}, "l2gp": {}, "iai": {"iai.kernels": [3, 5]}}


class SmallNet(nn.Sequential):
    """Five convolutions, small enough to train in seconds."""

    def __init__(self) -> None:
        def block(inputs: int, outputs: int, stride: int) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

        shapes = [(3, 16, 2), (16, 16, 1), (16, 32, 2), (32, 48, 2), (48, 64, 2)]
        super().__init__(*(block(*s) for s in shapes), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def compare_methods(seed: int, device: str) -> list[dict[str, Any]]:
    """Train each method, and return its accuracies without and with TTBN."""
    source, targets = digit_sets(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = SmallNet()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for method, own in METHODS.items():
            settings = SETTINGS | own | {"method": method, "backbone": network, "seed": seed}
            model = train(source, Path(folder, method), settings=settings, device=device)
            for adapter in ("none", "ttbn"):
                result = evaluate(model, *targets, adapt=adapter, seed=seed, device=device)
                accuracy = {target.name: target.accuracy for target in result.targets}
                rows.append({"method": method, "adapter": adapter, "accuracy": accuracy})
    return rows


def digit_sets(seed: int) -> tuple[ImageSet, list[ImageSet]]:
    """Return the training set, and held-out digits as they are and under three shifts."""
    ink, labels = digits(seed)
    seen, unseen = slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None)

    def marked(part: slice, conflicting: float) -> np.ndarray:
        return _with_bars(ink[part], assign_attributes(labels[part], CLASSES, conflicting))

    usual = marked(unseen, CONFLICTING)
    targets = {
        "no shift": _to_rgb(usual),
        "new style": _blueprint(usual),
        "corruption": corrupt(_to_rgb(usual), "fog", 5, seed),
        "broken shortcut": _to_rgb(marked(unseen, unbiased_share(CLASSES))),
    }
    source = ImageSet.from_arrays(_to_rgb(marked(seen, CONFLICTING)), labels[seen], name="digits")
    return source, [ImageSet.from_arrays(x, labels[unseen], name=n) for n, x in targets.items()]


def _with_bars(ink: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Add a bar to each image: places 0 to 4 run down the left, and 5 to 9 down the right."""
    ink = ink.copy()
    for image, place in zip(ink, places, strict=True):
        side, height = divmod(place, 5)
        image[2 + 6 * height : 6 + 6 * height, 2 + 24 * side : 6 + 24 * side] = 1
    return ink


def _to_rgb(ink: np.ndarray) -> np.ndarray:
    return (255 * ink[..., None]).repeat(3, axis=3).astype(np.uint8)


def _blueprint(ink: np.ndarray) -> np.ndarray:
    """Draw the digits as hard-edged yellow strokes on ruled blue paper."""
    paper = np.full((SIZE, SIZE, 3), (40, 90, 170), np.uint8)
    paper[::4] = (90, 140, 210)
    return np.where(ink[..., None] > 0.5, np.array((240, 210, 90), np.uint8), paper)
