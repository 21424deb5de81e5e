"""The weight shift of Jeon et al. (2023): how strongly each branch answers to a set of images."""

from anyshift.data import ImageSet
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor


def branch_activations(model: Model, images: ImageSet, device: str) -> list[float] | None:
    """Return each branch's mean absolute activation, or None for a model without branches."""
    if not isinstance(model.classifier, BranchedClassifier):
        return None
    predictor = Predictor(model.classifier, device=device)
    predictor.classifier.reweight = False  # type: ignore[assignment]
    z = predictor.embed(images).view(len(images), len(model.classifier.w), -1)
    return z.abs().mean(2).double().mean(0).tolist()
