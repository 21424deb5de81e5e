from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from anyshift.core.settings import Settings
from anyshift.methods.base import METHODS, Batch, Progress, Task, Update
from anyshift.methods.erm import ERM
from anyshift.models.backbone import Backbone


class GroupDROSettings(Settings):
    eta: float = Field(0.01, ge=0, description="η, the step size of the group weights")
    adjustment: float = Field(0.0, ge=0, description="C: a group of n images gains C/√n of loss")
    by_class: bool = Field(False, description="split each group by class")


@METHODS.register
class GroupDRO(ERM):
    """Minimise the worst group's loss, by shifting weight to the groups that do badly.

    Follows the authors' code, except for a group that is absent from a batch. That code gives it a
    loss of 0 and draws groups evenly. Batches here follow the data, where rare groups would then
    lose weight, so an absent group's weight moves by the loss that it last had.
    """

    name = "groupdro"
    citation = (
        "Sagawa, Koh, Hashimoto and Liang, Distributionally Robust Neural Networks for Group "
        "Shifts, ICLR 2020"
    )
    needs_groups = True
    single_process = True
    Settings = GroupDROSettings
    settings: GroupDROSettings
    group_of: Tensor
    sizes: Tensor
    log_g: Tensor
    latest: Tensor

    def __init__(self, backbone: Backbone, task: Task, settings: GroupDROSettings) -> None:
        super().__init__(backbone, task, settings)
        assert task.groups is not None, "needs_groups"
        keys = task.groups * task.classes + task.labels if settings.by_class else task.groups
        _, group_of, sizes = keys.unique(return_inverse=True, return_counts=True)
        self.register_buffer("group_of", group_of, persistent=False)
        self.register_buffer("sizes", sizes, persistent=False)
        self.register_buffer("log_g", torch.zeros(len(sizes)))
        self.register_buffer("latest", torch.zeros(len(sizes)))

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s = self.settings
        ce = F.cross_entropy(self.network(batch.x), batch.y, reduction="none")
        member = F.one_hot(self.group_of[batch.index], len(self.sizes)).to(ce)  # (batch, group)
        counts = member.sum(0)
        losses = ce @ member / counts.clamp_min(1)

        self.latest.copy_(torch.where(counts > 0, losses.detach(), self.latest))
        rise = s.eta * (self.latest + s.adjustment / self.sizes.sqrt())
        self.log_g.copy_((self.log_g + rise).log_softmax(0))
        robust = (self.log_g.exp() * losses).sum()
        yield Update([(robust, "network")], {"ce": ce.mean(), "robust": robust})
