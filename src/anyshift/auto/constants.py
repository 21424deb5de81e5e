"""Every constant of the default method. `docs/auto.md` says on which data each was chosen."""

from dataclasses import dataclass

SIGLIP, DINO = "google/siglip-base-patch16-224", "facebook/dinov2-small"


@dataclass(frozen=True)
class PlannerConstants:
    encoders: tuple[str, ...] = (SIGLIP, DINO)  # the costliest first; they take one size

    most_images: tuple[int, int] = (2000, 20_000)  # of the source, on a CPU and on another device
    fewest_images: int = 48
    fewest_a_class: int = 8
    trial_images: int = 192  # on which the first encoder is tried
    simple_images: int = 512  # where the first encoder suffices, more would add nothing
    simple_enough: float = 0.99  # the accuracy at which it does so without the names
    names_share: float = 0.75  # of the head, where the names help but do not suffice
    domain_folds: int = 20  # with more domains than this, several are left out at a time

    field_images: int = 2000
    embedding_share: float = 0.7  # of the budget that is left; the rest is for fitting and saving


PLANNER = PlannerConstants()
