"""A patch head, which scores every patch of an image for each kind of defect.

A kind is one direction among the patch tokens. It is a ridge regression of defect patches against
the background, the other kinds, and the patches of other classes that scored highest so far. An
image's label says only that some patch shows its class, so its defect patches are taken to be those
that score highest, under its marks if it has any (Andrews et al., NeurIPS 2002). Without any marks,
the first ones are those furthest from every patch of the normal class.

Where no defect has been seen, the score is that distance itself (Damm et al., WACV 2025).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.heads.bags import REMEMBERED_PATCHES, Bag, nearest_distances, share_of

TOP = 3  # an image scores the mean of so many patches
ROUNDS = 2  # in which the defect patches and the hard negatives are chosen anew
PENALTY = 10.0  # of the ridge regression, relative to a feature's mean variance
CANDIDATES = 128  # the patches of an image among which its first defect patches are sought
SPARE_KINDS = 8  # that an update may add


@dataclass(frozen=True, eq=False, repr=False)
class PatchHead:
    """Scores patches, in units in which a typical defect patch gets about 1."""

    directions: Tensor  # (kinds, width)
    kinds: Tensor  # each direction's class
    good: Tensor  # (patches, width); if there are any, the first score is the distance to them

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return `(..., scores)` for `(..., width)` tokens."""
        scores = [nearest_distances(tokens, self.good)[..., None]] if len(self.good) else []
        scores += [F.linear(tokens, self.directions)] if len(self.directions) else []
        return torch.cat(scores, -1)


def pooled(scores: Tensor) -> Tensor:
    """Turn `(..., patches, scores)` into each image's evidence, `(..., scores)`."""
    return scores.topk(TOP, -2).values.mean(-2)


def heat(scores: Tensor) -> Tensor:
    """Return by how many of the image's own deviations each patch stands out, in any score."""
    centred = scores - scores.mean(-2, keepdim=True)
    return (centred / (centred.square().mean(-2, keepdim=True) + 1e-12).sqrt()).amax(-1)


class PatchFit(NamedTuple):
    head: PatchHead
    held_out: Tensor  # (images, scores): the evidence of a head that had not seen the image's fold


def fit_patch_head(
    bags: Sequence[Bag], labels: Tensor, folds: Tensor, kinds: Sequence[int], *, distance: bool
) -> PatchFit:
    """Fit a direction for each of the classes `kinds`. The other classes count as normal.

    Images whose fold is -1 are never held out, and get no evidence. With `distance`, the head also
    keeps patches of the normal classes.
    """
    normal = ~torch.isin(labels, torch.tensor(kinds, dtype=torch.long))
    seeds = _seeds(bags, labels, folds, kinds, normal)
    count = share_of(REMEMBERED_PATCHES, int(normal.sum()))

    def fit(kept: Tensor) -> PatchHead:
        rows = kept.nonzero().flatten().tolist()
        some, firsts = [bags[row] for row in rows], [seeds[row] for row in rows]
        good = _bank(bags, kept & normal & distance, count)
        directions = _directions(some, labels[kept], kinds, firsts)
        return PatchHead(directions, torch.tensor(kinds, dtype=torch.long), good)

    held_out = torch.zeros(len(bags), distance + len(kinds))
    for fold in folds[folds >= 0].unique():
        head = fit(folds != fold)
        head = replace(head, good=head.good.float())
        for row in (folds == fold).nonzero().flatten().tolist():
            held_out[row] = pooled(head(bags[row].tokens.float()))
    return PatchFit(fit(torch.ones_like(normal)), held_out)


def defect_classes(bags: Sequence[Bag], labels: Tensor, folds: Tensor) -> list[int]:
    """Return every class but the normal one, if there is such.

    Of the classes without marks, it is the one whose patches all other classes stand out from most.
    """
    classes = labels.unique().tolist()
    marked = set(labels[[bool(bag.marked.any()) for bag in bags]].tolist())

    def contrast(label: int) -> float:
        found = _candidate_distances(bags, labels == label, folds, torch.ones_like(labels).bool())
        scores = torch.cat([pooled(x[:, None]) for x in found])
        return float((scores[labels != label, None] > scores[labels == label]).float().mean())

    unmarked = [label for label in classes if label not in marked]
    normal = [max(unmarked, key=contrast)] if len(unmarked) > 1 else unmarked
    return [label for label in classes if label not in normal]


def summary(bag: Bag, head: PatchHead, count: int) -> Bag:
    """Return `count` patches of a bag, with those that each direction scores highest."""
    scores = bag.tokens.float() @ head.directions.T
    return bag.start(count, scores.topk(TOP, 0).indices.T.flatten().unique())


def _bank(bags: Sequence[Bag], members: Tensor, count: int) -> Tensor:
    chosen = (bag.tokens[:count] for bag, member in zip(bags, members, strict=True) if member)
    return torch.cat([bags[0].tokens[:0], *chosen])


def _candidate_distances(
    bags: Sequence[Bag], members: Tensor, folds: Tensor, wanted: Tensor
) -> list[Tensor]:
    """Measure the `wanted` bags' first patches against those of the `members` in other folds."""
    found, count = (
        [torch.empty(0)] * len(bags),
        share_of(REMEMBERED_PATCHES // 2, int(members.sum())),
    )
    for fold in folds[wanted].unique():
        others = members & (folds != fold)
        bank = _bank(bags, others if others.any() else members, min(count, CANDIDATES)).float()
        for row in (wanted & (folds == fold)).nonzero().flatten().tolist():
            found[row] = nearest_distances(bags[row].tokens[:CANDIDATES].float(), bank)
    return found


def _seeds(
    bags: Sequence[Bag], labels: Tensor, folds: Tensor, kinds: Sequence[int], normal: Tensor
) -> list[Tensor]:
    """Return the rows of each bag that are first taken for defect patches."""
    seeds = [bag.marked.nonzero().flatten() for bag in bags]
    marked = torch.tensor([len(rows) > 0 for rows in seeds])
    for kind in kinds:
        own = labels == kind
        # With marks in one fold alone, the fit that lacks this fold would have no start.
        if len(folds[own & marked].unique()) < 2 and (wanted := own & ~marked).any():
            found = _candidate_distances(bags, normal if normal.any() else ~own, folds, wanted)
            for row in wanted.nonzero().flatten().tolist():
                seeds[row] = found[row].topk(TOP).indices
    return seeds


def _directions(
    bags: Sequence[Bag], labels: Tensor, kinds: Sequence[int], seeds: Sequence[Tensor]
) -> Tensor:
    """Return a direction for each kind. That of a kind without images is 0."""
    directions = torch.zeros(len(kinds), bags[0].tokens.shape[1])
    if not kinds:
        return directions
    count = share_of(REMEMBERED_PATCHES, len(bags))
    background = _Moments.of([bag.tokens[bag.sampled][:count] for bag in bags])
    hard: list[list[Tensor]] = [[] for _ in kinds]  # for each kind, from images of other classes
    for step in range(ROUNDS + 1):
        own: list[list[Tensor]] = [[] for _ in kinds]
        for bag, label, first in zip(bags, labels.tolist(), seeds, strict=True):
            chosen = _strongest(bag, directions, kinds, label) if step else [first] * len(kinds)
            for column, found in enumerate(chosen):
                if len(found) and (step or label == kinds[column]):
                    (own if label == kinds[column] else hard)[column].append(bag.tokens[found])
        for column in (column for column, patches in enumerate(own) if patches):
            rivals = [x for other, patches in enumerate(own) if other != column for x in patches]
            negatives = [background, *(_Moments.of(x) for x in (hard[column], rivals) if x)]
            directions[column] = _ridge(_Moments.of(own[column]), negatives)
    return directions


def _strongest(bag: Bag, directions: Tensor, kinds: Sequence[int], label: int) -> list[Tensor]:
    """Return the bag's top patches for each kind, which for its own lie under any marks."""
    scores, marked = bag.tokens.float() @ directions.T, bag.marked.nonzero().flatten()
    return [
        marked[column[marked].topk(min(TOP, len(marked))).indices]
        if kind == label and len(marked)
        else column.topk(TOP).indices
        for kind, column in zip(kinds, scores.T, strict=True)
    ]


class _Moments(NamedTuple):
    mean: Tensor
    square: Tensor  # the mean outer product

    @classmethod
    def of(cls, parts: Sequence[Tensor]) -> "_Moments":
        x = torch.cat(list(parts)).float()
        return cls(x.mean(0), x.T @ x / len(x))


def _ridge(defects: _Moments, negatives: Sequence[_Moments]) -> Tensor:
    """Regress on patches of which half the weight lies on defects, and scale their score to 1."""
    mean, square = (
        (own + sum(others) / len(others)) / 2
        for own, *others in zip(defects, *negatives, strict=True)
    )
    scatter = square - mean.outer(mean)
    scatter.diagonal().add_(PENALTY * scatter.diagonal().mean() + 1e-12)
    direction = torch.linalg.solve(scatter, defects.mean - mean)
    return direction / (direction @ defects.mean).abs().clamp_min(1e-12)
