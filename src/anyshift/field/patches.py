"""Fitting a site's patch head again, to the source's remembered patches and the field's labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.data.names import format_list
from anyshift.encoders.architectures.tiled import Tiled
from anyshift.heads.bags import REMEMBERED_PATCHES, share_of
from anyshift.heads.fitting import FOLDS
from anyshift.heads.patches import fit_patch_head, summary
from anyshift.model.model import Model, with_site
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Rows, image_ids
from anyshift.model.site import Site
from anyshift.model.storage import PATCHES
from anyshift.model.tiled import TileEmbedder, read_bags

log = logging.getLogger(__name__)


class Refitted(NamedTuple):
    site: Site  # with the new patch head, and still with its old linear one
    rows: Rows  # the labelled rows, with evidence from a patch head that had not seen them
    features: Tensor  # of the field, with the new head's evidence for the unlabelled images


def refit_patches(
    predictor: Predictor,
    rows: Rows,
    classes: Sequence[str],
    groups: np.ndarray,
    labelled: ImageSet,
    field: ImageSet,
) -> Refitted:
    """Fit the patch head to the labelled `rows`, reading those that are `labelled` now."""
    if not predictor.site.remembered_patches.source:
        raise UserError(
            f"The model lacks its {PATCHES}, so an update would forget the defects that it knows. "
            "Copy that file into its folder again."
        )
    site, embedder, classifier = predictor.site, predictor.embedder, predictor.model.classifier
    assert site.patches and isinstance(embedder, TileEmbedder) and isinstance(classifier, Tiled)
    remembered, ids = site.remembered_patches, rows.ids.tolist()
    read = read_bags(embedder.reader, labelled)[0] if len(labelled) else []
    bags = {**remembered.field, **dict(zip(image_ids(labelled).tolist(), read, strict=True))}
    own, labels = [bags[key] for key in ids], torch.cat([remembered.labels, rows.labels])
    kinds = _kinds(predictor.model, classes, labels)
    folds = torch.cat([torch.full_like(remembered.labels, -1), _folds(rows.labels, groups)])
    patches, evidence = fit_patch_head(
        [*remembered.source, *own], labels, folds, kinds, distance=len(site.patches.good) > 0
    )
    count = share_of(REMEMBERED_PATCHES, len(own))
    kept = {key: summary(bags[key], patches, count) for key in ids}
    site = replace(site, patches=patches, remembered_patches=replace(remembered, field=kept))

    features, columns = rows.features.clone(), classifier.columns(evidence[folds >= 0])
    features[:, -columns.shape[1] :] = columns
    refitted = Predictor(with_site(predictor.model, site), device=predictor.device)
    field_features, places = refitted.embed(field), {key: row for row, key in enumerate(ids)}
    for row, key in enumerate(image_ids(field).tolist()):
        if key in places:
            field_features[row] = features[places[key]]
    return Refitted(site, replace(rows, features=features), field_features)


def with_first_defect(
    rows: Rows, classes: Sequence[str], placeholder: str
) -> tuple[Rows, tuple[str, ...]]:
    """Have the first named defect take the place of a one-class model's second class."""
    if (rows.labels == 1).any():
        return rows, tuple(classes)
    if len(classes) == 2:
        return rows, (classes[0], placeholder)
    labels, answers = (x - (x > 1).long() for x in (rows.labels, rows.answers))
    return replace(rows, labels=labels, answers=answers), (classes[0], *classes[2:])


def _kinds(model: Model, classes: Sequence[str], labels: Tensor) -> list[int]:
    """Return the source's kinds of defect, in their columns, and then each class added since."""
    source = model.sites[next(iter(model.sites))]
    assert source.patches is not None
    first = 1 if len(source.patches.good) else len(source.classes)
    kinds = source.patches.kinds.tolist()
    kinds += [x for x in range(first, len(classes)) if (labels == x).sum() > 1]
    room = model.classifier.options["scores"] - bool(len(source.patches.good))
    if left_out := [classes[kind] for kind in kinds[room:]]:
        log.warning(
            f"The patch head has no room for {format_list(left_out)}, so only the whole image "
            "shows those. To teach it more kinds, train again with them in the source."
        )
    return kinds[:room]


def _folds(labels: Tensor, groups: np.ndarray) -> Tensor:
    """Deal the groups to the folds in turn, one class after the other."""
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    return torch.tensor(np.lexsort((first, labels.numpy()[first])).argsort()[members] % FOLDS)
