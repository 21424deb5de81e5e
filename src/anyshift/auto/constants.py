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


@dataclass(frozen=True)
class TileConstants:
    large: float = 2.0  # from so many times the encoder's input, on the long side, tiles are tried
    most_classes: int = 16  # with more, only marks call for tiles
    enough_with_names: float = 0.95  # of a head anchored to names, whose classes are then everyday
    trial_images: int = 160  # on which each scale is tried
    most_tiles: tuple[int, int] = (12_000, 200_000)  # of the source, on a CPU and elsewhere
    gain: float = 0.9  # a fit is clearly better if it has this share of another's cross-entropy

    stages: tuple[int, ...] = (2, 3)  # of four; the last is left out, which saves a quarter
    evidence: float = 3.0  # its factor among the features, in their own standard deviations

    one_class_stages: tuple[int, ...] = (2, 4)  # without a defect to learn from, the last helps
    one_class_tiles: int = 20
    one_class_images: int = 256
    fewest_good_images: int = 5


TILES = TileConstants()
