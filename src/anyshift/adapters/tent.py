from pydantic import Field
from torch import Tensor, nn

from anyshift.adapters import ADAPTERS, Needs
from anyshift.adapters.common.entropy import EntropyDescent, EntropySettings
from anyshift.adapters.common.norms import PoolingAdapter, use_batch_statistics
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, batch_norms


class TentSettings(EntropySettings):
    lr: float = Field(1e-3, ge=0, description="Adam's learning rate")


def norm_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the batch norms' affine parameters, or without any, the layer and group norms'."""
    others = [layer for layer in module.modules() if isinstance(layer, nn.LayerNorm | nn.GroupNorm)]
    layers: list[nn.Module] = [*batch_norms(module).values()] or [*others]
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


class _NeedsNormLayer(Needs):
    def unmet(self, backbone: Backbone) -> str | None:
        if norm_parameters(backbone):
            return None
        return f"needs a batch, layer or group norm to train; {backbone.spec.name} has none"


@ADAPTERS.register
class Tent(PoolingAdapter):
    """Batch statistics, and entropy minimisation on the norm layers' scales and shifts.

    The defaults are those of the authors' code for CIFAR. Unlike that code, this leaves dropout
    off, and also takes networks without batch norm.
    """

    name = "tent"
    citation = "Wang et al., Tent: Fully Test-Time Adaptation by Entropy Minimization, ICLR 2021"
    needs = _NeedsNormLayer()
    Settings = TentSettings

    def __init__(self, classifier: Classifier, settings: TentSettings) -> None:
        super().__init__(classifier, settings)
        use_batch_statistics(self.classifier)
        self.descent = EntropyDescent(norm_parameters(self.classifier), settings)

    def adapt_batch(self, x: Tensor) -> Tensor:
        return self.descent(self.classifier, x)
