import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from anyshift.adapters import ADAPTERS, Adapter, Needs, Settings
from anyshift.core.seeds import derive_seed
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import batch_norms

BETWEEN_SHARE = 0.5  # this share of the source variance starts between the components


class UnMixSettings(Settings):
    components: int = Field(16, ge=1, description="J, the statistics kept for each layer")
    temperature: float = Field(0.07, gt=0, description="softness of the assignment to components")
    momentum: float = Field(0.1, ge=0, le=1, description="rate of change for every 64 images")


@ADAPTERS.register
class UnMixTNS(Adapter):
    """Batch norm with a mixture of statistics, so that a run of one class moves only a few.

    It follows the authors' code.
    """

    name = "unmix-tns"
    trains_backbone = False
    citation = (
        "Tomar et al., Un-Mixing Test-Time Normalization Statistics: Combatting Label Temporal "
        "Correlation, ICLR 2024"
    )
    needs = Needs(batch_norm=True)
    Settings = UnMixSettings

    def __init__(self, classifier: Classifier, settings: UnMixSettings) -> None:
        super().__init__(classifier, settings)
        generator = torch.Generator().manual_seed(derive_seed(self.name))
        layers = batch_norms(self.classifier).values()
        self.mixtures = nn.ModuleList(_Mixture(layer, settings, generator) for layer in layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x)


class _Mixture(nn.Module):
    """One layer's components, as `(component, channel)`."""

    means: Tensor
    vars: Tensor

    def __init__(self, layer: Any, settings: UnMixSettings, generator: torch.Generator) -> None:
        super().__init__()
        self.settings = settings
        count, mean, var = settings.components, layer.running_mean, layer.running_var
        noise = torch.randn(count, len(mean), generator=generator).to(mean)
        noise *= math.sqrt(BETWEEN_SHARE * count / max(count - 1, 1))
        self.register_buffer("means", mean + var.sqrt() * noise)
        self.register_buffer("vars", (1 - BETWEEN_SHARE) * var.repeat(count, 1))
        layer.register_forward_pre_hook(self.normalise)

    def normalise(self, layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        """Give each image the source statistics, which the layer itself then removes."""
        x = inputs[0]
        shape = (*x.shape[:2], *[1] * (x.ndim - 2))
        maps = x.unsqueeze(-1)  # so that plain features have a space to average over too
        space = list(range(2, maps.ndim))
        own_mean = maps.mean(space, keepdim=True)
        own_var = (maps - own_mean).square_().mean(space)
        mean, var = self.observe(own_mean.flatten(1), own_var)
        scale = ((layer.running_var + layer.eps) / (var + layer.eps)).sqrt()
        return torch.addcmul((layer.running_mean - mean * scale).view(shape), x, scale.view(shape))

    def observe(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Return the statistics to normalise each image with, and update the components."""
        cosines = F.normalize(mean) @ F.normalize(self.means).T
        a = (cosines / self.settings.temperature).softmax(1)[:, :, None]  # (image, component, 1)
        m, v = self.means.lerp(mean[:, None], a), self.vars.lerp(var[:, None], a)
        rate = 1 - (1 - self.settings.momentum) ** (len(mean) / 64)
        self.means.lerp_(m.mean(0), rate)
        self.vars.lerp_(v.mean(0), rate)
        return m.mean(1), v.mean(1) + m.var(1, correction=0)
