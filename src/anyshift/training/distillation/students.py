"""Which network a student is: its settings, and the choice of its backbone and size by speed."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from anyshift.core.errors import UserError
from anyshift.core.settings import merge
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.architectures.staged import LOWER_STAGES, StagedClassifier
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.zoo import SCRATCH, create_backbone, describe
from anyshift.encoders.embed import Embedder
from anyshift.training.settings import DECODING, TrainSettings, parse_settings

log = logging.getLogger(__name__)

FROZEN = "probe"  # the method that fits the heads alone
SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
LARGE = "facebook/dinov2-small"  # taken if it is fast enough, and never shrunk or fine-tuned
SIZES = (224, 192, 160, 128, 96, 64)
HEADROOM = 1.5  # over the speed that was asked for, for reading the images
FINE_TUNING: dict[str, Any] = {
    "epochs": 10,
    "batch_size": 32,
    "schedule": "cosine",
    "select": "last",
}
FINE_TUNING |= {"optimizer": "adamw", "lr": 5e-4, "warmup": 0.1, "rescale": False}
SOURCE_METHOD, SOURCE_VIEWS = "efdmix", 2400  # for a student without field images
ABOUT_THE_IMAGES = ("keep_colour", "keep_orientation", *DECODING)
_WITHOUT_FINE_TUNING = {"backbone", "weights", "size", "seed", "limit", *ABOUT_THE_IMAGES}


def student_settings(values: Mapping[str, Any]) -> TrainSettings:
    """Check a student's settings. If they say how to train but name no method, it is `erm`."""
    trains = values.keys() - _WITHOUT_FINE_TUNING or values.get("weights") == SCRATCH
    method = values.get("method", "erm" if trains else FROZEN)
    usual = {"backbone": SMALL, "method": method} | ({} if method == FROZEN else FINE_TUNING)
    return parse_settings(merge(usual, values, {"validation": 0}))


def source_fine_tuning(images: int) -> dict[str, Any]:
    """Return how a student is fine-tuned on so many source images, if it has no field."""
    epochs = min(math.ceil(SOURCE_VIEWS / images), FINE_TUNING["epochs"])
    return {"method": SOURCE_METHOD, "epochs": epochs}


def check_speed(speed: Any) -> None:
    if speed is not None and not (isinstance(speed, int | float) and 0 < speed < np.inf):
        raise UserError(f"--min-speed is a number of images a second, such as 50, not {speed}.")


def choose_student(
    values: Mapping[str, Any], largest: int, speed: float | None, device: torch.device
) -> TrainSettings:
    """Return the settings of the best student that classifies `speed` images a second here.

    What `values` names is kept. Otherwise an image gets at most `largest` pixels a side.
    """
    fastest = 0.0
    for settings in _candidates(values, largest, speed is not None):
        if speed is None:
            return settings
        try:
            rate = images_a_second(_untrained(settings), device) / HEADROOM
        except hub.Unavailable:
            if "backbone" in values or settings.backbone != LARGE:
                raise
            continue
        if rate >= speed:
            log.info(
                f"{settings.backbone} at {settings.size} px classifies about {rate:.0f} images a "
                "second here."
            )
            return settings
        fastest = max(fastest, rate)
    raise UserError(
        f"No student reaches {speed:g} images a second on {device}; the fastest does about "
        f"{fastest:.0f}. Lower --min-speed, or name a smaller --backbone or --size."
    )


def images_a_second(classifier: Classifier, device: torch.device) -> float:
    """Time a classifier on decoded images. The best of three batches counts."""
    count, size = 8 if device.type == "cpu" else 32, classifier.backbone.spec.size
    embedder, pixels = Embedder(classifier, device), np.zeros((count, size, size, 3), np.uint8)
    seconds = []
    for _ in range(3):
        before = time.perf_counter()
        embedder.of_pixels(pixels)
        seconds.append(time.perf_counter() - before)
    return count / min(seconds)


def pretrained_student(settings: TrainSettings) -> Classifier:
    """Return the student's network before it has met any image."""
    int8 = settings.backbone == LARGE
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        return _student(
            create_backbone(settings.backbone, settings.size, settings.weights, int8=int8)
        )


def fine_tuned_student(trained: Classifier) -> Classifier:
    """Return the student's network with the backbone, and any branches, that a method trained."""
    with torch.random.fork_rng(devices=[]):
        if not (isinstance(trained, BranchedClassifier) and trained.shared == LOWER_STAGES):
            return _student(trained.backbone)
        student = _student(trained.backbone, len(trained.w), trained.reweight)
    if isinstance(student, StagedClassifier):
        student.copies, student.w = trained.copies, trained.w
    return student


def _student(backbone: Backbone, branches: int = 1, reweight: bool = False) -> Classifier:
    if backbone.spec.staged and backbone.spec.layout == "maps":
        return StagedClassifier(backbone, 1, branches, reweight).eval()
    return Probe(backbone, 1).eval()


def _untrained(settings: TrainSettings) -> Classifier:
    """Return a network that is as fast as the student will be."""
    network = pretrained_student(settings)
    with torch.random.fork_rng(devices=[]):
        return _student(network.backbone, settings.components.get("iai", {}).get("branches", 1))


def _candidates(values: Mapping[str, Any], largest: int, timed: bool) -> Iterator[TrainSettings]:
    """Yield the students that `values` allows, the most accurate first."""
    settings = student_settings(values)
    named = values.keys() & {"backbone", "size", "weights"}
    if timed and settings.method == FROZEN and not named and largest >= SIZES[0]:
        yield settings.model_copy(update={"backbone": LARGE, "size": SIZES[0]})
    spec = describe(settings.backbone, settings.size)
    shrinks = settings.size is None and spec.library == "timm"
    first = min(spec.size, largest) if shrinks else spec.size
    for size in (first, *(x for x in SIZES if shrinks and x < first)):
        yield settings.model_copy(update={"size": size})
