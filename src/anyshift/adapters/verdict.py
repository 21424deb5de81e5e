"""How deep to renormalise, from the answers that each depth gives to the same images.

Statistics of the field subtract whatever its images have in common. That repairs a shift of style,
but it also subtracts a class that most of the images belong to. Either cause piles the model's
answers onto one class. Renormalising only the early layers tells them apart: it removes a pile that
is due to style, and leaves one that is real.
"""

from typing import NamedTuple

from torch import Tensor

from anyshift.adapters.tracking import Depth

FEWEST = 32  # images to judge by
TOO_FEW = f"fewer than {FEWEST} images are too few to judge"
UNCHANGED = 0.04  # the share of answers that renormalising must change to be worth any risk
EVEN, LOPSIDED = 0.07, 0.12  # piles below which all layers, or the early ones, are safe
ARTEFACT = 0.25  # a pile that shrinks to this share of itself was due to style
SEVERE_SPREAD, SEVERE_CHANGE = 1.35, 0.25  # the early layers' effect under a severe shift
LATEST = 32  # images in which the start of a run of one class is looked for
MARGIN = 2.0  # logits are sharpened until the winner leads by this on average


class Verdict(NamedTuple):
    depth: Depth
    reason: str


def judge(logits: Tensor, *, ordered: bool) -> Verdict:
    """From `(image, depth, class)` logits; if they are `ordered`, the last are the latest."""
    answers = logits.argmax(2)
    _, early, full = (answers != answers[:, :1]).float().mean(0).tolist()
    if full <= UNCHANGED:
        return Verdict(Depth.NONE, f"renormalising changes only {full:.0%} of the answers")

    votes = _votes(logits)
    # With all layers renormalised, any images get answers in the source's class shares.
    usual = (votes[:, Depth.ALL].sum(0) + LATEST / logits.shape[2]) / (len(votes) + LATEST)
    before, after = (pile(votes[:, depth], usual, errors=1) for depth in (Depth.NONE, Depth.EARLY))
    if ordered:
        after = max(after, pile(votes[-LATEST:, Depth.EARLY], usual, errors=2))
    shares = [float(answers[:, depth].bincount().max() / len(answers)) for depth in Depth]
    facts = (
        f"the commonest answer has a share of {shares[0]:.0%}, and of {shares[1]:.0%} once the "
        "early layers are renormalised"
    )

    spread = (logits - logits.mean(2, keepdim=True)).var(0).sum(1)
    ratio = float(spread[Depth.EARLY] / spread[Depth.NONE])
    severe = early > SEVERE_CHANGE and not 1 / SEVERE_SPREAD < ratio < SEVERE_SPREAD
    if after < EVEN or (severe and after < ARTEFACT * before):
        return Verdict(Depth.ALL, f"the images have shifted, and no class dominates ({facts})")
    if severe:
        return Verdict(Depth.EARLY, f"the shift is severe, but one class may dominate ({facts})")
    if after < LOPSIDED:
        return Verdict(Depth.EARLY, f"the images have shifted, and may be uneven ({facts})")
    return Verdict(Depth.NONE, f"one class dominates, and would be subtracted ({facts})")


def pile(votes: Tensor, usual: Tensor, errors: float) -> float:
    """The largest excess of a class over its `usual` share, less some standard `errors`.

    0 is none, and 1 is every image. A class rarer than a tenth reaches 1 sooner, at three standard
    deviations of one vote, since a model of many classes recognises each less often.
    """
    excess = votes.mean(0) - usual - errors * votes.std(0) / len(votes) ** 0.5
    room = (1 - usual).minimum(3 * (usual * (1 - usual)).sqrt())
    return float((excess / room).max())


def _votes(logits: Tensor) -> Tensor:
    """Probabilities, sharpened for a model so timid that its piles would not show."""
    first, second = logits[:, Depth.ALL].topk(2).values.unbind(1)
    lead = (first - second).mean().clamp(1e-12, MARGIN)
    return (logits * (MARGIN / lead)).softmax(2)
