"""A frozen transformer that reads an image whole and as tiles, under one head."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.cutting import READ_OUT


@ARCHITECTURES.register
class Tiled(Classifier):
    """Its head reads the whole image's features, the spread of its patch tokens, and evidence.

    The tokens are those after each of `stages`. The evidence comes from a site's patch head, which
    may fill up to `scores` columns. `gains` are the factors of the spread and of the evidence.
    """

    name = "tiled"

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        stages: Sequence[int],
        scores: int,
        gains: Sequence[float],
    ) -> None:
        width = backbone.width + sum(backbone.channels[stage] for stage in stages) + scores
        options = {"stages": list(stages), "scores": scores, "gains": list(gains)}
        super().__init__(backbone, classes, width, **options)
        backbone.freeze_all()

    def frozen_encoders(self) -> list[Backbone]:
        return [self.backbone]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Join the whole images' features, their tokens' `spread`, and their evidence."""
        whole, deviations, evidence = parts
        on_spread, _ = self.options["gains"]
        return torch.cat([F.normalize(whole), on_spread * deviations, self.columns(evidence)], 1)

    def columns(self, evidence: Tensor) -> Tensor:
        """Return the last columns of the features."""
        unused = self.options["scores"] - evidence.shape[1]
        return F.pad(self.options["gains"][1] * evidence, (0, unused))

    def features(self, x: Tensor) -> Tensor:
        raise UserError(
            "This model reads each image as tiles, so its network cannot run on resized images. "
            "Use `predict` or `embed`, with no adapter or with `auto`."
        )


def has_patch_tokens(backbone: Backbone) -> bool:
    return backbone.spec.cuts[-1:] == ((READ_OUT,),)


def patches_a_side(backbone: Backbone) -> int:
    return math.isqrt(backbone.positions)  # the class token and any registers are fewer than a row


def tile_tokens(parts: Sequence[nn.Module], x: Tensor, stages: Sequence[int], side: int) -> Tensor:
    """Return `(tiles, side * side, width)` tokens of unit length. `parts` are stem and stages."""
    taps = []
    for number, part in enumerate(parts[: max(stages) + 1]):
        x = part(x)
        if number in stages:
            taps.append(F.layer_norm(x[:, -side * side :], x.shape[-1:]))
    tokens = torch.cat(taps, 2)
    return tokens / math.sqrt(tokens.shape[2])


def centred(tokens: Tensor) -> Tensor:
    """Take its own mean from each image's `(..., patches, width)` tokens."""
    return tokens - tokens.mean(-2, keepdim=True)


def spread(tokens: Tensor) -> Tensor:
    """Return the standard deviation of `centred` tokens over each image's patches."""
    return tokens.square().mean(-2).sqrt()
