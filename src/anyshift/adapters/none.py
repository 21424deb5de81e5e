from torch import Tensor

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.encoders.architectures.base import Classifier


@ADAPTERS.register
class NoAdaptation(Adapter):
    """The model as it was trained."""

    name = "none"
    trains_backbone = False
    head_only = True

    def classify(self, z: Tensor) -> Tensor:
        return self.classifier.head(z)

    def frozen(self) -> Classifier:
        return self.plain_copy()
