"""How far a shift has tilted a model's scores, and how much of that it is safe to remove.

A shift adds much the same offset to every image's scores. So does a field that is mostly one class,
and there the offset must stay. Class shares and offset are therefore estimated together, and the
offset is removed only as far as it stands out from what a wrong estimate of the shares would leave.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.heads.fitting import ridge
from anyshift.model.reference import Reference

MIN_IMAGES = 32  # fewer are left as they are
ITERATIONS = 10
PRIOR_IMAGES = 2  # a class with so few answers counts half in the offset
VOTERS = 6  # an image and its nearest neighbours vote on its class
STEEPNESS = 4  # of the step from no trust to full trust


@dataclass(frozen=True)
class Constants:
    """`experiments/adapting.py` chooses the first four, and scores each data set left out."""

    least_tilt: float  # in distances between the source's classes; this much is trusted halfway
    skew_doubt: float  # the error of the offset, in spreads of a class, if one has all images
    sharpness: float  # with which images are assigned to classes
    refit_share: float  # the most weight that a head fitted to the field's own answers gets
    uneven_skew: float = 0.2  # at which that head, and the deep batch norms, count half
    clear_overlap: float = 0.4  # a class's spread over that of all, at which clusters count half
    least_shift: float = 0.2  # in source spreads; at this much the early batch norms count half
    likeness_power: float = 8.0  # how sharply they count for less if they blur the classes


CONSTANTS = Constants(least_tilt=0.3, skew_doubt=9.0, sharpness=4.0, refit_share=0.5)


class Source(NamedTuple):
    """Where the source's classes lie."""

    scores: Tensor  # (class, class): each one's mean scores, centred
    means: Tensor  # (class, width), of the features
    sizes: Tensor  # (class,), the images behind each
    spread: float  # of the features
    scatter: float  # of the features around their own class's mean

    @classmethod
    def of(cls, reference: Reference | None, head: Tensor) -> "Source | None":
        """Measure a model's reference, if that holds two classes. `head` has its bias last."""
        if reference is None or len(reference.labels.unique()) < 2:
            return None
        members, z = F.one_hot(reference.labels, len(head)).float(), reference.features
        sizes = members.sum(0)
        weights, held_out = (members / sizes.clamp_min(1)).T, reference.logits
        if held_out is None or held_out.shape[1] != len(head):
            held_out = scores_of(head.float().cpu(), z)
        scores = weights @ (held_out - held_out.mean(1, keepdim=True))
        scores[sizes > 0] -= scores[sizes > 0].mean(0)
        means = weights @ z + (sizes == 0)[:, None] * z.mean(0)
        return cls(scores, means, sizes, _spread(z), _spread(z - means[reference.labels]))

    def shift(self, head: Tensor, z: Tensor) -> float:
        """Return how far the images have all moved from their classes' means, in source spreads.

        It is about 0 on the source in any mix of classes, since chance's part is subtracted.
        """
        shares = scores_of(head, z).argmax(1).bincount(minlength=len(head)) / len(z)
        offset = z.mean(0) - shares @ self.means
        chance = self.scatter**2 * (1 / len(z) + (shares.square() / self.sizes.clamp_min(1)).sum())
        return float((offset.square().sum() - chance).clamp_min(0).sqrt()) / self.spread

    def likeness(self, z: Tensor) -> float:
        """Return the images' mean cosine to their nearest class, seen from the source's centre."""
        centre = self.sizes @ self.means / self.sizes.sum()
        cosines = F.normalize(z - centre) @ F.normalize(self.means - centre)[self.sizes > 0].T
        return max(float(cosines.max(1).values.mean()), 1e-3)


class Tilt(NamedTuple):
    offset: Tensor  # (class,), to subtract from the scores
    shares: Tensor  # (class,), as estimated
    skew: float  # 0 for even shares, and 1 if one class has every image
    moved: float  # from 0, if the images lie where the source's did, to 1
    trust: float  # in the offset, from 0 to 1
    cluster_trust: float  # in a head fitted to the field's own answers, from 0 to 1


def measure_tilt(
    head: Tensor, z: Tensor, source: Source | None, cautious: bool, constants: Constants
) -> Tilt:
    """Estimate the offset by k-means on the scores, in which each class counts alike.

    With `cautious`, a class that takes most of the answers as they are is believed to be common.
    """
    scores = scores_of(head, z)
    scores = scores - scores.mean(1, keepdim=True)
    classes, spread = len(head), _spread(scores)
    expected, distance, moved = torch.zeros(classes, classes), spread, 1.0
    if source is not None:
        # The further the images have moved, the weaker the classes' own scores become.
        expected = source.scores / (1 + (shift := source.shift(head, z)) ** 2)
        moved = trust(shift, constants.least_tilt)
        distance = float(source.scores.square().sum(1).mean().sqrt())
    offset, skews = torch.zeros(classes), []
    for _ in range(ITERATIONS):
        members = _memberships(scores - offset, constants.sharpness)
        sizes = members.sum(0)
        sums = members.T @ scores - sizes[:, None] * expected
        offset = (sums.T @ (1 / (sizes + PRIOR_IMAGES))) / (sizes / (sizes + PRIOR_IMAGES)).sum()
        skews.append(max(0.0, (float(sizes.max()) / len(z) * classes - 1) / (classes - 1)))
    skew = max(skews[0], skews[-1]) if cautious or source is None else skews[-1]
    # Where the classes form tight clusters, even an uneven field shows where their middle is.
    overlap = _spread(scores - members @ (members.T @ scores / sizes.clamp_min(1e-6)[:, None]))
    doubts = constants.least_tilt * distance, constants.skew_doubt * overlap * skew
    sure = trust(float(offset.norm()), *doubts)
    clear = trust(constants.clear_overlap, overlap / spread)
    clusters = max(sure, clear) * trust(constants.uneven_skew, skew)
    return Tilt(offset, sizes / len(z), skew, moved, moved * max(sure, clusters), moved * clusters)


def trust(size: float, *doubts: float) -> float:
    """Return a weight that rises smoothly from 0 to 1 as `size` outgrows all of the `doubts`."""
    return size**STEEPNESS / (sum(x**STEEPNESS for x in (size, *doubts)) or 1)


def corrected_head(head: Tensor, z: Tensor, tilt: Tilt, constants: Constants) -> Tensor:
    """Remove the trusted part of the tilt, and blend in a head fitted to the answers then given.

    Neighbours vote on those answers, so the second head follows the field's own clusters.
    """
    head = head - head.mean(0)
    head[:, -1] -= tilt.trust * tilt.offset
    scores = scores_of(head, z)
    members = _memberships(scores, constants.sharpness)
    units = F.normalize(z - z.mean(0))
    members = members[(units @ units.T).topk(min(VOTERS, len(z))).indices].mean(1)
    weights = members @ (1 / (members.sum(0) + 5 * PRIOR_IMAGES))
    weights = weights / weights.sum()
    middle, targets = weights @ scores, members - weights @ members
    variances = [(weights @ x.square()).sum() for x in (scores - middle, targets)]
    targets *= (variances[0] / variances[1].clamp_min(1e-3)).sqrt()  # to the scores' own scale
    slopes, centre = ridge(z, targets, weights)
    refitted = torch.cat([slopes, (middle - slopes @ centre)[:, None]], dim=1)
    return head.lerp(refitted, constants.refit_share * tilt.cluster_trust)


def scores_of(head: Tensor, z: Tensor) -> Tensor:
    return F.linear(z, head[:, :-1], head[:, -1])


def _memberships(scores: Tensor, sharpness: float) -> Tensor:
    """Assign images softly, in a way that does not depend on the scale of the scores."""
    return (scores * (sharpness * math.sqrt(scores.shape[1] - 1) / _spread(scores))).softmax(1)


def _spread(rows: Tensor) -> float:
    return max(float(rows.var(0, correction=0).sum().sqrt()), 1e-12)
