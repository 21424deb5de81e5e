from collections.abc import Iterator

import torch.nn.functional as F

from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone
from anyshift.methods import METHODS, Batch, Method, Progress, Settings, Task, Update


@METHODS.register
class ERM(Method):
    """Plain fine-tuning on the cross-entropy."""

    name = "erm"
    citation = "Vapnik, Statistical Learning Theory, 1998"
    accelerates = True

    def __init__(self, backbone: Backbone, task: Task, settings: Settings) -> None:
        super().__init__(backbone, task, settings)
        self.network = Classifier(backbone, task.classes)

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        ce = F.cross_entropy(self.network(batch.x), batch.y)
        yield Update([(ce, "network")], {"ce": ce})
