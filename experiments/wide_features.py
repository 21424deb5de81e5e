"""Do statistics of DINOv2's patch tokens help? `python experiments/wide_features.py DATA_ROOT`.

Each variant adds some to the default's two pooled features, on the pairs whose class names the
default cannot use. Labelling is simulated by revealing 50 of a target's own labels at random, for
seeds 0 to 9, and the rest of the target is scored.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from real_pairs import DIRECTIONS, Direction, parser, store, stored
from torch import Tensor

from anyshift.auto.constants import DINO, SIGLIP
from anyshift.data import Decoding, ImageSet, load_images, match_classes
from anyshift.encoders.architectures.base import to_images
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.encoders.embed import even_batches
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.int8 import quantise
from anyshift.encoders.store import VectorStore
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.field.refit import Examples, FieldSpace
from anyshift.heads.fitting import ridge_head

NAMED, SEEDS, LABELS = ("traffic_signs", "aerial"), range(10), 50
BLOCKS = (3, 6, 8, 9, 12)
STATISTICS = (torch.mean, lambda x, dim: x.std(dim, correction=0), torch.amax, torch.amin)
# The blocks, and how many of the statistics are taken at each.
VARIANTS = {
    "none": ((), 0),
    "8, 12 with extremes": ((8, 12), 4),
    "6, 12 with extremes": ((6, 12), 4),
    "9, 12": ((9, 12), 2),
    "6, 12": ((6, 12), 2),
    "6": ((6,), 2),
    "3, 6": ((3, 6), 2),
    "3, 6, 9, 12": ((3, 6, 9, 12), 2),
}
STORE = VectorStore([DINO, "patch statistics", BLOCKS], f"{DINO}, statistics", 224)


@cache
def encoder(name: str) -> FrozenEncoder:
    return FrozenEncoder(create_backbone(name, int8=True).eval(), torch.device("cpu"))


@torch.no_grad()
def embedded(images: ImageSet) -> tuple[list[Tensor], Tensor]:
    """Return the pooled features, and the statistics as `(images, block, statistic, width)`."""
    dino, batches = encoder(DINO), even_batches(len(images))
    stem, (*stages, _) = quantise(dino.backbone)

    def statistics(pixels: np.ndarray) -> Iterator[Tensor]:
        x = stem(dino.backbone.normalize(to_images(pixels, dino.device)))
        for number, block in enumerate((block for stage in stages for block in stage), 1):
            x = block(x)
            if number in BLOCKS:
                patches = F.layer_norm(x[:, 1:], x.shape[2:], eps=1e-6)
                yield from (statistic(patches, 1) for statistic in STATISTICS)

    def of_rows(rows: np.ndarray) -> Tensor:
        keys = [key.tobytes() for key in images.records["digest"][rows]]
        return STORE.get_or_make(
            keys, lambda x: torch.cat([*statistics(images.pixels(rows[x]))], 1)
        )

    pooled = [torch.cat([encoder(x).cached(images, r) for r in batches]) for x in (SIGLIP, DINO)]
    table = torch.cat([of_rows(rows) for rows in batches])
    return pooled, table.view(len(images), len(BLOCKS), len(STATISTICS), -1)


def joined(pooled: list[Tensor], table: Tensor, variant: str, source: int) -> Tensor:
    """Give each encoder, and the statistics together, one spread over the first `source` rows."""
    blocks, count = VARIANTS[variant]
    statistics = [table[:, BLOCKS.index(block), x] for block in blocks for x in range(count)]
    return torch.cat(
        [
            z / (len(group) * z[:source].var(0).sum()).sqrt()
            for group in (pooled[:1], pooled[1:], statistics)
            for z in map(F.normalize, group)
        ],
        1,
    )


def measure(direction: Direction, root: Path) -> dict[str, Any]:
    source, target = (
        load_images(root / direction.dataset / name, Decoding(size=224)) for name in direction[1:]
    )
    (ours, our_table), (theirs, their_table) = embedded(source), embedded(target)
    pooled = [torch.cat(parts) for parts in zip(ours, theirs, strict=True)]
    table, classes, results = torch.cat([our_table, their_table]), len(source.classes), {}
    truth = match_classes(target.classes, source.classes)[target.labels]
    for variant in VARIANTS:
        x, z = joined(pooled, table, variant, len(source)).split([len(source), len(target)])
        head, scores = ridge_head(x, torch.tensor(source.labels), classes), []
        space = FieldSpace(z.numpy(), head, Examples(x.numpy(), source.labels))
        for seed in SEEDS:
            asked, rest = np.split(np.random.default_rng(seed).permutation(len(z)), [LABELS])
            fit = space.refit(Examples(z.numpy()[asked], truth[asked]), asked, classes)
            scores.append(balanced_accuracy(fit.head(z[rest]).argmax(1).numpy(), truth[rest]))
        start = balanced_accuracy(head(z).argmax(1).numpy(), truth)
        results[variant] = {
            "start": round(100 * start, 2),
            "labels": round(100 * float(np.mean(scores)), 2),
        }
    return results


def main() -> None:
    given = parser(__doc__).parse_args()
    for direction in DIRECTIONS:
        if direction.dataset not in NAMED and direction.name not in stored("wide_features"):
            store(
                "wide_features",
                direction.name,
                result := measure(direction, given.root),
                given.runs,
            )
            print(direction.name, result, flush=True)


if __name__ == "__main__":
    main()
