"""The default for large images: choosing a scale of tiles, and fitting a patch head at it."""

import logging
import math
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.auto import budget
from anyshift.auto.constants import PLANNER, TILES
from anyshift.auto.frozen import Fit, TileFit, are_large, deviation, fewest_images
from anyshift.auto.request import Request
from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.data.groups import RUNS_HELD_OUT, run_numbers
from anyshift.data.marks import marks_of
from anyshift.data.splitting import fold_numbers
from anyshift.data.tiles import MOST_TILES_READ, spans, tile_count, too_many_tiles
from anyshift.encoders.architectures.tiled import Tiled, has_patch_tokens, patches_a_side
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.embed import even_batches
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.tiles import TileReader
from anyshift.field.operating_point import exceeded_by
from anyshift.heads.bags import REMEMBERED_PATCHES, share_of
from anyshift.heads.fitting import FOLDS, balanced_weights
from anyshift.heads.head import Head
from anyshift.heads.patches import SPARE_KINDS, defect_classes, fit_patch_head, summary
from anyshift.heads.temperature import fit_temperature
from anyshift.heads.weighing import weighed_heads
from anyshift.model.tiled import RememberedPatches, read_bags

log = logging.getLogger(__name__)


def needs_tiles(request: Request, images: ImageSet) -> bool:
    """Return whether the user's marks, tile size or single class call for a patch head."""
    if request.tile == 0:
        return False
    return bool(request.tile) or len(images.classes) == 1 or any(map(len, marks_of(images)))


def worth_trying(request: Request, images: ImageSet, encoder: Backbone, whole: Fit) -> bool:
    """Return whether the images are large or long, and too hard to tell apart when read whole."""
    large = are_large(images, encoder) and request.tile != 0 and has_patch_tokens(encoder)
    enough = TILES.enough_with_names if whole.anchored else PLANNER.simple_enough
    return large and len(images.classes) <= TILES.most_classes and whole.accuracy < enough


class TileSearch:
    """Fits patch heads to the first of `images`, whose order must keep the classes even."""

    def __init__(self, request: Request, encoder: Backbone, images: ImageSet) -> None:
        if not has_patch_tokens(encoder):
            raise UserError(
                f"Marks, tiles and a single class need a vision transformer, and "
                f"{encoder.spec.name} is none. Leave out --backbone."
            )
        self.request, self.backbone, self.images = request, encoder, images
        self.encoder, self.size = FrozenEncoder(encoder, request.device), images.typical_size
        self.one_class = not images.labels.any()
        self.stages = TILES.one_class_stages if self.one_class else TILES.stages

    def best(self, whole: Fit | None = None) -> Fit | None:
        """Return the fit at the best scale, or None if that does not clearly beat `whole`."""
        trial, best, least = min(len(self.images), TILES.trial_images), None, math.inf
        for span in (candidates := self._spans()):
            count = self._affordable(span)
            if len(candidates) == 1 and whole is None:
                return self._announced(self._fit(span, count))
            if count < trial and (best or whole):
                self.request.say(f"To keep the budget, did not try tiles of {span} px.")
                break
            fit = self._fit(span, min(trial, count))
            loss = _loss(fit)
            log.info(f"With {self._describe(span)}, it gets {fit.accuracy:.0%} right.")
            # A finer scale places a defect better, so it stands unless it is clearly worse.
            if best and TILES.gain * loss > least:
                if best.accuracy > (1 + 1 / len(self.images.classes)) / 2:
                    break
                continue  # the coarser one may only have been lucky
            best, least = fit, min(least, loss)
            if fit.accuracy >= PLANNER.simple_enough:
                break
        if best is None or (whole and _loss(best) > TILES.gain * _loss(whole, len(best.labels))):
            self.request.say("Tiles did not clearly beat the whole image, so they are not used.")
            return None
        assert best.tiles is not None
        if (count := self._affordable(best.tiles.span)) > len(best.labels):
            best = self._fit(best.tiles.span, count)
        return self._announced(best)

    def _spans(self) -> list[int]:
        """Return the sides of a tile to try, in the original's pixels, from coarse to fine."""
        largest: tuple[int, ...] = self.size
        side = self.backbone.spec.size
        if not self.images.decoding.region:
            largest = (
                int(self.images.records["width"].max()),
                int(self.images.records["height"].max()),
            )
        if span := self.request.tile:
            if cause := too_many_tiles(largest, span):
                raise UserError(f"{self.images.name}: has an image with {cause}. Raise --tile.")
            return [span]
        found = [x for x in spans(self.size, side) if tile_count(largest, x) <= MOST_TILES_READ]
        found = found or [next(spans(largest, side))]
        if self.one_class:  # no defect can show which scale is right
            few = [x for x in found if tile_count(self.size, x) <= TILES.one_class_tiles]
            return few[-1:] or found[:1]
        boxes = np.concatenate(marks_of(self.images))
        sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
        if sides.any():  # points have no size
            # In a tile of this side, the median box spans one patch.
            widest = np.median(sides[sides > 0]) * patches_a_side(self.backbone)
            fine = [x for x in found if x <= widest]
            # Cross-validation may yet find one scale coarser enough, at a quarter of the cost.
            return found[max(len(found) - len(fine) - 1, 0) :]
        return found

    @cached_property
    def _seconds_a_pass(self) -> float:
        return budget.seconds_each(self.backbone, self.request.device)

    def _affordable(self, span: int) -> int:
        """Return how many images may be read at this scale, within the budget and the limits."""
        request, tiles = self.request, tile_count(self.size, span) + 1
        count = request.settings.limit or TILES.most_tiles[request.device.type != "cpu"] // tiles
        if self.one_class:
            count = min(count, TILES.one_class_images)
        if math.isfinite(request.seconds):
            available = PLANNER.embedding_share * (request.seconds - request.spent)
            count = min(count, int(available / (tiles * self._seconds_a_pass)))
        return min(max(count, fewest_images(len(self.images.classes))), len(self.images))

    def _fit(self, span: int, count: int) -> Fit:
        images = self.images.subset(slice(count))
        labels, folds, classes = torch.tensor(images.labels), _folds(images), len(images.classes)
        decoding = images.decoding.model_copy(update={"tile": span})
        log.info(f"Reading {count} images as {self._describe(span)}.")
        bags, spreads = read_bags(TileReader(self.encoder, decoding, self.stages), images)
        whole = torch.cat([self.encoder.cached(images, rows) for rows in even_batches(count)])
        kinds = defect_classes(bags, labels, folds)
        patches, evidence = fit_patch_head(bags, labels, folds, kinds, distance=self.one_class)
        unit = deviation(F.normalize(whole))
        gains = [float(f"{x:.4g}") for x in (unit / deviation(spreads), unit * TILES.evidence)]
        scores = evidence.shape[1] + SPARE_KINDS
        with torch.random.fork_rng(devices=[]):
            classifier = Tiled(self.backbone, classes, self.stages, scores, gains)
        features = classifier.join([whole, spreads, evidence])
        if self.one_class:
            head = _threshold_head(features, scores, self.request.max_false_alarms)
            solve, held_out = (lambda *_: head), head(features)
        else:
            solve, held_out = weighed_heads(features, labels, classes, folds, scores)
        kept = [summary(bag, patches, share_of(REMEMBERED_PATCHES, count)) for bag in bags]
        tiles = TileFit(classifier, span, patches, RememberedPatches(kept, labels))
        return Fit([self.backbone], [1.0], features, labels, solve, held_out, None, False, tiles)

    def _announced(self, fit: Fit) -> Fit:
        assert fit.tiles is not None
        passes = 1 + tile_count(self.size, fit.tiles.span) * max(self.stages) / 4
        seconds = passes * self._seconds_a_pass
        self.request.say(
            f"A typical image of {self.size[0]} x {self.size[1]} px is read whole and as "
            f"{self._describe(fit.tiles.span)}."
        )
        log.info(f"That takes about {seconds:.2g} s an image on {self.request.device}.")
        if (count := len(fit.labels)) < len(self.images):
            more = "To use more, add --method auto --set limit=N."
            self.request.say(f"Read {count} of the {len(self.images)} images as tiles. {more}")
        return fit

    def _describe(self, span: int) -> str:
        count = tile_count(self.size, span)
        scale = self.backbone.spec.size / span
        return f"{count} tile{'s' * (count > 1)} of {span} px, at a scale of {scale:.2g}"


def _folds(images: ImageSet) -> Tensor:
    """Keep related images in one fold, unless frames that look alike leave a class a single one."""
    folds = fold_numbers(images, FOLDS)
    for label in np.unique(images.labels):
        if len(set(folds[own := images.labels == label])) < min(own.sum(), 2):
            log.warning(
                f"{images.name}: all images of '{images.classes[label]}' are related or look "
                f"alike. {RUNS_HELD_OUT}"
            )
            runs = np.unique(run_numbers(images, [""] * len(images))[own], return_inverse=True)[1]
            folds[own] = runs % FOLDS
    return torch.from_numpy(folds)


def _threshold_head(features: Tensor, scores: int, false_alarms: float) -> Head:
    """Flag an image whose distance to the good patches so few held-out good images exceed."""
    distances = features[:, -scores].double().numpy()
    threshold = exceeded_by(distances, np.ones(len(distances)), false_alarms)
    slope = torch.tensor([-0.5, 0.5]) / max(distances.std(), 0.01 * threshold, 1e-6)
    weight = torch.zeros(2, features.shape[1])
    weight[:, -scores] = slope
    return Head(weight, -slope * threshold)


def _loss(fit: Fit, count: int | None = None) -> float:
    """Return the class-balanced, calibrated cross-entropy of the first held-out logits."""
    logits, labels = fit.held_out[:count], fit.labels[:count]
    losses = F.cross_entropy(logits / fit_temperature(logits, labels), labels, reduction="none")
    return float(balanced_weights(labels) @ losses)
