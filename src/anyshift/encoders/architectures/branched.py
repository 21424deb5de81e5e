"""IAI's network: a shared trunk, copies of the upper stages, and re-weighting at inference."""

import copy

import torch
from torch import Tensor, nn

from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone

MIN_WEIGHT_SHARE = 1e-3  # of the largest w_m: dividing by less would let a dead branch decide


@ARCHITECTURES.register
class BranchedClassifier(Classifier):
    name = "branched"
    w: Tensor

    def __init__(
        self, backbone: Backbone, classes: int, branches: int, shared: int, reweight: bool
    ) -> None:
        options = {"branches": branches, "shared": shared, "reweight": reweight}
        super().__init__(backbone, classes, branches * backbone.width, **options)
        self.shared, self.reweight = shared, reweight
        # The backbone's own upper stages are the first branch.
        upper = nn.Sequential(*list(backbone.stages)[shared:], backbone.pool)
        self.copies = nn.ModuleList(copy.deepcopy(upper) for _ in range(branches - 1))
        self.register_buffer("w", torch.ones(branches))

    def branch_features(self, x: Tensor) -> Tensor:
        """z, as `(batch, branch, channel)`."""
        trunk = self.backbone.lower(x, self.shared)
        first = self.backbone.upper(trunk, self.shared)
        return torch.stack([first, *(branch(trunk) for branch in self.copies)], dim=1)

    def features(self, x: Tensor) -> Tensor:
        z = self.branch_features(x)
        return (self.reweighted(z) if self.reweight else z).flatten(1)

    def reweighted(self, z: Tensor) -> Tensor:
        w = self.w.maximum(MIN_WEIGHT_SHARE * self.w.max()).clamp_min(1e-12)
        return z * z.abs() / w[:, None]  # z ⊙ z for a ResNet; a ViT's features keep their sign
