"""What `auto` tells its user."""

from typing import NamedTuple, Self

from torch import Tensor

from anyshift.adapters.auto.tilt import MIN_IMAGES

_LEFT, _LABEL = "Left the model as it is", "a few labels will do more: see `anyshift label`"
MUCH_CHANGED, DOMINANT = 0.15, 0.8  # shares that only choose among the messages


class Findings(NamedTuple):
    """The figures behind a decision. They are floats, so that a buffer can hold them."""

    images: float = 0
    acted: float = 0
    changed: float = 0  # the share of the answers
    commonest: float = 0  # the largest class's share of the answers, before
    moved: float = 0  # as in `Tilt`

    @classmethod
    def of(cls, before: Tensor, after: Tensor, acted: bool, moved: float) -> Self:
        changed = float((before != after).float().mean())
        commonest = int(before.bincount().max()) / len(before)
        return cls(len(before), acted, changed, commonest, moved)

    def advice(self, action: str) -> str:
        """Say what was done, which is `action` if anything was, and what the user should do."""
        if self.images < MIN_IMAGES:
            return f"{_LEFT}: fewer than {MIN_IMAGES} images are too few to judge."
        if not self.acted and self.moved < 0.5:
            return f"{_LEFT}: these images look like its source."
        count = round(self.changed * self.images)
        done = f"{action}, which changed {count} of {self.images:.0f} answers."
        if self.changed < MUCH_CHANGED:
            done = done if self.acted else f"{_LEFT}: the evidence for a change is too weak."
            if self.commonest > DOMINANT:
                done += (
                    f" One class gets {self.commonest:.0%} of the answers. If it is not that "
                    f"common here, {_LABEL}."
                )
            return done
        if self.commonest > DOMINANT:
            done += (
                f" Before, one class got {self.commonest:.0%} of them. If it truly is that common "
                "here, use --adapt none."
            )
        return f"{done} Under so large a shift, {_LABEL}."
