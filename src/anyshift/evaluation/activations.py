"""The weight shift of Jeon et al. (2023): how strongly each branch answers to a set of images."""

from anyshift.data import ImageSet
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.devices import pick_device
from anyshift.encoders.embed import Embedder
from anyshift.model.model import Model


def branch_activations(model: Model, images: ImageSet, device: str) -> list[float] | None:
    """Return each branch's mean absolute activation, or None for a model without branches."""
    if not isinstance(model.classifier, BranchedClassifier):
        return None
    embedder = Embedder(model.classifier, pick_device(device))
    embedder.classifier.reweight = False  # type: ignore[assignment]
    z = embedder(images).view(len(images), len(model.classifier.w), -1)
    return z.abs().mean(2).double().mean(0).tolist()
