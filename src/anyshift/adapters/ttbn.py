from typing import Any

from pydantic import Field
from torch import Tensor

from anyshift.adapters import ADAPTERS, Adapter, Needs, Settings
from anyshift.adapters.common.norms import batch_moments
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms


class TTBNSettings(Settings):
    momentum: float = Field(0.1, ge=0, le=1, description="each batch's share of the average")


@ADAPTERS.register
class TTBN(Adapter):
    """Batch norm with a moving average of the test batches' statistics, as in L2GP.

    The average starts at the source statistics. Each layer updates it, and then normalises.
    """

    name = "ttbn"
    trains_backbone = False
    citation = "Duboudin et al., Learning Less Generalizable Patterns, VISAPP 2023"
    needs = Needs(batch_norm=True)
    Settings = TTBNSettings

    def __init__(self, classifier: Classifier, settings: TTBNSettings) -> None:
        super().__init__(classifier, settings)
        for layer in batch_norms(self.classifier).values():
            layer.register_forward_pre_hook(self.update_statistics)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x)

    def frozen(self) -> Classifier:
        return self.plain_copy()

    def update_statistics(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        mean, var = batch_moments(inputs[0], layer.running_mean)
        layer.running_mean.lerp_(mean, self.settings.momentum)
        layer.running_var.lerp_(var, self.settings.momentum)
