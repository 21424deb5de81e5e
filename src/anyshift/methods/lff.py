from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch.nn.functional as F

from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.methods import METHODS, Batch, Group, Method, Progress, Task, Update
from anyshift.methods.common.difficulty import (
    DifficultySettings,
    RelativeDifficulty,
    generalised_cross_entropy,
)


@METHODS.register
class LfF(Method):
    """Learning from failure: stress the images that a deliberately biased twin gets wrong.

    Follows the authors' code, which smooths each image's losses, divides them by the largest in
    its class, and scales the generalised cross-entropy's gradient by q.
    """

    name = "lff"
    citation = (
        "Nam, Cha, Ahn, Lee and Shin, Learning from Failure: Training Debiased Classifier from "
        "Biased Classifier, NeurIPS 2020"
    )
    accelerates = True
    single_process = True
    # Adam makes up for weights that are mostly near 0. Source validation shares the bias, and
    # would choose the epoch that leans on it most.
    defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "adam", "select": "last"}
    Settings = DifficultySettings
    settings: DifficultySettings

    def __init__(self, backbone: Backbone, task: Task, settings: DifficultySettings) -> None:
        super().__init__(backbone, task, settings)
        self.network = Classifier(backbone, task.classes)
        self.biased = Classifier(task.new_backbone(), task.classes)
        self.difficulty = RelativeDifficulty(task, settings.smoothing)

    def groups(self) -> dict[str, Group]:
        return {
            "network": Group(self.network.parameters()),
            "biased": Group(self.biased.parameters()),
        }

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        logits_b = self.biased(batch.x)
        ce_b = F.cross_entropy(logits_b, batch.y, reduction="none")
        ce_d = F.cross_entropy(self.network(batch.x), batch.y, reduction="none")
        w = self.difficulty(ce_b, ce_d, batch.index, progress.epochs)
        weighted = (w * ce_d).mean()
        gce = generalised_cross_entropy(logits_b, batch.y, self.settings.q)
        yield Update(
            [(weighted, "network"), (gce, "biased")], {"ce": ce_d.mean(), "gce": gce, "w": w.mean()}
        )
