"""Loading any source as an `ImageSet`."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data.decoding import Decoding, UnreadableImage
from anyshift.data.frames import expand_frames
from anyshift.data.groups import with_clues
from anyshift.data.imageset import ImageSet, Skipped, concatenate
from anyshift.data.listing import Listing
from anyshift.data.marks import with_listed_marks
from anyshift.data.materialize import derive, materialize
from anyshift.data.names import case_variants, composed, folded, format_list, natural
from anyshift.data.readers.locate import is_entry
from anyshift.data.readers.several_labels import require_one_label
from anyshift.data.sources import read_sources
from anyshift.data.stores import ListedStore

log = logging.getLogger(__name__)

Role = Literal["train", "test", "field", "all"]

_MOST_NAMED = 50  # skipped files that are logged one by one


def require_readable(images: ImageSet) -> None:
    if not len(images):
        raise UserError(f"{images.name}: none of its images can be read.")


def load_images(
    source: Any,
    decoding: Decoding,
    *,
    role: Role = "all",
    strict: bool = False,
    classes: Sequence[str] | None = None,
) -> ImageSet:
    """Read a source, or a list of sources in the order given.

    Of a source with its own splits, the role `train` takes the training and validation rows, and
    `test` takes the test rows, else the validation rows. Both keep only labelled images. `field`
    takes the rows of `test`, with or without labels. With `strict`, an unreadable image is an
    error. `classes`, a model's, helps to read unclear layouts.
    """
    parts = load_parts(source, decoding, role, classes, strict)
    if len({part.name for part in parts if part.classes}) > 1:
        parts = [_with_domain(part) for part in parts]
    images = concatenate(parts)
    _log_skipped(images)
    return images


def load_parts(
    source: Any, decoding: Decoding, role: Role, classes: Sequence[str] | None, strict: bool
) -> list[ImageSet]:
    """Return one set for each source, under names that tell them apart."""
    sources = list(read_sources(source, classes))
    if role in ("train", "test"):
        require_one_label(sources)
    parts = [_load_part(part, decoding, role, classes or ()) for part in sources]
    if not parts:
        raise UserError("No images were given.")
    if strict and (skipped := [skip for part in parts for skip in part.skipped]):
        raise UserError(f"{len(skipped)} of the images cannot be read: {_causes(skipped)}.")
    seen: Counter[str] = Counter()
    for number, part in enumerate(parts):
        seen[part.name] += 1
        if part.classes and seen[part.name] > 1:
            parts[number] = part.replace(name=f"{part.name} ({seen[part.name]})")
    return parts


def _load_part(
    part: Listing | ImageSet, decoding: Decoding, role: Role, known: Sequence[str]
) -> ImageSet:
    if isinstance(part, ImageSet):
        indices = _rows_for(role, part.name, part.columns.get("split"), part.labels >= 0)
        images = part if len(indices) == len(part) else part.subset(indices)
        if (images.decoding.size, images.decoding.region) != (decoding.size, decoding.region):
            images = _decoded_again(images, decoding)
    else:
        listing, part = part, expand_frames(part, decoding)
        labelled = np.array([bool(label) for label in part.labels], bool)
        indices = _rows_for(role, part.name, part.columns.get("split"), labelled)
        if listing.marks and role in ("train", "test"):  # predictions keep every row
            indices = _each_marked_file_once(part, indices)
        images = with_clues(_decode(part, indices, decoding, known), listing)
        images = with_listed_marks(images, listing.marks)
    return images if role in ("all", "field") else _only_labelled(images, role)


def _decoded_again(images: ImageSet, decoding: Decoding) -> ImageSet:
    """Return a set that was already decoded, at the size and in the region of `decoding`."""
    wanted = images.decoding.model_copy(update={"size": decoding.size, "region": decoding.region})
    sides = (images.records[key].max(initial=0) for key in ("width", "height"))
    if not (images.decoding.region or wanted.region) and max(sides) <= images.decoding.size:
        return derive(images, "resized", lambda pixels, _: pixels, wanted)  # no detail was lost
    rows, paths = np.arange(len(images)), list(images.paths)
    listing = Listing(images.name, paths, [""] * len(paths), images.originals)
    store, _, causes = materialize(listing, rows, wanted)
    for index, cause in causes.items():
        raise UnreadableImage(cause, paths[index])
    store = ListedStore(store, rows, wanted.size, images.originals, rows)
    return images.replace(decoding=wanted, _store=store, _rows=rows)


def _rows_for(role: Role, name: str, column: Any, labelled: np.ndarray) -> np.ndarray:
    if role == "all" or column is None or not any(column):
        return np.arange(len(labelled))
    splits = np.asarray(column)
    if role == "train":
        if not (splits == "train").any():
            raise UserError(f"{name}: has no training split, only {format_list(natural(column))}.")
        if unassigned := np.count_nonzero(splits == ""):
            log.warning(f"{name}: left out {unassigned} images that are in no split.")
        if held_out := np.count_nonzero(splits == "test"):
            log.info(f"{name}: its {held_out} test images are kept out of training.")
        return np.flatnonzero(np.isin(splits, ("train", "val")))
    for split, word in (("test", "test"), ("val", "validation")):
        if labelled[splits == split].any():
            log.info(f"{name}: using its {word} split ({np.sum(splits == split)} images).")
            return np.flatnonzero(splits == split)
    if (splits == "test").any():
        if role == "field":
            return np.flatnonzero(splits == "test")
        raise UserError(f"{name}: its test split has no labels, so it cannot be scored.")
    log.info(f"{name}: has no test or validation split; using all {len(splits)} images.")
    return np.arange(len(splits))


def _each_marked_file_once(listing: Listing, indices: np.ndarray) -> np.ndarray:
    """Leave out the rows that repeat a file and its label, as those of its further marks do."""
    first: dict[Any, int] = {}
    for index in indices.tolist():
        path = listing.paths[index]
        repeatable = path in listing.marks and is_entry(path)
        first.setdefault((path, listing.labels[index]) if repeatable else index, index)
    return np.array(list(first.values()), np.int64)


def _decode(
    listing: Listing, indices: np.ndarray, decoding: Decoding, known: Sequence[str]
) -> ImageSet:
    store, rows, causes = materialize(listing, indices, decoding)
    kept = indices[rows >= 0].tolist()
    # Names that a source declares are meant. All rows count, so that every split agrees.
    spelling = case_variants(Counter(listing.labels), {*known, *listing.declared})
    if spelling:
        log.info(f"{listing.name}: capitals are ignored in the classes {format_list(spelling)}.")
    labels = [spelling.get(name, name) for name in map(listing.labels.__getitem__, kept)]
    classes = natural(set(labels) - {""})
    named = {*map(composed, listing.declared), *(listing.labels[index] for index in causes)}
    if classes and (empty := natural({spelling.get(x, x) for x in named} - {"", *classes})):
        log.warning(
            f"{listing.name}: left out classes with no readable image: {format_list(empty)}."
        )
    spellings = Counter(map(folded, classes))
    if alike := [name for name in classes if spellings[folded(name)] > 1]:
        log.warning(
            f"{listing.name}: kept as separate classes despite their names: {format_list(alike)}."
        )
    number = {name: label for label, name in enumerate(classes)}
    fetch = listing.fetch_originals or listing.fetch
    unread = zip(np.flatnonzero(rows < 0).tolist(), indices[rows < 0].tolist(), strict=True)
    return ImageSet(
        name=listing.name,
        decoding=decoding,
        classes=classes,
        labels=np.array([number.get(label, -1) for label in labels], np.int64),
        paths=[listing.paths[index] for index in kept],
        columns={key: np.array(values, str)[kept] for key, values in listing.columns.items()},
        skipped=tuple(Skipped(listing.paths[index], causes[index], at) for at, index in unread),
        positions=np.flatnonzero(rows >= 0),
        _store=ListedStore(store, rows[rows >= 0], decoding.size, fetch, indices[rows >= 0]),
        _rows=np.arange(len(kept)),
    )


def _only_labelled(images: ImageSet, role: Role) -> ImageSet:
    if not len(images):
        raise UserError(f"{images.name}: no readable images. {_causes(images.skipped)}".rstrip())
    unlabelled = images.labels < 0
    if unlabelled.all():
        raise UserError(
            f"{images.name}: the images are unlabelled, and "
            f"{'training' if role == 'train' else 'scoring'} needs labels. Put them in one folder "
            "for each class, or list them in a CSV file with `path` and `label` columns."
            + " Good parts alone go into one such folder."
            * (role == "train")
        )
    if not unlabelled.any():
        return images
    paths = [images.paths[index] for index in np.flatnonzero(unlabelled).tolist()]
    log.warning(
        f"{images.name}: left out {len(paths)} images with no label: {format_list(paths, 3)}."
    )
    gone = np.sort(images.positions[unlabelled])
    positions = images.positions[~unlabelled]
    return images.subset(~unlabelled).replace(
        positions=positions - gone.searchsorted(positions),
        skipped=tuple(
            skip._replace(position=skip.position - int(gone.searchsorted(skip.position)))
            for skip in images.skipped
        ),
    )


def _with_domain(images: ImageSet) -> ImageSet:
    return images.replace(columns={"domain": np.full(len(images), images.name), **images.columns})


def _causes(skipped: Sequence[Skipped]) -> str:
    return format_list((f"{skip.path} ({skip.cause})" for skip in skipped), 10)


def _log_skipped(images: ImageSet) -> None:
    count = len(images.skipped)
    for skip in images.skipped[:_MOST_NAMED]:
        log.warning(f"Skipped {skip.path}: {skip.cause}.")
    if count:
        more = " `anyshift inspect --json` lists them all." if count > _MOST_NAMED else ""
        log.warning(f"{images.name}: skipped {count} of {count + len(images)} images.{more}")
