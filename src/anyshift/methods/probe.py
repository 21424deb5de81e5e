from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from anyshift.core.settings import Settings
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.embed import Embedder
from anyshift.encoders.text import reads_text, text_head
from anyshift.heads.fitting import FOLDS, choose_penalty, fit_head, trusted_anchors
from anyshift.methods.base import METHODS, Batch, Group, Method, Progress, Source, Task, Update


class ProbeSettings(Settings):
    anchor: bool = Field(True, description="pull the head towards the class names, if they hold")
    penalty: float | None = Field(None, gt=0, description="that pull; by cross-validation")


@METHODS.register
class LinearProbe(Method):
    """A logistic regression on a frozen encoder, anchored to the class names where they hold.

    An epoch collects each image's features, from the cache if it has them. The head is then solved
    for, so the optimiser's settings have no effect on it.
    """

    name = "probe"
    citation = (
        "After Radford et al., Learning Transferable Visual Models From Natural Language "
        "Supervision, ICML 2021"
    )
    Settings = ProbeSettings
    settings: ProbeSettings
    single_process = True
    defaults = {  # noqa: RUF012
        "epochs": 1,
        "rescale": False,
        "recalibrate": False,
        "augment": {"crop": 1, "flip": False, "jitter": 0, "hue": 0, "grayscale": 0},
    }

    bank: Tensor
    seen: Tensor

    def __init__(self, backbone: Backbone, task: Task, settings: ProbeSettings) -> None:
        super().__init__(backbone, task, settings)
        self.network = Probe(backbone, task.classes)
        self.register_buffer("bank", torch.zeros(len(task.labels), backbone.width))
        self.register_buffer("seen", torch.zeros(len(task.labels), dtype=torch.bool))

    def groups(self) -> dict[str, Group]:
        return {"head": Group(self.network.head.parameters())}

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        # The feature cache knows an image by its 8-bit pixels.
        pixels = (255 * self.network.backbone.denormalize(batch.x)).round().clamp(0, 255).byte()
        images = ImageSet.from_arrays(pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy())
        features = Embedder(self.network)(images, len(images), quiet=True).to(batch.x)
        self.bank[batch.index], self.seen[batch.index] = features, True
        ce = F.cross_entropy(self.network.head(features), batch.y)
        yield Update([(ce, "head")], {"ce": ce})

    @torch.no_grad()
    def classifier(self, source: Source) -> Classifier:
        seen = self.seen.cpu()
        features, labels = self.bank.cpu()[seen], self.task.labels[seen]
        folds = self.task.folds() if self.task.folds else torch.arange(len(seen)) % FOLDS
        classes, spec, anchors = self.task.classes, self.network.backbone.spec, None
        if self.settings.anchor and self.task.names and reads_text(spec):
            found = trusted_anchors(features, labels, text_head(spec, self.task.names))
            anchors = found[0] if found else None
        penalty = self.settings.penalty or choose_penalty(
            features, labels, classes, anchors, folds[seen]
        )
        head = fit_head(features, labels, classes, penalty, anchors)
        self.network.head.load_state_dict({"weight": head.weight, "bias": head.bias})
        return self.network
