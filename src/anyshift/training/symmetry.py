"""Whether mirroring or turning an image leaves it a typical member of its class."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.data import ImageSet
from anyshift.data.sampling import balanced_sample
from anyshift.encoders.architectures.base import to_images

IMAGES, FEWEST, SIDE = 600, 60, 16
TELLING = 0.58  # a test this accurate sees a difference; 0.5 is chance


def symmetries(images: ImageSet, seed: int) -> tuple[bool, bool]:
    """Whether the classes look the same in a mirror, and after a quarter turn."""
    images = balanced_sample(images, IMAGES, seed)
    small = torch.cat(
        [
            F.adaptive_avg_pool2d(to_images(images.pixels([index]), torch.device("cpu")), SIDE)
            for index in range(len(images))
        ]
    )
    small, labels = small - small.mean((2, 3), keepdim=True), torch.tensor(images.labels)
    return (
        _looks_alike(small, labels, lambda x: x.flip(3)),
        _looks_alike(small, labels, lambda x: x.rot90(1, (2, 3))),
    )


def _looks_alike(images: Tensor, labels: Tensor, change: Callable[[Tensor], Tensor]) -> bool:
    """If so, an image's nearest classmate is a changed one as often as an unchanged one."""
    plain, changed = (F.normalize(x.flatten(1)) for x in (images, change(images)))
    others = (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool)
    nearest = [(plain @ x.T).masked_fill(~others, -2).amax(1) for x in (plain, changed)]
    share = ((nearest[0] - nearest[1]).sign().mean().item() + 1) / 2
    # Few images prove nothing, and a wrong symmetry costs more than a missed one.
    return len(labels) >= FEWEST and share + 0.5 / math.sqrt(len(labels)) < TELLING
