"""An image as a bag of patches, of which only a few may show its class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MOST_PATCHES = 600_000  # in memory while a head is fitted, which is 0.9 GB of DINOv2-small's
REMEMBERED_PATCHES = 8192  # of the source, and as many of a field
FEWEST_PATCHES = 12  # of each image, in either case
SAMPLE = 256  # random patches of an image, which stand for its background
NEIGHBOUR = 3  # a patch is as unusual as the third nearest of that sample is far


@dataclass(frozen=True, eq=False, repr=False)
class Bag:
    """Patches in an order in which any start is a fair summary of the image.

    Marked patches come first. Then the most unusual patches take turns with random ones.
    """

    tokens: Tensor  # (patches, width), in float16
    marked: Tensor  # whether each lies under a mark
    sampled: Tensor  # whether each was drawn at random

    @classmethod
    def of(cls, tokens: Tensor, marked: Tensor) -> Self:
        drawn = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
        distances = torch.cdist(tokens, tokens[drawn[:SAMPLE]])
        unusual = distances.kthvalue(min(NEIGHBOUR, len(tokens))).values.argsort(descending=True)
        turns = torch.minimum(2 * unusual.argsort(), 2 * drawn.argsort() + 1)
        # A large box must leave room for the background.
        first = marked & (marked[unusual].cumsum(0)[unusual.argsort()] <= FEWEST_PATCHES // 2)
        order = (turns - 2 * len(tokens) * first).argsort()
        return cls(tokens[order].half(), marked[order], (drawn.argsort() < SAMPLE)[order])

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor) -> "Bag":
        return Bag(self.tokens[rows], self.marked[rows], self.sampled[rows])

    def start(self, count: int, favoured: Tensor | None = None) -> "Bag":
        """Return a copy of the first `count` patches, among which will be the `favoured` rows."""
        rank = torch.arange(len(self))
        if favoured is not None:
            rank[favoured] -= len(self)
        return self[rank.argsort()[:count]]


def share_of(patches: int, images: int) -> int:
    """Return how many of so many patches each of the images may keep."""
    return max(patches // max(images, 1), FEWEST_PATCHES)


def nearest_distances(tokens: Tensor, known: Tensor) -> Tensor:
    """Return the distance of each of `(..., width)` tokens to the nearest of `known`."""
    known = known.float()
    closest = torch.nn.functional.linear(tokens, -2 * known, known.square().sum(1)).amin(-1)
    return (closest + tokens.square().sum(-1)).clamp_min(0).sqrt()


def packed(bags: Sequence[Bag]) -> dict[str, Tensor]:
    """Return bags as a few tensors, which `unpacked` reads."""
    columns = {key: torch.cat([vars(bag)[key] for bag in bags]) for key in vars(bags[0])}
    return columns | {"lengths": torch.tensor([len(bag) for bag in bags])}


def unpacked(tensors: Mapping[str, Tensor]) -> list[Bag]:
    lengths = tensors["lengths"].tolist()
    columns = (tensors[key].split(lengths) for key in ("tokens", "marked", "sampled"))
    return [Bag(*parts) for parts in zip(*columns, strict=True)]
