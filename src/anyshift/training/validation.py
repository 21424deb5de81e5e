"""Scoring a classifier on held-out source images, which alone select the checkpoint."""

import torch

from anyshift.core.seeds import derive_seed
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.embed import Embedder, Transform
from anyshift.evaluation.metrics import summarise
from anyshift.heads.head import Head
from anyshift.training.settings import TrainSettings
from anyshift.transforms.augment import perturb


def validate_classifier(
    classifier: Classifier, images: ImageSet, settings: TrainSettings
) -> dict[str, float]:
    """Return the loss and both accuracies, and the accuracies on harsher copies if they select."""

    def score(transform: Transform | None) -> dict[str, float]:
        size = settings.batch_size
        features = Embedder(classifier)(images, size, transform=transform, quiet=True)
        return summarise(Head.of(classifier.head)(features), images.labels)

    scores = score(None)
    if settings.select == "augmented":
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "validation"))
        harsh = score(lambda x: perturb(x, generator, keep_colour=settings.keep_colour))
        scores |= {f"augmented_{key}": value for key, value in harsh.items() if key != "loss"}
    return scores


def selection_score(scores: dict[str, float], settings: TrainSettings) -> float:
    """Return the figure that picks an epoch. Higher is better, and a tie goes to the later one."""
    if settings.select == "last" or not scores:
        return 0.0
    key = "balanced_accuracy" if settings.balance else "accuracy"
    return scores[f"augmented_{key}" if settings.select == "augmented" else key]
