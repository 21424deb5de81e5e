"""Which answer a model gives, and when it leaves an image to a person."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings

Share = Annotated[float, Field(ge=0, le=1)]

_ON_ERRORS = "At most"  # how the guarantee on the error begins, in every stored rule


class Rule(Settings):
    """Thresholds on a model's outputs. The default rule answers every image with its top class."""

    min_confidence: Share = 0.0
    max_novelty: Share = 1.0
    # A class is the answer from this probability up, even if another is likelier.
    class_thresholds: dict[str, Share] = Field(default_factory=dict)
    guarantees: tuple[str, ...] = ()  # in words, from `calibrate`

    def apply(
        self, classes: Sequence[str], probabilities: Tensor, novelty: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each image's class as an index, and whether that answer is withheld.

        An image that reaches the thresholds of several classes is withheld.
        """
        confidence, labels = probabilities.max(1)
        withheld = confidence < self.min_confidence
        if novelty is not None:
            withheld = withheld | (novelty > self.max_novelty)
        if self.class_thresholds:
            limits = torch.tensor([self.class_thresholds.get(name, 2.0) for name in classes])
            claims = (probabilities >= limits).long()
            claimed = (claims * (1 + probabilities)).argmax(1)
            labels = torch.where(claims.sum(1) > 0, claimed, labels)
            withheld = withheld | (claims.sum(1) > 1)
        return labels, withheld


def guarantees_in_words(max_error: float | None, recalls: Mapping[str, float]) -> tuple[str, ...]:
    lines = [
        f"At least {100 * recall:.4g}% of the images of '{name}' get that label or go to a person."
        for name, recall in recalls.items()
    ]
    if max_error is not None:
        lines.insert(0, f"{_ON_ERRORS} {100 * max_error:.4g}% of the answers are wrong.")
    return tuple(lines)


def with_limits(
    rule: Rule | None, min_confidence: float | None, max_novelty: float | None
) -> Rule | None:
    """Return a model's rule, tightened by the limits that a user gave, or None without either.

    Sending more images to a person misses none, so a guarantee on a recall stays. One on the error
    goes, because the withheld answers may have been the right ones.
    """
    for flag, value in {"--min-confidence": min_confidence, "--max-novelty": max_novelty}.items():
        if value is not None and not 0 <= value <= 1:
            raise UserError(f"{flag} must be between 0 and 1, such as 0.9, and is {value}.")
    if min_confidence is None and max_novelty is None:
        return rule
    rule = rule or Rule()
    limits = {
        "min_confidence": max(rule.min_confidence, min_confidence or 0),
        "max_novelty": min(rule.max_novelty, 1 if max_novelty is None else max_novelty),
    }
    if rule.model_copy(update=limits) == rule:
        return rule
    kept = tuple(line for line in rule.guarantees if not line.startswith(_ON_ERRORS))
    return rule.model_copy(update={**limits, "guarantees": kept})
