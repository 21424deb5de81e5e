"""Telling segmentation masks from the pictures that they outline."""

# Plain strings, because a Path for each of 200,000 files takes seconds.
# ruff: noqa: PTH119, PTH122
import logging
import os
import re
from collections import defaultdict

from PIL import Image

from anyshift.data.names import format_list
from anyshift.data.readers.layout import CONTAINERS
from anyshift.data.readers.scan import Parts

log = logging.getLogger(__name__)

Images = dict[Parts, list[str]]

_WORDS = r"masks?|seg|segs|segmentations?|gt|ground[ _-]?truths?|trimaps?|annotations?|labels?"
_FOLDER = re.compile(rf"(.*[ _-])?({_WORDS})([ _-].*)?|segmentation(class|object)", re.IGNORECASE)
# `mask`, `no_mask` and `with_label` are usual classes, so their names alone prove nothing.
_PLAIN_FOLDER = re.compile(rf"(?!(mask|label)$)({_WORDS})", re.IGNORECASE)
_MARK = re.compile(rf"[ _.-]({_WORDS})([ _-]?\d{{1,2}})?$|^({_WORDS})[ _-]?(?=\d)|^mask[ _-]")
_IMAGE_MARK = re.compile(r"[ _.-](image|img)$|^(image|img)[ _-]?")
_JPEG = (".jpg", ".jpeg")
_MASK_LEVELS = 8  # a mask's few values cover nearly all of it, even as a JPEG
_LARGEST_MASK = 50_000_000  # pixels; a larger file is not opened just to look at it


def without_masks(name: str, images: Images) -> Images:
    """Leave out the masks that lie in folders of their own or beside their pictures."""
    folders = _mask_folders(name, images)
    masks = [file for folder in folders for file in images[folder]]
    kept = {}
    for folder, files in images.items():
        if folder not in folders:
            beside = _masks_beside(files)
            kept[folder] = [file for file in files if file not in beside]
            masks += [file for file in files if file in beside]
    if masks:
        log.warning(
            f"{name}: left out {len(masks)} masks of other images: {format_list(masks, 2)}. "
            "If they are pictures to classify, list them in a CSV file."
        )
    return kept


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0].lower()


def _subject(stem: str) -> str:
    """Return what a picture's and its mask's names share: `7` for `img_7` and `7_mask`."""
    return _IMAGE_MARK.sub("", _MARK.sub("", stem))


def _mask_folders(name: str, images: Images) -> set[Parts]:
    """Return the folders that are named for masks, and whose files are named after pictures."""
    below = defaultdict(list)  # the folders of images in each folder with such a name
    for folder in images:
        if depth := next((n for n, part in enumerate(folder, 1) if _FOLDER.fullmatch(part)), 0):
            below[folder[:depth]].append(folder)
    if not below:
        return set()
    named = {folder for folders in below.values() for folder in folders}
    others = [folder for folder in images if folder not in named]
    pictures = {_subject(_stem(file)) for folder in others for file in images[folder]}
    # `cat/masks` lies beside `cat/images`, or beside the pictures themselves.
    homes = {f[:n] for f in others for n, part in enumerate(f) if part.lower() in CONTAINERS}
    found = set()
    for top, folders in below.items():
        files = [file for folder in folders for file in images[folder]]
        paired = 2 * sum(_subject(_stem(file)) in pictures for file in files) > len(files)
        plain = _PLAIN_FOLDER.fullmatch(top[-1])
        by_container = top[:-1] in homes
        by_pictures = len(top) > 1 and 2 * len(images.get(top[:-1], ())) > len(files)
        in_class = plain and by_container and len(top) > 1
        if in_class or (paired and (by_container or by_pictures or _look_like_masks(files))):
            found.update(folders)
        elif plain and _look_like_masks(files) and _are_photos([images[x] for x in others]):
            found.update(folders)  # their names follow another scheme than their pictures'
        elif plain and others and (paired or _look_like_masks(files)):
            log.warning(
                f"{name}: the folder {'/'.join(top)} is read as pictures. If it holds masks, move "
                "it out, or list the pictures in a CSV file."
            )
    return found


def _masks_beside(files: list[str]) -> set[str]:
    """Return the masks in one folder: `a_mask.png`, or a plain `a.png`, beside `a.jpg`."""
    stems = [_stem(file) for file in files]
    marked = {file: stem for file, stem in zip(files, stems, strict=True) if _MARK.search(stem)}
    masks: set[str] = set()
    if marked:
        pictures = {_subject(stem) for stem in stems if not _MARK.search(stem)}
        paired = [file for file, stem in marked.items() if _subject(stem) in pictures]
        # `ann_mask.jpg` may be a photo of a face, and `7_label.png` one of a label.
        plain = all("mask" in marked[file] and not file.lower().endswith(_JPEG) for file in paired)
        if plain or _look_like_masks(paired):
            masks.update(paired)
        else:
            log.warning(
                f"{format_list(paired, 2)}: read as pictures. If they are masks, move them out, "
                "or list the pictures in a CSV file."
            )
    jpegs = {s for f, s in zip(files, stems, strict=True) if f.lower().endswith(_JPEG)}
    twins = [
        f for f, s in zip(files, stems, strict=True) if s in jpegs and f[-4:].lower() == ".png"
    ]
    if 2 * len(twins) > len(jpegs) and _look_like_masks(twins):
        masks.update(twins)
    return masks


def _are_photos(folders: list[list[str]]) -> bool:
    """Tell whether there are files, and no folder's look like masks, as drawings would."""
    return any(folders) and not any(map(_look_like_masks, filter(None, folders)))


def _look_like_masks(files: list[str]) -> bool:
    """Tell whether a few of the files each consist of a few flat values, which include black."""
    for file in files[:: max(1, len(files) // 3)][:3]:
        try:
            if not os.path.isfile(file):  # noqa: PTH113
                return False
            with Image.open(file) as image:
                if image.width * image.height > _LARGEST_MASK:
                    return False
                counts = image.convert("L").histogram()
        except Exception:  # the decoder reports unreadable files, with their cause
            return False
        flat = sum(sorted(counts)[-_MASK_LEVELS:]) > 0.9 * sum(counts)
        if not (flat and counts[0]):
            return False
    return True
