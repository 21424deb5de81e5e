"""The base of MixStyle and EFDMix, which mix styles between the images of a batch."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyshift.core.settings import Settings
from anyshift.encoders.backbones.base import Backbone, Needs
from anyshift.methods.base import Part, Progress
from anyshift.transforms.transfer import send


class MixingSettings(Settings):
    stages: tuple[Annotated[int, Field(ge=1, le=4)], ...] = Field(
        (1, 2, 3), description="the stages whose outputs are mixed"
    )
    p: float = Field(0.5, ge=0, le=1, description="chance of mixing, for each stage and batch")
    alpha: float = Field(0.1, gt=0, description="λ is drawn from Beta(α, α), for each image")


class FeatureMixing(Part):
    """A part that draws whether to mix, the partners and λ. A subclass writes `mix`."""

    needs = Needs(maps=True)
    Settings = MixingSettings
    settings: MixingSettings

    def attach(self, backbone: Backbone, progress: Progress) -> list[RemovableHandle]:
        stages = (backbone.stages[number - 1] for number in set(self.settings.stages))
        return [stage.register_forward_hook(self.maybe_mix) for stage in stages]

    def maybe_mix(self, stage: nn.Module, inputs: Any, maps: Tensor) -> Tensor:
        s = self.settings
        # One position has no style apart from its content: mixing would only swap the images.
        if torch.rand(()) >= s.p or maps[0, 0].numel() == 1:
            return maps
        lam = torch.distributions.Beta(s.alpha, s.alpha).sample((len(maps), 1, 1))
        lam = send(lam, maps.device).to(maps.dtype)
        partner = send(torch.randperm(len(maps)), maps.device)
        return self.mix(maps.flatten(2), partner, lam).reshape(maps.shape)

    @staticmethod
    def mix(x: Tensor, partner: Tensor, lam: Tensor) -> Tensor:
        """Give `x`, `(batch, channel, position)`, λ of its own style and 1 − λ of its partner's."""
        raise NotImplementedError
