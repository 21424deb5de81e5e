"""A site: all that decides a model's answers at one place, apart from the shared encoders."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshift.core.errors import AnyshiftError, UserError
from anyshift.heads.head import Head
from anyshift.heads.novelty import FEWEST_IMAGES, Novelty
from anyshift.heads.patches import PatchHead
from anyshift.heads.rule import Rule
from anyshift.model.history import History
from anyshift.model.rows import Learnt, Rows
from anyshift.model.tiled import RememberedPatches

SOURCE, FIELD = "source", "field"  # the model as trained, and a new site that is given no name
LONGEST_NAME = 64


class NotFinite(AnyshiftError):
    """A model's outputs hold NaN or infinity, so no answer can be read from them."""


class Answers(NamedTuple):
    """A site's answers for some images, on the CPU."""

    logits: Tensor  # (images, classes), before the temperature
    probabilities: Tensor
    labels: Tensor  # the class that the rule gives each image, as an index
    withheld: Tensor  # whether the rule leaves that image to a person
    novelty: Tensor | None  # unless there are no features, or too few remembered images
    features: Tensor | None  # from the site's own encoders, without any adapter
    places: Tensor | None = None  # of a patch head's strongest evidence, as x and y

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        columns: Any = (None if x[0] is None else torch.cat(x) for x in zip(*parts, strict=True))
        return cls(*columns)

    def rows(self, rows: Any) -> "Answers":
        columns: Any = (None if column is None else column[rows] for column in self)
        return Answers(*columns)

    def require_finite(self) -> "Answers":
        if broken := int((~self.logits.isfinite()).any(1).sum()):
            raise NotFinite(
                f"The model's outputs are not finite for {broken} of {len(self.logits)} images. "
                "If the adapter trains, lower its `lr` or choose another; else train again."
            )
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Site:
    """A head with its temperature, its rule and its remembered rows. It is never changed."""

    classes: tuple[str, ...]
    head: Head
    source: Rows  # labelled source images; none, if `overrides` has changed their features
    field: Rows  # the images that `update` learnt from, or else some of those that `adapt` saw
    temperature: float = 1.0
    rule: Rule | None = None
    # The encoders' tensors that an adapter changed for this site, such as batch-norm statistics.
    overrides: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    # True once a guarantee is proven, because int8 does not give the same answers on every runtime.
    float32: bool = False
    source_logits: Tensor | None = None  # of `source`, from heads like this that had not seen each
    prior: Head | None = None  # the head before the first update, from which every update starts
    learnt: Learnt = dataclasses.field(default_factory=Learnt)  # the labelled field images
    patches: PatchHead | None = None  # whose evidence is the last of the features
    remembered_patches: RememberedPatches = dataclasses.field(default_factory=RememberedPatches)
    history: History = History()  # noqa: RUF009 (it is immutable)

    def answer(self, features: Tensor | None, logits: Tensor | None = None) -> Answers:
        """Answer images from their features. Every command, request and exported graph does so.

        An adapter gives its own `logits`, and the features are then needed only for the novelty.
        """
        if logits is None:
            assert features is not None, "there is nothing else to answer from"
            logits = self.head(features)
        probabilities = _softmax(logits, self.temperature)
        novelty = None if features is None or self.novelty is None else self.novelty(features)
        labels, withheld = (self.rule or Rule()).apply(self.classes, probabilities, novelty)
        return Answers(logits, probabilities, labels, withheld, novelty, features)

    @cached_property
    def novelty(self) -> Novelty | None:
        """What scores features for novelty, unless the site remembers too few images."""
        if len(self.source) + len(self.field) < FEWEST_IMAGES:
            return None
        return Novelty(self.source.features, self.field.features)

    def with_head(self, head: Head, **changes: Any) -> "Site":
        """Return a site with another head, and without anything that was measured of this one."""
        site = self.without_rule().with_history(validation=None, left_out={})
        return dataclasses.replace(site, head=head, source_logits=None, **changes)

    def without_rule(self) -> "Site":
        return dataclasses.replace(self.with_history(calibration=None), rule=None, float32=False)

    def with_history(self, **changes: Any) -> "Site":
        return dataclasses.replace(self, history=self.history.model_copy(update=changes))


def check_site_name(name: str) -> str:
    plain = isinstance(name, str) and name.isprintable() and "/" not in name
    if not (plain and 0 < len(name) <= LONGEST_NAME and name == name.strip()):
        raise UserError(
            f"'{name}' cannot name a site. Use 1 to {LONGEST_NAME} printable characters, without "
            "a slash and without spaces at the ends."
        )
    return name


def _softmax(logits: Tensor, temperature: float) -> Tensor:
    """Return probabilities whose largest is at the largest logit, even where rounding ties two."""
    probabilities = torch.softmax(logits / temperature, dim=1)
    tied = probabilities.argmax(1, keepdim=True) != logits.argmax(1, keepdim=True)
    winner = tied & (logits == logits.amax(1, keepdim=True))
    return torch.where(winner, probabilities * (1 + 2**-22), probabilities)
