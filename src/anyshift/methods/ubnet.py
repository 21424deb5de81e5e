from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.tapped import TAPS, TappedClassifier
from anyshift.encoders.backbones.base import Backbone, Needs, evaluating
from anyshift.methods import METHODS, Batch, Group, Method, Progress, Settings, Source, Task, Update


class UBNetSettings(Settings):
    base: float = Field(0.5, gt=0, lt=1, description="share of the run that trains the backbone")
    head_lr: float = Field(1e-3, gt=0, description="Adam's rate for the new head")
    ortho_lr: float = Field(1e-3, ge=0, description="Adam's rate for the penalty's own step")
    double_softmax: bool = Field(False, description="take the cross-entropy of probabilities")


@METHODS.register
class UBNet(Method):
    """Train a classifier, freeze it, then learn an orthogonal head on the maps of all its depths.

    Follows the authors' code, the penalty's own Adam step included, with three exceptions. The
    frozen backbone keeps its batch-norm statistics. Softmax is applied once, and the head's rate
    is ten times theirs, for short runs; `double_softmax = true, head_lr = 1e-4` is their setting.
    """

    name = "ubnet"
    citation = (
        "Jeon, Kim, Lee, Kang and Lee, A Conservative Approach for Unbiased Learning on Unknown "
        "Biases, CVPR 2022"
    )
    needs = Needs(maps=True)
    Settings = UBNetSettings
    settings: UBNetSettings
    network: TappedClassifier
    head_counts: Tensor  # whether the new head, and not `base`, is the model to validate

    def __init__(self, backbone: Backbone, task: Task, settings: UBNetSettings) -> None:
        super().__init__(backbone, task, settings)
        self.base = Classifier(backbone, task.classes)
        self.network = TappedClassifier(backbone, task.classes)
        self.register_buffer("head_counts", torch.tensor(False))

    def groups(self) -> dict[str, Group]:
        s = self.settings
        head = [p for name, p in self.network.named_parameters() if not name.startswith("backbone")]
        ortho = self.network.ortho_weights()
        return {
            "base": Group(self.base.parameters(), span=(0, s.base)),
            "head": Group(head, "adam", s.head_lr, span=(s.base, 1)),
            "ortho": Group(
                ortho, "adam", s.ortho_lr, momentum=0.5, beta2=0.99, weight_decay=0, span=None
            ),
        }

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        second_phase = progress.fraction >= self.settings.base
        # However few its steps, a run must end with the network that will be saved.
        self.head_counts.fill_(second_phase or progress.epoch >= progress.epochs - 1)
        if second_phase:
            yield from self.train_head(batch)
        else:
            ce = F.cross_entropy(self.base(batch.x), batch.y)
            yield Update([(ce, "base")], {"base_ce": ce})

    def train_head(self, batch: Batch) -> Iterator[Update]:
        weights = self.network.ortho_weights()
        r = torch.stack([overlap(weight) for weight in weights]).sum()
        r_gradients = torch.autograd.grad(r, weights, retain_graph=True)
        yield Update([(r, "ortho")], {"overlap": r})

        with evaluating(self.network.backbone):
            taps = self.network.backbone.taps(batch.x)
        logits = self.network.head(self.network.read(taps))
        ce = F.cross_entropy(logits.softmax(1) if self.settings.double_softmax else logits, batch.y)
        # R's gradient from before its own step joins the main one; this term has that gradient.
        carried = sum((g * weight).sum() for g, weight in zip(r_gradients, weights, strict=True))
        yield Update([(ce + carried, "head")], {"ce": ce})

    def selectable(self, progress: Progress) -> bool:
        return bool(self.head_counts)

    def classifier(self, source: Source) -> Classifier:
        return self.network if self.head_counts else self.base


def overlap(weight: Tensor) -> Tensor:
    """Return R: the squared cosines between different taps' weights, summed and divided by L²."""
    rows = F.normalize(weight.reshape(TAPS, -1), dim=1)
    return 2 * (rows @ rows.T).triu(1).square().sum() / TAPS**2
