from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyshift.core.errors import UserError
from anyshift.methods import METHODS, Backbone, Method, Needs, Part, Progress, Settings
from anyshift.transforms import transfer

NEIGHBOURS = 9


class InfoDropSettings(Settings):
    rate: float = Field(1.5, ge=0, description="r, draws for each position of a map")
    temperature: float = Field(0.03, gt=0, description="T; a high one drops uniformly")
    bandwidth: float = Field(1.0, gt=0, description="h, the width of the density estimate")
    radius: int = Field(3, ge=1, description="farthest neighbouring patch, in pixels")
    finetune: float = Field(1 / 6, ge=0, le=1, description="last share of the run, with no drops")


@METHODS.register
class InfoDrop(Part):
    """Informative dropout: zero the stem's output where a patch resembles its neighbours.

    Follows the authors' code at its default depth, the stem, with its 100 + 20 epochs stretched
    over the run. That code also drops in evaluation; here a prediction never does, so the model is
    at its best only once the fine-tuning has begun.
    """

    name = "infodrop"
    citation = (
        "Shi, Zhang, Dai, Zhu, Mu and Wang, Informative Dropout for Robust Representation "
        "Learning: A Shape-bias Perspective, ICML 2020"
    )
    needs = Needs(maps=True)
    Settings = InfoDropSettings
    settings: InfoDropSettings

    def __init__(self, method: Method, settings: InfoDropSettings) -> None:
        super().__init__(method, settings)
        backbone = method.network.backbone
        if not find_layers(backbone.stem, nn.Conv2d):
            raise UserError(
                f"infodrop needs a convolution in the stem; {backbone.spec.name} has none."
            )

    def attach(self, backbone: Backbone, progress: Progress) -> list[RemovableHandle]:
        if progress.fraction >= 1 - self.settings.finetune:
            return []
        return [backbone.stem.register_forward_hook(self.drop)]

    def drop(self, stem: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
        radius = self.settings.radius
        offsets = torch.randint(-radius, radius + 1, (NEIGHBOURS, 2)).tolist()
        p = self.probabilities(stem, inputs[0].detach(), offsets, out.shape[2:])
        return out * keep_mask(p, out.shape[1], self.settings.rate).view(out.shape)

    def probabilities(self, stem: nn.Module, u: Tensor, offsets: Any, size: Any) -> Tensor:
        """Return a draw's chance of hitting each position of a map, as `(batch, position)`."""
        s, (height, width) = self.settings, u.shape[2:]
        padded, conv = F.pad(u, [s.radius] * 4), find_layers(stem, nn.Conv2d)[0]
        shifts = (padded[..., s.radius + i :, s.radius + j :] for i, j in offsets)
        squares = torch.cat([(u - v[..., :height, :width]).square().sum(1) for v in shifts])
        window = u.new_ones(1, 1, *conv.kernel_size)
        d = F.conv2d(squares[:, None], window, None, conv.stride, conv.padding, conv.dilation)
        d = d.unflatten(0, (len(offsets), -1))  # (offset, batch, 1, height, width)

        # In logarithms, since the power 1/T underflows. Softmax cancels the mean's 1/9.
        log_p = (-d / (2 * s.bandwidth**2 * d.mean().clamp_min(1e-12))).logsumexp(0) / s.temperature
        for pool in find_layers(stem, nn.MaxPool2d):
            log_p = -pool(-log_p)
        if log_p.shape[2:] != size:  # a stem that shrinks its maps in some other way
            log_p = -transfer.pool(F.adaptive_max_pool2d, -log_p, size)
        return log_p.flatten(1).softmax(1) + 1e-8


def keep_mask(p: Tensor, channels: int, rate: float) -> Tensor:
    """Return a `(batch, channel, position)` mask without ⌊rate × positions⌋ draws from `p`."""
    batch, positions = p.shape
    kept = p.new_ones(batch, channels, positions, dtype=torch.bool)
    if draws := int(rate * positions):
        hits = torch.multinomial(p, channels * draws, replacement=True)
        kept.scatter_(2, hits.view(batch, channels, draws), False)
    return kept


def find_layers(module: nn.Module, kind: type) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, kind)]
