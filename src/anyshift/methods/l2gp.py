from collections.abc import Iterator
from contextlib import nullcontext
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.methods.base import METHODS, Batch, Method, Progress, Task, Update, replaying
from anyshift.methods.common.second_order import SecondOrder


class L2GPSettings(Settings):
    alpha: float = Field(1.0, ge=0, description="α, the weight of L_sa")
    lr_plus: float = Field(1.0, ge=0, description="lr₊, the length of the ascent")
    max_rise: float = Field(
        1.0, ge=0, description="shorten the ascent so that lr₊‖∇CE2‖² stays below this; 0 is off"
    )
    warmup: float = Field(0.1, ge=0, le=1, description="share of the run over which α rises from 0")
    every: int = Field(1, ge=1, description="take L_sa at every k-th step only, at k times α")
    reduction: Literal["mean", "sum"] = Field("mean", description="L_sa's reduction over classes")
    move_head: bool = Field(False, description="let the ascent move c2 as well as W")
    ablation: Literal["none", "A", "B", "C", "D"] = Field(
        "none", description="A: α = 0. B: c2(f(W, x̃)) detached. C: predict with c2. D: one head"
    )


@METHODS.register
class L2GP(Method):
    """Learn less generalizable patterns: what one batch teaches should not move another's logits.

    The paper's step is `max_rise = 0, warmup = 0`. Its α = lr₊ = 1 suits one size and one set of
    weights; the rise of the loss along the ascent means the same for any, so that is what is
    bounded. The bound stops acting once gradients are small.
    """

    name = "l2gp"
    citation = (
        "Duboudin, Dellandréa, Abgrall, Hénaff and Chen, Learning Less Generalizable Patterns, "
        "VISAPP 2023"
    )
    adapter = "ttbn"
    second_batch = True
    Settings = L2GPSettings
    settings: L2GPSettings

    def __init__(self, backbone: Backbone, task: Task, settings: L2GPSettings) -> None:
        super().__init__(backbone, task, settings)
        if not any(weight.requires_grad for weight in backbone.parameters()):
            raise UserError(
                "l2gp moves the backbone's weights, and all are frozen. Lower `freeze`."
            )
        self.network = Classifier(backbone, task.classes)
        c1 = self.network.head
        c2 = c1 if settings.ablation == "D" else nn.Linear(backbone.width, task.classes)
        self.heads = nn.ModuleList([c1, c2])
        if settings.ablation == "C":
            self.network.head = c2

    def reads_second_batch(self, step: int) -> bool:
        s = self.settings
        return s.alpha > 0 and s.ablation != "A" and step % s.every == 0

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, (c1, c2) = self.settings, self.heads
        avoiding = self.reads_second_batch(progress.step)
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH), SecondOrder() if avoiding else nullcontext():
            z = self.network.backbone(batch.x)
        ce1, ce2 = F.cross_entropy(c1(z), batch.y), F.cross_entropy(c2(z), batch.y)
        loss, terms = (ce1 + ce2) / 2, {"ce1": ce1, "ce2": ce2}
        if avoiding and batch.other:
            terms["sa"], terms["lr_plus"] = self.shortcut_avoidance(ce2, batch.other.x)
            alpha = s.every * s.alpha * (min(1, progress.fraction / s.warmup) if s.warmup else 1)
            loss = loss + alpha * terms["sa"]
        yield Update([(loss, "network")], terms)

    def shortcut_avoidance(self, ce2: Tensor, x_other: Tensor) -> tuple[Tensor, Tensor]:
        """Return L_sa, and the lr₊ that was used."""
        s = self.settings
        f_c2 = nn.Sequential(self.network.backbone, self.heads[1])
        moved = f_c2 if s.move_head else f_c2[:1]
        W = {name: w for name, w in moved.named_parameters() if w.requires_grad}

        # The ascent stays in the graph, as in MAML.
        grads = torch.autograd.grad(
            ce2, list(W.values()), create_graph=True, materialize_grads=True
        )
        lr_plus = ce2.new_full((), s.lr_plus)
        if s.max_rise:
            squared_norm = torch.stack([g.detach().square().sum() for g in grads]).sum()
            lr_plus = lr_plus.minimum(s.max_rise / squared_norm)
        W_plus = {
            name: w.addcmul(g, lr_plus) for (name, w), g in zip(W.items(), grads, strict=True)
        }

        # Both passes make the same random draws, and the one at W₊ writes to scratch statistics.
        scratch = {name: buffer.clone() for name, buffer in f_c2.named_buffers()}
        with replaying(x_other.device), torch.set_grad_enabled(s.ablation != "B"):
            logits = f_c2(x_other)
        logits_plus = functional_call(f_c2, W_plus | scratch, (x_other,))

        distance = (logits - logits_plus).abs()  # (batch, classes)
        return distance.sum(1).mean() if s.reduction == "sum" else distance.mean(), lr_plus
