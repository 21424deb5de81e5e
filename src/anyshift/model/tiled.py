"""Answering with a patch head: the features of tiled images, and where their evidence lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshift.data import ImageSet, match_classes
from anyshift.data.class_map import rename_classes
from anyshift.data.marks import marks_of
from anyshift.encoders.architectures.tiled import spread
from anyshift.encoders.embed import Embedder, with_progress
from anyshift.encoders.tiles import TileReader
from anyshift.heads.bags import MOST_PATCHES, Bag, share_of
from anyshift.heads.patches import heat, pooled

if TYPE_CHECKING:
    from anyshift.model.model import Model

ANOMALY = "anomaly"  # the second class of a model that was trained on one
FALSE_ALARMS = 0.05  # of such a model, unless the user states a rate
NOTABLE = 2.0  # a heat map shows the patches that stand out by more standard deviations


@dataclass(frozen=True, eq=False, repr=False)
class RememberedPatches:
    """A few patches of each labelled image, from which an update fits the patch head again."""

    source: Sequence[Bag] = ()
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))  # of `source`
    field: Mapping[int, Bag] = field(default_factory=dict)  # by image id


class Reading(NamedTuple):
    features: Tensor
    places: Tensor  # (images, 2): x and y of the strongest evidence, in the original's pixels


class TileEmbedder(Embedder):
    """Computes the features of the site that answers, whose patch head gives the last of them."""

    def __init__(self, model: "Model", device: torch.device, *, cache: bool = True) -> None:
        site = model.active_site
        assert site.patches is not None, "only a site with a patch head reads tiles"
        super().__init__(model.classifier, device, cache=cache, float32=site.float32)
        self.patches = replace(site.patches, good=site.patches.good.float())
        stages = self.classifier.options["stages"]
        self.reader = TileReader(self.encoders[0], model.decoding, stages, cache)
        self._grids: dict[tuple[str, bytes], np.ndarray] = {}  # of the batch that was read last

    def read(self, images: ImageSet, rows: np.ndarray) -> Reading:
        spreads, evidence, places, grids = [], [], [], []
        for patches in self.reader(images, rows):
            values = heat(scores := self.patches(patches.tokens))
            spreads.append(spread(patches.tokens))
            evidence.append(pooled(scores))
            places.append(patches.place(int(values.argmax())))
            grids.append(patches.grid(values.numpy() - NOTABLE))
        self._grids = dict(zip(_keys(images, rows), grids, strict=True))
        (encoder,), cached = self.encoders, self.cache and len(images) > 1
        whole = encoder.cached(images, rows) if cached else encoder.encode(images.pixels(rows))
        parts = whole, torch.stack(spreads), torch.stack(evidence)
        return Reading(self.classifier.join(parts), torch.tensor(places))

    def heat_maps(self, images: ImageSet, rows: np.ndarray) -> list[np.ndarray]:
        """Return a grid of evidence for each row. Those that were just answered need no pass."""
        if not self._grids.keys() >= set(keys := _keys(images, rows)):
            self.read(images, rows)
        return [self._grids[key] for key in keys]

    def of_rows(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        return self.read(images, rows).features

    def of_pixels(self, pixels: np.ndarray) -> Tensor:
        return self._forward(pixels)  # which says that this model needs the originals


def _keys(images: ImageSet, rows: np.ndarray) -> list[tuple[str, bytes]]:
    return [(images.paths[row], images.records["digest"][row]) for row in rows.tolist()]


def read_bags(reader: TileReader, images: ImageSet) -> tuple[list[Bag], Tensor]:
    """Return as many of each image's patches as memory allows, and the spread of all of them."""
    bags, spreads, marks = [], [], marks_of(images)
    found = reader(images, np.arange(len(images)))
    for (row,) in with_progress(images, list(np.arange(len(images))[:, None])):
        patches = next(found)
        bag = Bag.of(patches.tokens, patches.under(marks[row]))
        bags.append(bag.start(share_of(MOST_PATCHES, len(images))))
        spreads.append(spread(patches.tokens))
    return bags, torch.stack(spreads)


def with_model_classes(images: ImageSet, model: "Model", names: Mapping[str, str]) -> ImageSet:
    """Rename the classes for scoring."""
    images = rename_classes(images, names)
    return rename_classes(images, as_anomalies(images.classes, model))


def as_anomalies(classes: Sequence[str], model: "Model") -> dict[str, str]:
    """Return new names for the classes that, to a model of good parts alone, are anomalies."""
    matched = match_classes(classes, model.classes)
    # Without a good part among them, a name may just as well be another word for those.
    if not (knows_no_defect(model) and (matched == 0).any()):
        return {}
    return {x: model.classes[1] for x, label in zip(classes, matched, strict=True) if label < 0}


def knows_no_defect(model: "Model") -> bool:
    """Return whether the site that answers has learnt from good parts alone."""
    return model.classes[1:] == (placeholder(model),)


def placeholder(model: "Model") -> str | None:
    """Return the name that a model of good parts alone gives to all else, until it learns one."""
    return model.record.get("one_class", {}).get("other")
