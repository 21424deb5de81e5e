from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.backbones.base import Backbone, Needs
from anyshift.methods import METHODS, Batch, Group, Method, Progress, Source, Task, Update
from anyshift.methods.common.style_generator import GeneratorSettings, StyleGenerator
from anyshift.methods.common.style_losses import (
    club,
    conditional_mmd,
    gaussian_nll,
    supervised_contrastive,
)

Regulariser = Literal["cosine", "l1", "l2", "kl"]


class IAISettings(GeneratorSettings):
    branches: int = Field(3, ge=1, description="M, the number of branches")
    shared: int = Field(3, ge=0, le=3, description="stages that the branches share")
    generator: bool = Field(True, description="off: no stylised images, so no L_NLL and no L_G")
    alpha: float = Field(0.1, ge=0, description="α, the weight of L_MMD")
    club: float = Field(1.0, ge=0, description="the weight of CLUB")
    beta1: float = Field(0.2, ge=0, description="β₁, the weight of L_CL")
    beta2: float = Field(0.2, ge=0, description="β₂, the weight of L_NLL")
    beta3: float = Field(1.0, ge=0, description="β₃, the weight of L_COS")
    regulariser: Regulariser = Field(
        "cosine", description="what L_COS measures; for l1 or kl, divide β₃ by √channels"
    )
    reweight: bool | None = Field(
        None, description="read z ⊙ z / w at inference; by default unless the last maps are 1 × 1"
    )
    temperature: float = Field(0.07, gt=0, description="the temperature of L_CL")


@METHODS.register
class IAI(Method):
    """Instance-wise adaptive inference: L2D with diverse branches, re-weighted for each image."""

    name = "iai"
    citation = (
        "Jeon, Kang and Lee, A Unified Framework for Robustness on Diverse Sampling Errors, "
        "ICCV 2023"
    )
    accelerates = True
    needs = Needs(stages=True)
    Settings = IAISettings
    settings: IAISettings
    network: BranchedClassifier

    def __init__(self, backbone: Backbone, task: Task, settings: IAISettings) -> None:
        super().__init__(backbone, task, settings)
        s, width = settings, backbone.width
        reweight = self.open_settings(backbone)["reweight"] if s.reweight is None else s.reweight
        self.network = BranchedClassifier(backbone, task.classes, s.branches, s.shared, reweight)
        self.q_mu = nn.Sequential(nn.Linear(width, width), nn.LeakyReLU())
        self.q_log_var = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.generator = StyleGenerator(backbone.spec.size, s, task.keep_colour)

    @classmethod
    def open_settings(cls, backbone: Backbone) -> dict[str, bool]:
        # Features that are not a mean over positions are sparse, and their squares mostly noise.
        return {"reweight": backbone.spec.layout == "tokens" or backbone.positions > 1}

    def groups(self) -> dict[str, Group]:
        network = nn.ModuleList([self.network, self.q_mu, self.q_log_var])
        return {"network": Group(network.parameters()), "generator": self.generator.group()}

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, x, y, net = self.settings, batch.x, batch.y, self.network

        with torch.no_grad():
            x_new = self.generator(x, net.backbone, random=True) if s.generator else x
        both = net.branch_features(torch.cat([x, x_new]))  # (2 × batch, M, C)
        z, z_new = both.chunk(2)
        ce = F.cross_entropy(net.head(both.flatten(1)), y.repeat(2))
        cl = per_branch(lambda a, b: supervised_contrastive(a, b, y, s.temperature), z, z_new)
        cos = branch_similarity(both, s.regulariser)
        loss_d, terms = ce + s.beta1 * cl + s.beta3 * cos, {"ce": ce, "cl": cl, "cos": cos}
        if s.generator:
            terms["nll"] = per_branch(gaussian_nll, self.q_mu(z), self.q_log_var(z), z_new)
            loss_d = loss_d + s.beta2 * terms["nll"]
        yield Update([(loss_d, "network")], terms)

        if s.generator:
            x_new = self.generator(x, net.backbone, random=False)
            z, z_new = net.branch_features(torch.cat([x, x_new])).chunk(2)
            mi = per_branch(club, self.q_mu(z), self.q_log_var(z), z_new)
            mmd = per_branch(lambda a, b: conditional_mmd(a, b, y, self.task.classes), z, z_new)
            yield Update([(s.club * mi + s.alpha * mmd, "generator")], {"club": mi, "mmd": mmd})

    def restyle(self, x: Tensor) -> Tensor | None:
        if not self.settings.generator:
            return None
        return self.generator(x, self.network.backbone, random=True)

    def classifier(self, source: Source) -> BranchedClassifier:
        """Set w_m, the mean magnitude of branch m over all source images and channels."""
        means = [self.network.branch_features(batch.x).abs().mean(2) for batch in source()]
        self.network.w.copy_(torch.cat(means).mean(0))
        return self.network


def per_branch(loss: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Return the mean over branches of `loss`, for tensors of shape `(batch, M, C)`."""
    branches = zip(*(tensor.unbind(1) for tensor in tensors), strict=True)
    return torch.stack([loss(*branch) for branch in branches]).mean()


def branch_similarity(z: Tensor, regulariser: Regulariser = "cosine") -> Tensor:
    """Return L_COS or one of the paper's alternatives, averaged over images and pairs of branches.

    The alternatives are distances, which training raises. They compare normalised features, since
    a raw distance would be raised by growing the features without bound.
    """
    pairs = list(combinations(z.unbind(1), 2))
    if not pairs:
        return z.new_zeros(())
    a, b = (F.normalize(torch.cat(side), dim=1) for side in zip(*pairs, strict=True))
    if regulariser == "cosine":
        return (a * b).sum(1).mean()
    if regulariser == "kl":  # symmetric, between softmaxes of features with unit mean square
        log_a, log_b = ((unit * z.shape[2] ** 0.5).log_softmax(1) for unit in (a, b))
        return -((log_a.exp() - log_b.exp()) * (log_a - log_b)).sum(1).mean() / 2
    return -torch.linalg.vector_norm(a - b, 1 if regulariser == "l1" else 2, dim=1).mean()
