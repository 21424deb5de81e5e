import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from anyshift.adapters import ADAPTERS, Adapter, Settings
from anyshift.adapters.common.entropy import entropy
from anyshift.adapters.common.memory import ResizableBuffers
from anyshift.encoders.architectures.base import Classifier


class T3ASettings(Settings):
    supports: int | None = Field(100, ge=1, description="M, kept for each class; null keeps all")


@ADAPTERS.register
class T3A(Adapter, ResizableBuffers):
    """Replaces the head with prototypes of the most confident test features of each class.

    Keeping all supports does keep all, as in the paper; the authors' code drops one a class on
    every batch. The logits are not calibrated.
    """

    name = "t3a"
    trains_backbone = False
    head_only = True
    citation = (
        "Iwasawa and Matsuo, Test-Time Classifier Adjustment Module for Model-Agnostic Domain "
        "Generalization, NeurIPS 2021"
    )
    Settings = T3ASettings
    supports: Tensor  # unit vectors
    labels: Tensor
    entropies: Tensor

    def __init__(self, classifier: Classifier, settings: T3ASettings) -> None:
        super().__init__(classifier, settings)
        rows = self.classifier.head.weight
        logits = self.classifier.head(rows)
        self.register_buffer("supports", F.normalize(rows))
        self.register_buffer("labels", logits.argmax(1))
        self.register_buffer("entropies", entropy(logits))

    def classify(self, z: Tensor) -> Tensor:
        self.add_supports(z)
        return z @ self.prototypes().T

    def frozen(self) -> Classifier:
        classifier = self.plain_copy()
        classifier.head.weight.copy_(self.prototypes())
        classifier.head.bias.zero_()
        return classifier

    def add_supports(self, z: Tensor) -> None:
        logits = self.classifier.head(z)
        labels = torch.cat([self.labels, logits.argmax(1)])
        entropies = torch.cat([self.entropies, entropy(logits)])
        kept = entropies.argsort(stable=True)
        kept = kept[labels[kept].argsort(stable=True)]  # by label, the most confident first
        if self.settings.supports:
            starts = torch.searchsorted(labels[kept], labels[kept])
            kept = kept[torch.arange(len(kept), device=z.device) - starts < self.settings.supports]
        self.supports = torch.cat([self.supports, F.normalize(z)])[kept]
        self.labels, self.entropies = labels[kept], entropies[kept]

    def prototypes(self) -> Tensor:
        """Return a unit vector for each class, or zeros for a class without supports."""
        # A product rather than `index_add`, whose sums do not repeat exactly on a GPU.
        members = F.one_hot(self.labels, self.classifier.head.out_features).to(self.supports)
        return F.normalize(members.T @ self.supports)
