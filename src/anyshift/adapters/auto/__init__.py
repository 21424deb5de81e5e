"""The `auto` adapter. Its evidence is in `tilt`, and its strategies in `head` and `batch_norm`."""

from torch import Tensor

from anyshift.adapters.auto.batch_norm import Renormalising
from anyshift.adapters.auto.head import HeadCorrection
from anyshift.adapters.base import ADAPTERS, Adapter, Batches, plain_tensors
from anyshift.core.settings import Settings
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms


@ADAPTERS.register
class Auto(Adapter):
    """Adapts as far as the evidence goes that the images have shifted, and not just their classes.

    With batch norm it blends in the field's statistics. Without, it corrects the head. After
    `survey` it keeps to what the whole folder showed, until `reset`.
    """

    name = "auto"
    revision = 3
    trains_backbone = False

    def __init__(self, classifier: Classifier, settings: Settings) -> None:
        super().__init__(classifier, settings)
        kind = Renormalising if batch_norms(classifier) else HeadCorrection
        self.strategy = kind(self.classifier)
        self.head_only = kind is HeadCorrection

    def classify(self, z: Tensor) -> Tensor:
        return self.strategy(self.classifier, z)

    def survey_features(self, batches: Batches) -> None:
        self.strategy.survey(self.classifier, batches)

    def forward(self, x: Tensor) -> Tensor:
        return self.strategy(self.classifier, self._input(x))

    def survey(self, batches: Batches) -> None:
        with plain_tensors():
            self.reset()
            self.strategy.survey(self.classifier, lambda: map(self._input, batches()))

    def decision(self) -> str:
        return self.strategy.decision(self.classifier)

    def frozen(self) -> Classifier:
        return self.plain_copy()

    def _input(self, x: Tensor) -> Tensor:
        return x if not self.head_only else self.classifier.features(x)
