from torch import Tensor

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.adapters.common.entropy import EntropyDescent, EntropySettings
from anyshift.adapters.t3a import T3A
from anyshift.encoders.architectures.base import Classifier


@ADAPTERS.register
class TentHead(Adapter):
    """Entropy minimisation on the linear head of a frozen encoder (Tent-C)."""

    name = "tent-head"
    trains_backbone = False
    head_only = True
    citation = T3A.citation
    Settings = EntropySettings

    def __init__(self, classifier: Classifier, settings: EntropySettings) -> None:
        super().__init__(classifier, settings)
        self.descent = EntropyDescent(self.classifier.head.parameters(), settings)

    def classify(self, z: Tensor) -> Tensor:
        return self.descent(self.classifier.head, z)

    def frozen(self) -> Classifier:
        return self.plain_copy()
