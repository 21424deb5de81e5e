"""What has been measured of a site's head, and the steps that made the site."""

from typing import Any, Literal

from pydantic import Field

from anyshift.core.settings import Settings

Step = dict[str, Any]  # what a command did, as its `--json` prints it


class Score(Settings):
    """A head's score on source images, with the basis on which it was measured."""

    accuracy: float
    balanced_accuracy: float
    basis: Literal["held-out", "cross-validation"]
    images: int
    loss: float | None = None
    # On harsher copies of the same images, if those selected the epoch.
    augmented_accuracy: float | None = None
    augmented_balanced_accuracy: float | None = None


class History(Settings):
    """A site's part of `Model.info`. The scores are dropped whenever the head changes."""

    validation: Score | None = None
    # For each domain of the source, its score under a head that was fitted to the other domains.
    left_out: dict[str, Score] = Field(default_factory=dict)
    adaptations: tuple[Step, ...] = ()
    updates: tuple[Step, ...] = ()
    calibration: Step | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the parts that are there, and `validation` in any case."""
        return {"validation": None} | self.model_dump(mode="json", exclude_defaults=True)
