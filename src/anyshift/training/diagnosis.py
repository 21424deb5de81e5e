"""Naming the likely cause when training goes wrong."""

import math
from collections.abc import Mapping

from anyshift.encoders.backbones.zoo import SCRATCH
from anyshift.training.settings import TrainSettings

FEW_STEPS = 50


def diverged(what: str, step: int, settings: TrainSettings) -> str:
    advice = f"The learning rate ({settings.lr:g}) is probably too high: lower --lr"
    if not settings.clip:
        advice += ", or clip the gradient with --set clip=10"
    if weights := _weights(settings):
        advice += f". If that is not enough, weaken the method's own terms ({weights})"
    return f"Training diverged by step {step}: {what} is not finite. {advice}."


def at_chance(
    scores: Mapping[str, float], classes: int, images: int, steps: int, settings: TrainSettings
) -> str | None:
    """A warning if the balanced accuracy is within two standard errors of guessing."""
    chance = 1 / classes
    margin = min(2 * math.sqrt(chance * (1 - chance) / images), (1 - chance) / 3)
    if classes < 2 or scores["balanced_accuracy"] > chance + margin:
        return None
    if steps < FEW_STEPS:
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
        f"validation, where guessing gives {chance:.0%}. {cause}. If colour or orientation tells "
        "the classes apart, add --keep-colour or --keep-orientation."
    )


def _weights(settings: TrainSettings) -> str:
    tables = [name for name, table in settings.components.items() if table]
    return ", ".join(f"--set {name}.KEY=VALUE" for name in tables)
