from collections.abc import Iterator

import torch.nn.functional as F
from pydantic import Field

from anyshift.methods import Backbone, Batch, Classifier, Method, Progress, Settings, Task, Update


class PenaltySettings(Settings):
    beta: float = Field(0.1, ge=0, description="the weight of the entropy")


class ConfidencePenalty(Method):
    """Reward the entropy of each prediction, so that the model does not grow too sure."""

    name = "confidence-penalty"
    Settings = PenaltySettings

    def __init__(self, backbone: Backbone, task: Task, settings: PenaltySettings) -> None:
        super().__init__(backbone, task, settings)
        self.network = Classifier(backbone, task.classes)

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        logits = self.network(batch.x)
        ce = F.cross_entropy(logits, batch.y)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
        loss = ce - self.settings.beta * entropy
        yield Update([(loss, "network")], {"ce": ce, "entropy": entropy})
