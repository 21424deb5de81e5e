from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from anyshift.encoders.architectures.embedded import EmbeddedClassifier
from anyshift.methods import METHODS, Backbone, Batch, Group, Method, Progress, Task, Update
from anyshift.methods.common.style_generator import GeneratorSettings, StyleGenerator
from anyshift.methods.common.style_losses import (
    club,
    conditional_mmd,
    gaussian_nll,
    supervised_contrastive,
)


class L2DSettings(GeneratorSettings):
    alpha1: float = Field(1.0, ge=0, description="α₁, the weight of the contrastive loss")
    alpha2: float = Field(1.0, ge=0, description="α₂, the weight of the NLL")
    beta: float = Field(0.1, ge=0, description="β, the weight of CLUB")
    mmd: float = Field(1.0, ge=0, description="the weight of the conditional MMD")
    temperature: float = Field(0.07, gt=0, description="the temperature of the contrastive loss")


@METHODS.register
class L2D(Method):
    """Learning to diversify: train on images restyled by an adversarial generator.

    Follows the authors' released code, except that the checkpoint is chosen on source images.
    """

    name = "l2d"
    citation = (
        "Wang, Luo, Qiu, Huang and Baktashmotlagh, Learning to Diversify for Single Domain "
        "Generalization, ICCV 2021"
    )
    accelerates = True
    Settings = L2DSettings
    settings: L2DSettings
    network: EmbeddedClassifier

    def __init__(self, backbone: Backbone, task: Task, settings: L2DSettings) -> None:
        super().__init__(backbone, task, settings)
        self.network = EmbeddedClassifier(backbone, task.classes)
        self.log_var = nn.Sequential(nn.Linear(backbone.width, backbone.width), nn.ReLU())
        self.generator = StyleGenerator(backbone.spec.size, settings, task.keep_colour)

    def groups(self) -> dict[str, Group]:
        network = [*self.network.parameters(), *self.log_var.parameters()]
        return {"network": Group(network), "generator": self.generator.group()}

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, x, y, backbone = self.settings, batch.x, batch.y, self.network.backbone

        with torch.no_grad():
            x_new = self.generator(x, backbone, random=True)
        z, z_new, mu, log_var = self.embed(x, x_new)
        ce = F.cross_entropy(self.network.head(torch.cat([z, z_new])), y.repeat(2))
        cl = supervised_contrastive(z, z_new, y, s.temperature)
        nll = gaussian_nll(mu, log_var, z_new)
        loss = ce + s.alpha1 * cl + s.alpha2 * nll
        yield Update([(loss, "network")], {"ce": ce, "cl": cl, "nll": nll})

        z, z_new, mu, log_var = self.embed(x, self.generator(x, backbone, random=False))
        mmd = conditional_mmd(z, z_new, y, self.task.classes)
        mi = club(mu, log_var, z_new, torch.randperm(len(y), device=y.device))
        yield Update([(s.mmd * mmd + s.beta * mi, "generator")], {"mmd": mmd, "club": mi})

    def restyle(self, x: Tensor) -> Tensor:
        return self.generator(x, self.network.backbone, random=True)

    def embed(self, x: Tensor, x_new: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return sampled embeddings of both views, and the source view's mean and log-variance."""
        h = self.network.backbone(torch.cat([x, x_new]))
        mu, log_var = self.network.mu(h), self.log_var(h)
        z, z_new = (mu + 0.2 * (log_var / 2).exp() * torch.randn_like(mu)).chunk(2)
        return z, z_new, mu[: len(x)], log_var[: len(x)]
