"""What `auto` does to a network without batch norm."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anyshift.adapters.base import Batches
from anyshift.adapters.memory import Latest, sample
from anyshift.adapters.prototypes import apply, nearest_neighbours, refine
from anyshift.adapters.verdict import FEWEST, TOO_FEW, UNCHANGED, pile
from anyshift.models.classifier import Classifier
from anyshift.models.reference import Reference

WINDOW, SURVEYED = 512, 4096  # the features kept of a stream, and of a folder
DOMINANT = 0.5  # a pile
SHIFTED = 0.05  # the share of the squared distance from the source's classes that all images share
CLUSTERED = 0.8  # Cohen's kappa between an image's answer and those of its nearest three


class Evidence(NamedTuple):
    """What the features say about a refined head."""

    images: float = 0
    shift: float = math.inf  # infinite where the model has no reference to measure it by
    changed: float = 0  # the share of the answers
    commonest: float = 0  # the share of the commonest answer, before
    pile: float = 0
    kappa: float = 0  # after
    smoother: float = 0  # the rise in the share of neighbours with the same answer

    def objection(self) -> str | None:
        if self.images < FEWEST:
            return TOO_FEW
        if self.shift < SHIFTED:
            return "the features lie where the source's did"
        if self.changed <= (UNCHANGED if math.isinf(self.shift) else 0):
            return f"refining the head changes only {self.changed:.0%} of the answers"
        if self.pile > DOMINANT:
            return f"one class dominates, with {self.commonest:.0%} of the answers"
        if self.kappa < CLUSTERED:
            return f"the features form no clear cluster for each class (kappa {self.kappa:.2f})"
        if self.smoother < 0:
            return "a refined head would cut through clusters of features"
        return None


class Recentring(nn.Module):
    """Refines the head on the features seen, always from the source's, unless they object."""

    source: Tensor
    evidence: Tensor
    unused: Tensor  # images since the last fit
    surveyed: Tensor

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        head = classifier.head
        self.features = Latest(WINDOW, head.weight)
        self.register_buffer("source", torch.cat([head.weight, head.bias[:, None]], dim=1))
        self.register_buffer("evidence", torch.tensor(Evidence()))
        self.register_buffer("unused", torch.tensor(0))
        self.register_buffer("surveyed", torch.tensor(False))

    def forward(self, classifier: Classifier, x: Tensor) -> Tensor:
        z = classifier.features(x)
        if not self.surveyed:
            self.features.add(z)
            if self.unused.add_(len(z)) >= FEWEST:
                self.unused.zero_()
                self.fit(classifier, self.features.rows)
        return classifier.head(z)

    def survey(self, classifier: Classifier, batches: Batches) -> None:
        z = sample(map(classifier.features, batches()), SURVEYED)
        self.surveyed.fill_(True)
        if len(z) >= FEWEST:
            self.fit(classifier, z)

    def fit(self, classifier: Classifier, z: Tensor) -> None:
        neighbours = nearest_neighbours(z)
        refined = refine(self.source, z, neighbours)
        before, after = (apply(head, z).argmax(1) for head in (self.source, refined))
        votes = F.one_hot(before, len(refined)).to(z)
        evidence = Evidence(
            images=len(z),
            shift=shift(z, before, classifier.reference),
            changed=float((before != after).float().mean()),
            commonest=float(votes.mean(0).max()),
            pile=pile(votes, torch.full_like(votes[0], 1 / len(refined)), errors=0),
            kappa=kappa(after, neighbours[:, :3]),
            smoother=agreement(after, neighbours) - agreement(before, neighbours),
        )
        self.evidence.copy_(torch.tensor(evidence))
        head = self.source if self._evidence().objection() else refined
        classifier.head.weight.copy_(head[:, :-1])
        classifier.head.bias.copy_(head[:, -1])

    def decision(self) -> str:
        evidence = self._evidence()
        if objection := evidence.objection():
            return f"Left the model as it is: {objection}."
        return (
            f"Refined the head on {evidence.images:.0f} images, which changed "
            f"{evidence.changed:.0%} of the answers: the features form a clear cluster for each "
            f"class (kappa {evidence.kappa:.2f}), and no class dominates."
        )

    def _evidence(self) -> Evidence:
        return Evidence(*self.evidence.tolist())


def agreement(answers: Tensor, neighbours: Tensor) -> float:
    return float((answers[neighbours] == answers[:, None]).float().mean())


def kappa(answers: Tensor, neighbours: Tensor) -> float:
    """Agreement with the neighbours: 0 at chance, and 1 if perfect."""
    counts = answers.bincount()
    chance = float((counts * (counts - 1)).sum()) / (len(answers) * (len(answers) - 1))
    return (agreement(answers, neighbours) - chance) / (1 - chance) if chance < 1 else 0.0


def shift(z: Tensor, answers: Tensor, reference: Reference | None) -> float:
    """The common part of the images' squared distances from their classes' source means.

    It is 0 on the source in any mix of classes, since what sampling alone gives is taken off.
    """
    if reference is None:
        return math.inf
    classes = max(int(answers.max()), int(reference.labels.max())) + 1
    members = F.one_hot(reference.labels, classes).to(z)
    sizes = members.sum(0)
    known = sizes[answers] > 0
    if known.sum() < FEWEST / 2:
        return math.inf
    means = members.T @ reference.features.to(z) / sizes.clamp_min(1)[:, None]
    gaps = (z - means[answers])[known]
    shares = answers[known].bincount(minlength=classes) / len(gaps)
    luck = 1 / len(gaps) + (shares.square() / (sizes + 1)).sum()
    return float(gaps.mean(0).square().sum() / gaps.square().sum(1).mean().clamp_min(1e-24) - luck)
