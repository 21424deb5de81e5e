"""Naming the likely cause when training goes wrong."""

import math
from collections.abc import Mapping

import numpy as np

from anyshift.data import Decoding, ImageSet
from anyshift.encoders.backbones.zoo import SCRATCH
from anyshift.training.settings import TrainSettings

FEW_STEPS = 50
COARSE = 2  # times fewer pixels a side than the original has


def diverged(what: str, step: int, settings: TrainSettings) -> str:
    advice = f"The learning rate ({settings.lr:g}) is probably too high: lower --lr"
    if not settings.clip:
        advice += ", or clip the gradient with --set clip=10"
    if weights := _weights(settings):
        advice += f". If that is not enough, weaken the method's own terms ({weights})"
    return f"Training diverged by step {step}: {what} is not finite. {advice}."


def like_guessing(balanced_accuracy: float, classes: int, images: int) -> bool:
    """Return whether a score is within two standard errors of chance, and far from perfect."""
    chance = 1 / classes
    margin = min(2 * math.sqrt(chance * (1 - chance) / images), (1 - chance) / 3)
    return classes > 1 and balanced_accuracy <= chance + margin


def at_chance(
    scores: Mapping[str, float], validation: ImageSet, steps: int, settings: TrainSettings
) -> str | None:
    """Return a warning with the likely cause, if the model does no better than guessing."""
    classes = len(np.unique(validation.labels))
    if not like_guessing(scores["balanced_accuracy"], classes, len(validation)):
        return None
    if coarse := too_coarse(validation.typical_size, validation.decoding):
        cause = f"{coarse[:-1]}, and leave out --method and its settings"
    elif steps < FEW_STEPS:
        cause = f"It took only {steps} steps: raise --epochs"
    elif scores["loss"] > 2 * math.log(classes):
        cause = "It is confidently wrong: lower --lr, and check that the labels fit the images"
    elif weights := _weights(settings):
        cause = f"If --method erm learns, the method's own terms are too strong ({weights})"
    elif settings.weights == SCRATCH:
        cause = "Training from scratch is slow: raise --epochs, or use pretrained weights"
    else:
        cause = f"Check that the labels fit the images, then try another --lr than {settings.lr:g}"
    return (
        f"The model is at chance: {scores['balanced_accuracy']:.0%} balanced accuracy on source "
        f"validation, where guessing gives {1 / classes:.0%}. {cause}. If colour or orientation "
        "tells the classes apart, add --keep-colour or --keep-orientation."
    )


def too_coarse(size: tuple[int, int], decoding: Decoding) -> str | None:
    """Return advice if `decoding` loses much of the resolution of images of this size."""
    if (factor := (decoding.tile or max(size)) / decoding.size) < COARSE:
        return None
    return (
        f"The images have {size[0]} x {size[1]} pixels and are read at 1/{factor:.0f} of that "
        "resolution, which may erase small defects. Say where those are with --marks, read less of "
        "each frame with --region, or name a smaller --tile."
    )


def _weights(settings: TrainSettings) -> str:
    tables = [name for name, table in settings.components.items() if table]
    return ", ".join(f"--set {name}.KEY=VALUE" for name in tables)
