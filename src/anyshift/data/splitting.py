"""Holding out validation images and folds that training has not seen in any form."""

import logging

import numpy as np

from anyshift.core.errors import UserError
from anyshift.core.seeds import derive_seed
from anyshift.data.duplicates import find_duplicates
from anyshift.data.groups import Relations, divisible, inferred_relations, join, stated_groups
from anyshift.data.imageset import ImageSet
from anyshift.data.names import format_list

log = logging.getLogger(__name__)


def split_validation(
    images: ImageSet,
    fraction: float,
    seed: int,
    *,
    infer_groups: bool = True,
    mend_leaks: bool = False,
) -> tuple[ImageSet, ImageSet]:
    """Return the training and the validation images, both with all of `images.classes`.

    The source's own validation rows are used if it has any. Otherwise about `fraction` of each
    class is drawn, keeping related images on one side, and every class in training. Without
    `infer_groups`, only duplicates and the rows of one `group` count as related. With
    `mend_leaks`, the source's validation rows that are related to its training rows join those.
    """
    if not 0 <= fraction < 1:
        raise UserError(f"The validation fraction must be at least 0 and below 1, not {fraction}.")
    splits = images.columns.get("split", np.full(len(images), ""))
    if (splits == "test").any():
        rest = images.subset(splits != "test")
        return split_validation(
            rest, fraction, seed, infer_groups=infer_groups, mend_leaks=mend_leaks
        )
    held = splits == "val"
    if held.any() or (fraction and len(images)):
        # With two groups, validation would take one, and leave a single group for the folds.
        units, relations = _units(images, 3, infer_groups)
        _report_groups(images, relations)
        held = _check_leaks(images, units, held, mend_leaks)
        if fraction and not held.any():
            rng = np.random.default_rng(derive_seed(seed, "validation"))
            held = _draw(images.labels + 1, units, fraction, rng)
    _warn_of_small_classes(images, held, expect_validation=bool(fraction))
    return images.subset(~held), images.subset(held)


def fold_numbers(images: ImageSet, folds: int) -> np.ndarray:
    """Share each class's images evenly among folds, keeping related images in one fold.

    If there are fewer groups than `folds`, some numbers are not used.
    """
    units, relations = _units(images, 2)
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    if relations or any(images.columns.get("group", ())):
        return _balance(images.labels + 1, first.argsort().argsort()[units], folds)
    return (np.lexsort((first, images.labels[first])).argsort() % folds)[units]


def related_units(images: ImageSet, parts: int = 1) -> np.ndarray:
    """Give each image a number, which its duplicates and the members of its groups share.

    To divide the images into `parts`, an inferred group that is too large for that is cut into
    runs. By default, every group counts, however large it is.
    """
    return _units(images, parts)[0]


def _units(images: ImageSet, parts: int, infer: bool = True) -> tuple[np.ndarray, Relations]:
    """Return `related_units`, and the inferred relations that they follow."""
    units = join(find_duplicates(images), stated_groups(images))
    relations = inferred_relations(images) if infer else {}
    if parts > 1:
        relations = divisible(images, units, relations, parts)
    return join(units, relations.values()), relations


def _balance(labels: np.ndarray, units: np.ndarray, folds: int) -> np.ndarray:
    """Put each unit, from the largest down, into the fold that has the least of its classes."""
    from scipy.sparse import csr_matrix

    # Counted in shares of its class, a rare image weighs more than a common one.
    shares = csr_matrix((1 / np.bincount(labels)[labels], (units, labels)))
    sizes, filled = np.bincount(units), np.zeros((folds, shares.shape[1]))
    chosen, totals = np.zeros(len(sizes), np.int64), np.zeros(folds, np.int64)
    for unit in np.argsort(-shares.max(1).toarray().ravel(), kind="stable"):
        cells = slice(*shares.indptr[unit : unit + 2])
        classes, own = shares.indices[cells], shares.data[cells]
        fold = chosen[unit] = np.lexsort((totals, (filled[:, classes] @ own).round(15)))[0]
        filled[fold, classes] += own
        totals[fold] += sizes[unit]
    return chosen[units]


def _report_groups(images: ImageSet, relations: Relations) -> None:
    if relations:
        found = (f"{name} ({len(set(keys) - {''})} groups)" for name, keys in relations.items())
        log.info(
            f"{images.name}: related images stay on one side of every drawn split, going by "
            f"{' and '.join(found)}. To change that, give --group-column a name, or 'none'."
        )


def _draw(
    labels: np.ndarray, units: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Take units in a random order, each if it brings the classes nearer to their quotas."""
    # Numbered by first appearance, so that the draw does not depend on the pixels' hashes.
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    units = first.argsort().argsort()[units]
    totals = np.bincount(labels).tolist()
    quotas = [max(1, round(total * fraction)) for total in totals]
    taken = [0] * len(totals)
    contents: list[dict[int, int]] = [{} for _ in range(units.max() + 1)]
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        contents[unit][label] = contents[unit].get(label, 0) + 1
    chosen = np.zeros(len(contents), bool)

    def take(unit: int) -> None:
        if all(taken[label] + count < totals[label] for label, count in contents[unit].items()):
            chosen[unit] = True
            for label, count in contents[unit].items():
                taken[label] += count

    order = rng.permutation(len(contents)).tolist()
    for unit in order:
        change = sum(
            abs(quotas[label] - taken[label] - count) - abs(quotas[label] - taken[label])
            for label, count in contents[unit].items()
        )
        if change < 0:
            take(unit)
    # Where every group overshoots a class's quota, the smallest is better than none.
    for unit in sorted(order, key=np.bincount(units).__getitem__):
        needed = not all(taken[label] for label in contents[unit])
        if needed and 2 * (sum(taken) + sum(contents[unit].values())) <= len(labels):
            take(unit)
    return chosen[units]


def _check_leaks(images: ImageSet, units: np.ndarray, held: np.ndarray, mend: bool) -> np.ndarray:
    """Name the held-out images that are related to training images, and return those to keep."""
    leaked = held & np.isin(units, units[~held])
    if not leaked.any():
        return held
    if not mend:
        kept, result = held, "validation will flatter the model"
    elif 2 * leaked.sum() > held.sum():  # the rest would be too few to score a model
        kept, result = np.zeros_like(held), "its validation split counts as training images"
    else:
        kept, result = held & ~leaked, "they count as training images"
    log.warning(
        f"{images.name}: {leaked.sum()} of its own validation images repeat a training image or "
        f"share its group, so {result}: "
        f"{format_list((images.paths[index] for index in np.flatnonzero(leaked).tolist()), 3)}."
    )
    return kept


def _warn_of_small_classes(images: ImageSet, held: np.ndarray, expect_validation: bool) -> None:
    classes = np.array(images.classes, str)
    training, validation = (
        np.bincount(images.labels[side] + 1, minlength=len(classes) + 1)[1:]
        for side in (~held, held)
    )
    single = (training == 1) & (validation == 0)
    problems = {
        "classes with only one image, which is used for training": single,
        "classes with no training image": (training == 0) & (validation > 0),
    }
    if held.any():
        problems["classes with no validation image"] = (training > 1) & (validation == 0)
    elif expect_validation:
        log.warning(f"{images.name}: too few distinct images or groups to hold any out.")
    for problem, which in problems.items():
        if which.any():
            log.warning(f"{images.name}: {problem}: {format_list(classes[which])}.")
