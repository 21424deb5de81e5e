"""Finding the files that a manifest names, though it was written elsewhere."""

# Plain strings, because a Path for each of 200,000 rows takes seconds.
# ruff: noqa: PTH112, PTH113, PTH117, PTH118, PTH208
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

from anyshift.core.errors import UserError
from anyshift.core.files import MAX_NESTING, nesting_error
from anyshift.data.listing import FRAME_FRAGMENT
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, folded, format_list, split_within, unpadded
from anyshift.data.readers.layout import CONTAINERS
from anyshift.data.readers.scan import IMAGE_SUFFIXES, is_junk, suffix

log = logging.getLogger(__name__)

_SAMPLE = 40
_SEARCH_DEPTH = 4  # levels of folders in which images are looked for by name
_SEARCH_FOLDERS = 20_000
_URL = re.compile(r"[a-z][a-z0-9-]+://")
_FOREIGN = re.compile(r"/|[A-Za-z]:/")
_UPLOAD = re.compile(
    r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-"
)  # Label Studio renames what it is given


def locate(manifest: Manifest, written: list[str]) -> list[str]:
    """Return a file for each path. One that is not found keeps the name it was expected under."""
    file, paths = Path(manifest), [_as_path(path) for path in written]
    if deep := next((path for path in paths if path.count("/") > MAX_NESTING), None):
        raise nesting_error(f"{file}, the path {deep[:40]}")
    sample, finder = paths[:: max(1, len(paths) // _SAMPLE)], _Finder()
    if manifest.images:
        base = Path(os.path.expanduser(manifest.images))  # noqa: PTH111 (Path's may raise)
        if not base.is_dir():
            raise UserError(f"{base}: no such folder. Give --images the folder of the images.")
        places = iter([([base], 0)])
    else:
        base, places = file.parent, _places(file, sample)
    root, dropped = _choose_root(file, base, places, sample, finder)
    expected = [_join(root, path, dropped) for path in paths]
    fits = [finder.find(path) for path in expected]
    for path, files in zip(written, fits, strict=True):
        if len(files) > 1:
            raise _several_files(file, path, files)
    found = [files[0] if files else None for files in fits]
    # A sub-folder that has only some of the images may be one part of several.
    partial = None in found and root.parent == base and not _is_whole(root, file)
    if (partial or not any(found)) and (named := _search(manifest, base, paths, partial)):
        return [new or old or path for new, old, path in zip(named, found, expected, strict=True)]
    if (root, dropped) != (base, 0):
        log.info(f"{file}: its images are in {root}")
    return [old or path for old, path in zip(found, expected, strict=True)]


def is_entry(path: str) -> bool:
    """Tell whether anything but a folder has this path. A broken link counts."""
    return os.path.isfile(path) or (os.path.lexists(path) and not os.path.isdir(path))


def _as_path(written: str) -> str:
    """Use forward slashes. An address is never fetched; its path may name a local copy."""
    path = written.replace("\\", "/")
    if not _URL.match(path):
        return path
    try:
        return unquote(urlsplit(path).path) or path
    except ValueError:
        return path


def _is_whole(root: Path, manifest: Path) -> bool:
    """Tell whether a folder's name says that it has all of the manifest's images."""
    if any(map(str.isdigit, root.name)):
        return False
    return root.name.lower() in {*CONTAINERS, manifest.stem.lower()} or bool(
        split_within(root.name)
    )


def _choose_root(
    manifest: Path,
    base: Path,
    places: Iterator[tuple[list[Path], int]],
    sample: list[str],
    finder: "_Finder",
) -> tuple[Path, int]:
    """Return the folder that the paths start from, and how many of their first parts to drop."""
    for rivals, dropped in places:
        hits = {
            root: sum(bool(finder.find(_join(root, path, dropped))) for path in sample)
            for root in rivals
            if len(rivals) == 1 or not _is_other_split(root.name, manifest)
        }
        most = max(hits.values(), default=0)
        # One file is enough in the usual place; elsewhere it could be a namesake.
        if most and (2 * most > len(sample) or (rivals, dropped) == ([base], 0)):
            best = {root.resolve(): root for root, count in hits.items() if count == most}
            if len(best) > 1:
                raise _several_folders(manifest, list(map(str, best.values())))
            return *best.values(), dropped  # type: ignore[return-value]
    return base, 0


def _is_other_split(folder: str, manifest: Path) -> bool:
    """Tell whether the names alone rule a folder out, as `test_images` for `train.csv`."""
    return {split_within(folder), split_within(manifest.stem)} == {"train", "test"}


def _several_folders(manifest: Path, folders: list[str]) -> UserError:
    return UserError(
        f"{manifest}: its paths fit several folders ({format_list(folders)}). "
        "Give the right one with --images."
    )


def _several_files(manifest: Path, path: str, files: list[str]) -> UserError:
    return UserError(
        f"{manifest}: {path} fits several files ({format_list(sorted(files))}). Write the whole "
        "name of the one that is meant, or move the others away."
    )


def _search(manifest: Manifest, base: Path, paths: list[str], partial: bool) -> list[str | None]:
    """Find the images by name anywhere below `base`. The result is empty unless most are found."""
    file, tails = Path(manifest), [path.removeprefix("./") for path in paths]
    foreign = all(_FOREIGN.match(path) or _UPLOAD.match(path) for path in paths)
    if foreign or manifest.images:  # the folders that all paths share may have had another name
        shared = os.path.commonprefix(tails).rfind("/") + 1  # noqa: RUF071 (cut at a slash)
        tails = [tail[shared:] for tail in tails]
    files = _files_by_name(base, file)
    found: list[str | None] = []
    for path, tail in zip(paths, tails, strict=True):
        *folders, name = folded(tail).split("/")
        if name not in files and (upload := _UPLOAD.match(path)):
            folders, name = [], _as_uploaded(path[upload.end() :])
        fits = [
            os.path.join(folder, entry)
            for parts, folder, entry in files.get(name, ())
            if parts[len(parts) - len(folders) :] == folders
        ]
        if len(fits) > 1:
            if partial:
                return []
            rivals = sorted({fit.rpartition(os.sep)[0] for fit in fits})
            raise _several_folders(file, rivals) if rivals[1:] else _several_files(file, path, fits)
        found.append(fits[0] if fits else None)
    if 2 * found.count(None) >= len(found):
        return []
    homes = format_list(sorted({path.rpartition(os.sep)[0] for path in found if path}), 3)
    if foreign and not manifest.images:
        log.warning(
            f"{file}: its paths do not exist here, so files of the same names in {homes} are used. "
            "If those are other images, give the right folder with --images."
        )
    else:
        log.info(f"{file}: its images are in {homes}")
    return found


def _files_by_name(base: Path, manifest: Path) -> dict[str, list[tuple[list[str], str, str]]]:
    """Index the images below `base` by name, as their folder's folded parts, folder and file."""
    files = defaultdict(list)
    for folder, inner, entries in islice(os.walk(base, followlinks=True), _SEARCH_FOLDERS):
        below = Path(folder).relative_to(base).parts
        wanted = (name for name in inner if not (is_junk(name) or _is_other_split(name, manifest)))
        inner[:] = sorted(wanted) if len(below) < _SEARCH_DEPTH else []
        parts = [folded(part) for part in (*base.absolute().parts, *below)]
        for entry in entries:
            if suffix(entry) in IMAGE_SUFFIXES and not is_junk(entry):
                for name in (*spellings(entry), _as_uploaded(entry)):
                    files[name].append((parts, folder, entry))
    return files


def _as_uploaded(name: str) -> str:
    """Return a key that is the same before and after Label Studio has cleaned a file's name."""
    return "upload/" + re.sub(r"[^-\w.]", "", folded(name).strip().replace(" ", "_"))


def spellings(name: str) -> set[str]:
    """Return what a manifest may call a file: for `007.JPG`, `007.jpg`, `007` or `7`."""
    if suffix(name) not in IMAGE_SUFFIXES:
        return {folded(name)}
    stem = folded(name.rpartition(".")[0])
    return {folded(name), stem, unpadded(stem)}


def _places(manifest: Path, sample: list[str]) -> Iterator[tuple[list[Path], int]]:
    """Yield groups of equally likely folders, the likeliest first."""
    here = manifest.parent
    above = here.resolve().parent
    yield [here], 0
    yield [here / manifest.stem], 0
    yield [Path()], 0
    yield _folders(here), 0
    yield [above], 0
    yield [above.parent / "JPEGImages"], 0  # VOC keeps its lists in `ImageSets/Main`
    own = here.resolve().name  # `pacs-splits` lies beside `pacs`, and `splits` beside `images`
    yield [near for near in _folders(above) if near.name in CONTAINERS or near.name in own], 0
    if all(_FOREIGN.match(path) for path in sample):  # from another machine
        for dropped in range(1, min(path.count("/") for path in sample) + 1):
            if len({tuple(path.split("/")[:dropped]) for path in sample}) == 1:
                yield [here], dropped


def _folders(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as entries:
            return sorted(Path(e.path) for e in entries if not is_junk(e.name) and e.is_dir())
    except OSError:
        return []


def _join(root: Path, path: str, dropped: int) -> str:
    path = path.split("/", dropped)[-1].removeprefix("./")
    return path if os.path.isabs(path) or not root.parts else f"{root}{os.sep}{path}"


class _Finder:
    """The finder allows for another case or Unicode form, or a lost suffix."""

    def __init__(self) -> None:
        self._entries = cache(self._read_folder)

    def find(self, path: str, exists: Callable[[str], bool] = is_entry) -> list[str]:
        """Return the files that fit `path` best, or the folders if `exists` asks for those."""
        if exists(path):
            return [path]
        if frame := FRAME_FRAGMENT.search(path):
            return [file + frame[0] for file in self.find(path[: frame.start()])]
        parent, name = os.path.split(path)
        folders = self.find(parent, os.path.isdir) if parent and parent != path else [""]
        close = {
            file: composed(entry)
            for folder in folders
            for entry in self._entries(folder).get(folded(name), [])
            if exists(file := os.path.join(folder, entry))
        }
        exact = composed(name)
        return (
            [file for file, entry in close.items() if entry == exact]
            or [file for file, entry in close.items() if entry.rpartition(".")[0] == exact]
            or list(close)
        )

    @staticmethod
    def _read_folder(folder: str) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {}
        try:
            names = os.listdir(folder or ".")
        except (OSError, ValueError):
            return entries
        for name in names:
            for spelling in spellings(name):
                entries.setdefault(spelling, []).append(name)
        return entries
