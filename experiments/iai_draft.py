"""Does IAI's early draft explain its gain? `python experiments/iai_draft.py DATA_ROOT [FLAG...]`.

The first author's draft of October 2022 differs from the paper, and so from `iai`. Two of those
differences are no setting of `iai`, so they are registered here as methods, and the study
`studies/iai-draft.toml` is run in this process. Any flags go to `anyshift study`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyshift import cli
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.methods import METHODS, Backbone, Batch, Group, Progress, Source, Task, Update
from anyshift.methods.common.style_losses import (
    club,
    conditional_mmd,
    gaussian_nll,
    supervised_contrastive,
)
from anyshift.methods.iai import IAI, IAISettings, branch_similarity

STUDIES = Path(__file__).with_name("studies")


@METHODS.register
class RandomBranches(IAI):
    """Only one branch is pretrained; the others start from He's initialisation."""

    name = "iai-random-branches"

    def __init__(self, backbone: Backbone, task: Task, settings: IAISettings) -> None:
        super().__init__(backbone, task, settings)
        for layer in self.network.copies.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()


@ARCHITECTURES.register
class EmbeddedBranches(Classifier):
    """The head reads L2D's embedding of the concatenated branches.

    This is no `BranchedClassifier`, whose features studies and reports split by branch.
    """

    name = "embedded-branches"
    branch_features = BranchedClassifier.branch_features

    def __init__(self, backbone: Backbone, classes: int, branches: int, shared: int) -> None:
        super().__init__(backbone, classes, branches=branches, shared=shared)
        self.shared = shared
        self.copies = BranchedClassifier(backbone, classes, branches, shared, False).copies
        self.mu = nn.Sequential(
            nn.Linear(branches * backbone.width, backbone.width), nn.LeakyReLU()
        )

    def features(self, x: Tensor) -> Tensor:
        return self.mu(self.branch_features(x).flatten(1))


@METHODS.register
class Embedded(IAI):
    """L2D's losses are taken once, on a sampled embedding, and nothing is re-weighted."""

    name = "iai-embedded"

    def __init__(self, backbone: Backbone, task: Task, settings: IAISettings) -> None:
        super().__init__(backbone, task, settings)
        shared = self.network.shared
        self.network = EmbeddedBranches(backbone, task.classes, settings.branches, shared)
        width = backbone.width
        self.q_log_var = nn.Sequential(nn.Linear(settings.branches * width, width), nn.ReLU())

    def groups(self) -> dict[str, Group]:
        network = [*self.network.parameters(), *self.q_log_var.parameters()]
        return {"network": Group(network), "generator": self.generator.group()}

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, x, y, net = self.settings, batch.x, batch.y, self.network
        with torch.no_grad():
            x_new = self.generator(x, net.backbone, random=True)
        branches, z, z_new, mu, log_var = self.embed(x, x_new)
        terms = {
            "ce": F.cross_entropy(net.head(torch.cat([z, z_new])), y.repeat(2)),
            "cl": supervised_contrastive(z, z_new, y, s.temperature),
            "nll": gaussian_nll(mu, log_var, z_new),
            "cos": branch_similarity(branches),
        }
        weights = {"ce": 1, "cl": s.beta1, "nll": s.beta2, "cos": s.beta3}
        yield Update([(sum(weights[name] * terms[name] for name in terms), "network")], terms)

        _, z, z_new, mu, log_var = self.embed(x, self.generator(x, net.backbone, random=False))
        mi, mmd = club(mu, log_var, z_new), conditional_mmd(z, z_new, y, self.task.classes)
        yield Update([(s.club * mi + s.alpha * mmd, "generator")], {"club": mi, "mmd": mmd})

    def classifier(self, source: Source) -> Classifier:
        return self.network

    def embed(self, x: Tensor, x_new: Tensor) -> tuple[Tensor, ...]:
        branches = self.network.branch_features(torch.cat([x, x_new]))
        mu, log_var = self.network.mu(branches.flatten(1)), self.q_log_var(branches.flatten(1))
        z, z_new = (mu + 0.2 * (log_var / 2).exp() * torch.randn_like(mu)).chunk(2)
        return branches, z, z_new, mu[: len(x)], log_var[: len(x)]


if __name__ == "__main__":
    data, *flags = sys.argv[1:]
    study = [str(STUDIES / "iai-draft.toml"), "--data", data, "--out", str(STUDIES)]
    sys.argv[1:] = ["study", *study, "--workers", "1", *flags]
    cli.main()
