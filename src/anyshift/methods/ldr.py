from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from anyshift.encoders.architectures.paired import PairedClassifier
from anyshift.methods import METHODS, Backbone, Batch, Group, Method, Progress, Task, Update
from anyshift.methods.common.difficulty import (
    DifficultySettings,
    RelativeDifficulty,
    generalised_cross_entropy,
)
from anyshift.transforms.transfer import send


class LDRSettings(DifficultySettings):
    lambda_dis: float = Field(1.0, ge=0, description="the weight of the GCE in L_dis")
    lambda_sb: float = Field(1.0, ge=0, description="the weight of the GCE in L_swap")
    lambda_swap: float = Field(1.0, ge=0, description="the weight of L_swap")
    swap_from: float = Field(0.2, ge=0, le=1, description="share of the run before swapping starts")


@METHODS.register
class LDR(Method):
    """Learn intrinsic and bias features apart, then swap the bias features between images.

    Follows the authors' code, with its 50,000 steps stretched over the run. That code keeps the
    checkpoint that is best on the test set; this keeps the last.
    """

    name = "ldr"
    citation = (
        "Lee, Kim, Lee, Lee and Choo, Learning Debiased Representation via Disentangled Feature "
        "Augmentation, NeurIPS 2021"
    )
    revision = 2
    single_process = True
    # At Adam's usual rate, a short run ends before the biased side fits the usual images, so their
    # weights stay high and the bias is learnt twice.
    lr_factor = 5.0
    defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "adam",
        "decay_at": (0.4, 0.6, 0.8),
        "decay": 0.5,
        "select": "last",
    }
    Settings = LDRSettings
    settings: LDRSettings
    network: PairedClassifier

    def __init__(self, backbone: Backbone, task: Task, settings: LDRSettings) -> None:
        super().__init__(backbone, task, settings)
        self.network = PairedClassifier(backbone, task.classes)  # its head is C_i
        self.network.second = task.new_backbone()
        self.bias_head = nn.Linear(2 * backbone.width, task.classes)  # C_b
        self.difficulty = RelativeDifficulty(task, settings.smoothing)

    def groups(self) -> dict[str, Group]:
        net = self.network
        return {
            "intrinsic": Group([*net.backbone.parameters(), *net.head.parameters()]),
            "bias": Group([*net.second.parameters(), *self.bias_head.parameters()]),
        }

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, y = self.settings, batch.y
        z_i, z_b = self.network.backbone(batch.x), self.network.second(batch.x)

        u, v = self.logits(z_i, z_b)
        ce_i, ce_b = (F.cross_entropy(logits, y, reduction="none") for logits in (u, v))
        w = self.difficulty(ce_b, ce_i, batch.index, progress.epochs)
        gce = generalised_cross_entropy(v, y, s.q)
        intrinsic, bias = (w * ce_i).mean(), s.lambda_dis * gce  # L_dis is their sum
        terms = {"ce": ce_i.mean(), "gce": gce, "w": w.mean()}

        if progress.fraction > s.swap_from:
            pi = send(torch.randperm(len(y)), y.device)
            u, v = self.logits(z_i, z_b[pi])
            terms["swap_ce"] = (w * F.cross_entropy(u, y, reduction="none")).mean()
            terms["swap_gce"] = generalised_cross_entropy(v, y[pi], s.q)
            intrinsic = intrinsic + s.lambda_swap * terms["swap_ce"]
            bias = bias + s.lambda_swap * s.lambda_sb * terms["swap_gce"]
        yield Update([(intrinsic, "intrinsic"), (bias, "bias")], terms)

    def logits(self, z_i: Tensor, z_b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of C_i and C_b. Each reads both features but trains one encoder."""
        u = self.network.head(torch.cat([z_i, z_b.detach()], dim=1))
        return u, self.bias_head(torch.cat([z_i.detach(), z_b], dim=1))
