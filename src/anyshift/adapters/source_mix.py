from typing import Any

from pydantic import Field
from torch import Tensor, nn

from anyshift.adapters import ADAPTERS, Needs, Settings
from anyshift.adapters.common.norms import PoolingAdapter, batch_moments
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms


class SourceMixSettings(Settings):
    alpha: float = Field(0.1, ge=0, le=1, description="the test batch's share of the statistics")


@ADAPTERS.register
class SourceMix(PoolingAdapter):
    """Batch norm with a fixed mix of the source's statistics and each test batch's.

    Means and unbiased variances are mixed separately. No batch affects the next.
    """

    name = "source-mix"
    trains_backbone = False
    citation = (
        "Schneider et al., Improving Robustness against Common Corruptions by Covariate Shift "
        "Adaptation, NeurIPS 2020"
    )
    needs = Needs(batch_norm=True)
    Settings = SourceMixSettings

    def __init__(self, classifier: Classifier, settings: SourceMixSettings) -> None:
        super().__init__(classifier, settings)
        layers = batch_norms(self.classifier).values()
        self.sources = nn.ModuleList(_LayerMix(layer, settings.alpha) for layer in layers)


class _LayerMix(nn.Module):
    """One layer's source statistics, and the hook that mixes each batch's into them."""

    mean: Tensor
    var: Tensor

    def __init__(self, layer: Any, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.register_buffer("mean", layer.running_mean.clone())
        self.register_buffer("var", layer.running_var.clone())
        layer.register_forward_pre_hook(self.mix)

    def mix(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        mean, var = batch_moments(inputs[0], self.mean)
        layer.running_mean.copy_(self.mean.lerp(mean, self.alpha))
        layer.running_var.copy_(self.var.lerp(var, self.alpha))
