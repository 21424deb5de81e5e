"""Which level of nested folders is the split, which the domain and which the class."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyshift.data.names import (
    common_spellings,
    composed,
    folded,
    format_list,
    match_classes,
    means_unlabelled,
    natural,
    split_named,
    split_within,
)
from anyshift.data.readers.scan import Parts

log = logging.getLogger(__name__)

CONTAINERS = frozenset(
    {"images", "image", "imgs", "img", "data", "jpegimages", "photos", "pictures", "files"}
    | {"unlabelled", "unlabeled", "jpeg", "jpg", "png"}
)
# These words may stand beside a split's name without changing it: `test_set`, `train_images_v2`.
_FILLERS = CONTAINERS | {"set", "split", "dataset", "v", "stg", "stage", "part"}
_PART_WORDS = frozenset(
    {"part", "batch", "shard", "chunk", "vol", "volume", "archive", "download", "zip", "folder"}
    | {"fold", "split", "subset", "train", "val", "test"}
)
_NOT_CLASSES = re.compile(r"images|imgs|unknown|unclassified|uncategori[sz]ed|todo|labell?ed")
# Sub-folders that recur in every class without being classes: batch_1, day2, 2024-05-01.
_BATCH = re.compile(
    r"(batch|part|day|week|session|run|lot|set|fold|shard|cam|camera)[ _-]*\d+"
    r"|(19|20)\d\d([ _.-]?\d\d){0,2}"
)
PERSON_FOLDER = re.compile(r"(patient|subject|participant)[ _-]*(id)?[ _-]*\d+")


class Place(NamedTuple):
    """A place is what a folder says about its images. A field is empty if it says nothing."""

    split: str
    domain: str
    label: str


def read_layout(
    name: str, counts: Mapping[Parts, int], hint: Sequence[str] | None
) -> dict[Parts, Place]:
    """Return the place of each folder, given the number of images directly in it."""
    splits, rest = _take_splits(name, list(counts))
    rest = _unwrap(rest, splits, hint)
    unlabelled = _unlabelled_names(rest, hint)
    if not _has_domains(rest, counts, hint):
        rest = {folder: parts for folder, parts in rest.items() if not unlabelled & {*parts[:1]}}
        rest = _unwrap(_without_parts(name, _unwrap(rest, splits, hint), hint), splits, hint)
    by_domain = _has_domains(rest, counts, hint)
    places = {folder: Place(splits.get(folder, ""), "", "") for folder in counts}
    for folder, parts in rest.items():
        domain, label = (*parts, "", "")[:2] if by_domain else ("", (*parts, "")[0])
        label = "" if label in unlabelled else label
        places[folder] = Place(splits.get(folder, ""), composed(domain), composed(label))
    places = _spell_alike(places)
    blank = {part for folder, place in places.items() if not place.label for part in folder}
    if blank & unlabelled:
        log.warning(
            f"{name}: the images in {format_list(natural(blank & unlabelled))} are read as "
            "unlabelled. If that is a class, rename its folder."
        )
    classes = natural(place.label for place in places.values() if place.label)
    odd = [label for label in classes if _NOT_CLASSES.fullmatch(label.lower())]
    if len(classes) > 1 and (odd := [label for label in odd if label not in (hint or ())]):
        log.warning(
            f"{name}: the folder {format_list(odd)} is read as a class. If its images have no "
            "label, name it 'unlabelled'."
        )
    labels = format_list(classes)
    if by_domain:
        domains = format_list(natural(place.domain for place in places.values() if place.domain))
        log.info(f"{name}: read as domains ({domains}) that hold classes ({labels}).")
    elif any(len(parts) > 1 for parts in rest.values()):
        log.info(f"{name}: read as classes ({labels}), each with its sub-folders.")
    return places


def doubt_classes(classes: Sequence[str], hint: Sequence[str] | None) -> str | None:
    """Say why folders with these names may not be classes, and what to do about it."""
    if not classes or (hint and (match_classes(classes, hint) >= 0).all()):
        return None
    shown = format_list(classes)
    batches = len(classes) > 1 and all(_BATCH.fullmatch(name.lower()) for name in classes)
    if batches or _numbered_words(classes) & _PART_WORDS:
        return (
            f"its classes ({shown}) look like batches or the parts of a download. If so, give "
            "those folders as separate sources, or list the labels in a CSV file."
        )
    # `trainA` and `testA` are splits, but `train_station` and `test_tube` are not.
    starts = [re.match(r"(train|val|test)(ing|id|idation)?[\W_]*(.*)", n, re.I) for n in classes]
    words = {start[1].lower() for start in starts if start}
    if len(words) > 1 and any(start and len(start[3]) < 3 for start in starts):
        return (
            f"its classes ({shown}) look like splits. If so, name the folders train, val and "
            "test, and put a folder for each class inside them."
        )
    return None


def _words(name: str) -> list[str]:
    """Split a name into words of letters, so `TrainSet_2` gives `train` and `set`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"^(train|val|test)(ing|idation)?(?=set|data|im)", r"\g<0> ", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def _numbered_words(names: Sequence[str]) -> set[str]:
    """Return the words of several names that differ only in their numbers, as parts' names do."""
    stems = {tuple(_words(re.sub(r"(?i)(?<=part)[ _-][a-z]$", "", name))) for name in names}
    return set(stems.pop()) if len(names) > 1 and len(stems) == 1 else set()


def _without_parts(
    name: str, rest: dict[Parts, Parts], hint: Sequence[str] | None
) -> dict[Parts, Parts]:
    """Drop a first level such as `images_001` and `images_002`, which only cuts up a download."""
    tops = natural(parts[0] for parts in rest.values() if parts)
    words = _numbered_words(tops)
    is_known = hint and (match_classes(tops, hint) >= 0).any()
    # `part_1` and `part_2` alone may be a factory's classes, and `image_class_1` is one.
    is_parts = words & CONTAINERS and (words <= CONTAINERS or words & _PART_WORDS)
    if is_known or not is_parts:
        return rest
    log.warning(f"{name}: {format_list(tops)} are read as parts of one folder, not as classes.")
    return {folder: parts[1:] for folder, parts in rest.items()}


def _unlabelled_names(rest: dict[Parts, Parts], hint: Sequence[str] | None) -> set[str]:
    """Return the folder names that mean no label, unless labels on things are the subject."""
    names = {part for parts in rest.values() for part in parts[:2]}
    found = {name for name in names if means_unlabelled(name)}
    classes = {parts[-1] for parts in rest.values() if parts} - found
    if any("label" in name.lower() for name in classes):  # bottles: `with_label` and `no_label`
        return set()
    return {name for name in found if folded(name) not in map(folded, hint or ())}


def _take_splits(name: str, folders: list[Parts]) -> tuple[dict[Parts, str], dict[Parts, Parts]]:
    """Return each folder's split, and its path without that level."""
    for depth in range(min(3, max(map(len, folders), default=0))):
        deep = [parts for parts in folders if len(parts) > depth]
        named = _split_names(deep, depth)
        if not named or (depth and 2 * len(deep) < len(folders)):
            continue
        splits = {parts: named.get(parts[depth], "") for parts in deep}
        if others := natural(parts[depth] for parts in deep if not splits[parts]):
            log.warning(f"{name}: not in a train, val or test folder: {format_list(others)}.")
        return splits, {parts: parts[:depth] + parts[depth + 1 :] for parts in folders}
    return {}, {parts: parts for parts in folders}


def _split_names(folders: list[Parts], depth: int) -> dict[str, str]:
    """Map folder names to splits. `train` beside `bus` is a class, and so is `test_tube`."""
    names = {parts[depth] for parts in folders}
    plain = {name: split for name in names if (split := split_named(name))}
    if len(plain) == len(names) or len(set(plain.values())) > 1:
        return plain
    # `seg_train` and `seg_test` differ in nothing but the split, and so do `train` and `test1`.
    loose = {name: split for name in names if (split := split_within(" ".join(_words(name))))}
    rests = {
        tuple(word for word in _words(name) if not (split_named(word) or word in _FILLERS))
        for name in loose
    }
    return loose if len(set(loose.values())) > 1 and len(rests) == 1 else {}


def _unwrap(
    rest: dict[Parts, Parts], splits: Mapping[Parts, str], hint: Sequence[str] | None
) -> dict[Parts, Parts]:
    """Drop leading folders that hold everything of their split, such as an archive's top one."""
    known = {folded(name) for name in hint or ()}
    by_split: dict[str, dict[Parts, Parts]] = defaultdict(dict)
    for folder, parts in rest.items():
        by_split[splits.get(folder, "")][folder] = parts
    for group in by_split.values():  # what is one class of several in one split is so in all
        if len(tops := {folded(parts[0]) for parts in group.values() if parts}) > 1:
            known |= tops
    for split, group in by_split.items():
        while len(tops := {parts[0] for parts in group.values() if parts}) == 1:
            top = folded(tops.pop())
            holds_images = any(len(parts) == 1 for parts in group.values())
            repeats = split_within(top) == split  # unzipping makes `test1/test1`
            if top in known or (holds_images and top not in CONTAINERS and not repeats):
                break
            group.update({folder: parts[1:] for folder, parts in group.items()})
    return {folder: by_split[splits.get(folder, "")][folder] for folder in rest}


def _has_domains(
    rest: Mapping[Parts, Parts], counts: Mapping[Parts, int], hint: Sequence[str] | None
) -> bool:
    weights: Counter[Parts] = Counter()
    for folder, parts in rest.items():
        weights[parts] += counts[folder]
    pairs = {(parts[0], folded(parts[1])) for parts in weights if len(parts) > 1}
    if not pairs:
        return False
    recurring = Counter(inner for _, inner in pairs)
    if hint:
        outer = (match_classes(list({parts[0] for parts in weights if parts}), hint) >= 0).sum()
        inner = (match_classes([parts[1] for parts in weights if len(parts) > 1], hint) >= 0).any()
        if outer or inner:
            return len(recurring.keys() & map(folded, hint)) > outer
    nested = sum(count for parts, count in weights.items() if len(parts) > 1)
    shared = [name for name, count in recurring.items() if count > 1]
    # In `ill/patient1` the patient is a group, but in `session1/subject1` the subject is a class.
    sessions = all(_BATCH.fullmatch(folded(outer)) for outer, _ in pairs)
    return (
        (sessions or not all(map(PERSON_FOLDER.fullmatch, shared)))
        and 2 * nested > weights.total()
        and len(recurring) > 1
        and 2 * sum(recurring[name] for name in shared) > len(pairs)
        and not all(name in CONTAINERS or _BATCH.fullmatch(name) for name in shared)
    )


def _spell_alike(places: dict[Parts, Place]) -> dict[Parts, Place]:
    """Make `train/dog` and `val/Dog` one class, under the training data's spelling."""
    labels = defaultdict(list)
    for place in sorted(places.values(), key=lambda place: place.split != "train"):
        labels[place[:2]].append(place.label)
    spellings = dict(zip(labels, common_spellings(labels.values()), strict=True))
    return {
        folder: place._replace(label=spellings[place[:2]][place.label])
        for folder, place in places.items()
    }
