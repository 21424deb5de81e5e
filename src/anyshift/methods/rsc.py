import math
from collections.abc import Iterator
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from anyshift.encoders.backbones.base import evaluating
from anyshift.methods import METHODS, Batch, Needs, Progress, Settings, Update
from anyshift.methods.erm import ERM

Share = Annotated[float, Field(ge=0, le=1)]
Ramp = tuple[Share, Share]  # on the first plateau, and on the last


class RSCSettings(Settings):
    samples: Ramp = Field((0.3, 0.5), description="q, the share of a batch that is masked")
    positions: Ramp = Field((1 / 3, 1 / 3), description="share of the positions dropped")
    channels: Ramp = Field((1 / 3.2, 1 / 3.2), description="share of the channels dropped")
    plateaus: int = Field(2, ge=1, description="equal parts of the run; shares rise between them")
    mirror: bool = Field(True, description="double each batch with its mirror images")


@METHODS.register
class RSC(ERM):
    """Representation self-challenging: hide the features that the right answer leans on most.

    Follows the authors' code, with its 20 epochs stretched over the run. Duboudin et al. instead
    mask every sample and raise the share of features: `samples = [1, 1]`, `positions` and
    `channels` `[0.3, 0.9]`, `plateaus = 10`. A map of one position is always masked by channel.
    """

    name = "rsc"
    citation = (
        "Huang, Wang, Xing and Huang, Self-Challenging Improves Cross-Domain Generalization, "
        "ECCV 2020"
    )
    needs = Needs(maps=True)
    Settings = RSCSettings
    settings: RSCSettings

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        x, y, backbone = batch.x, batch.y, self.network.backbone
        if self.settings.mirror and not self.task.keep_orientation:
            x, y = torch.cat([x, x.flip(3)]), y.repeat(2)
        maps = backbone.lower(x, 4)
        top = nn.Sequential(backbone.pool, self.network.head)
        with evaluating(top):
            mask = self.mask(top, maps.detach(), y, progress)
        ce = F.cross_entropy(top(maps * mask), y)
        yield Update([(ce, "network")], {"ce": ce})

    def mask(self, top: nn.Module, maps: Tensor, y: Tensor, progress: Progress) -> Tensor:
        """Return a mask that is true where a feature is kept; `top` turns `maps` into logits."""
        s = self.settings
        with torch.enable_grad():
            logits = top(maps.requires_grad_())
            (gradient,) = torch.autograd.grad(logits.gather(1, y[:, None]).sum(), maps)
        g = gradient.mean((2, 3), keepdim=True)
        if torch.rand(()) < 0.5 and maps[0, 0].numel() > 1:
            scores, share = (g * maps).sum(1, keepdim=True), self.share(s.positions, progress)
        else:
            scores, share = g, self.share(s.channels, progress)
        count = scores[0].numel()
        dropped = min(math.ceil(share * count - 1e-9), count - 1)
        kept = ~top_k_mask(scores.flatten(1), dropped).view(scores.shape)

        fall = (logits.softmax(1) - top(maps * kept).softmax(1)).gather(1, y[:, None])
        delta = (fall.flatten() - 1e-4).clamp_min(0)
        challenged = top_k_mask(delta, round(self.share(s.samples, progress) * len(y)))
        return kept | ~challenged.view(-1, 1, 1, 1)

    def share(self, ramp: tuple[float, float], progress: Progress) -> float:
        last = self.settings.plateaus - 1
        plateau = min(int(progress.fraction * (last + 1) + 1e-9), last)
        return ramp[0] + (ramp[1] - ramp[0]) * plateau / max(last, 1)


def top_k_mask(scores: Tensor, count: int) -> Tensor:
    """Mark the `count` largest scores along the last axis, but none tied with an unmarked one."""
    if count >= scores.shape[-1]:
        return torch.ones_like(scores, dtype=torch.bool)
    return scores > scores.sort(descending=True).values[..., count, None]
