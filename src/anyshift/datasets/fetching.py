"""Getting a benchmark's images into a data root, and checking that they are all there."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from anyshift.core.errors import UserError, suggest
from anyshift.core.seeds import derive_seed
from anyshift.data import extract_archive
from anyshift.data.names import format_list
from anyshift.datasets.base import BENCHMARKS, Dataset, data_root
from anyshift.datasets.download import download, verify

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    """The result of `fetch`."""

    name: str
    folder: Path
    counts: dict[str, int]
    checked: bool  # whether the counts were compared with published ones; some sets have none
    terms: str


def fetch(name: str, root: str | Path | None = None, source: str | Path | None = None) -> Fetched:
    """Download a benchmark's data set, unless it is already there, and check its image counts.

    Parameters
    ----------
    name
        A benchmark of `anyshift list benchmarks`, or the data set `"cifar10-c"`.
    root
        The folder of data sets. By default it is `datasets/` in anyshift's cache.
    source
        A mirror's URL or an archive on disk, to use in place of the publisher's address.

    Returns
    -------
    Fetched
        The set's `name`, `folder` and `terms`, its image `counts`, and whether they were `checked`.

    Examples
    --------
    >>> anyshift.fetch("pacs", "~/datasets").counts["photo"]
    1670
    """
    dataset, root = _dataset_named(name), data_root(root)
    if not dataset.locate(root):
        if not (source := source or dataset.url):
            raise UserError(f"{dataset.name} cannot be downloaded. {dataset.manual_steps(root)}")
        try:
            _install(dataset, root, str(source))
        except OSError as error:
            raise UserError(f"{error.filename or root}: {error.strerror or error}.") from error
    elif source:
        log.warning(f"{root} already holds {dataset.name}, so {source} was not used.")
    folder = dataset.find(root)
    counts = dataset.count(folder)
    if wrong := _wrong_counts(dataset, counts):
        raise UserError(
            f"{folder}: not the published {dataset.name}: {wrong}. Benchmarks can still use it. "
            "To get a complete copy, move this one away and fetch again."
        )
    return Fetched(dataset.name, folder, counts, bool(dataset.published), dataset.terms)


def _dataset_named(name: str) -> Dataset:
    known: dict[str, Dataset] = {}
    for benchmark in (BENCHMARKS[key] for key in BENCHMARKS):
        known |= {dataset.name: dataset for dataset in benchmark.datasets}
        if benchmark.datasets:
            known[benchmark.name] = benchmark.datasets[0]
    if name in known:
        return known[name]
    if name in BENCHMARKS:
        raise UserError(
            f"The benchmark '{name}' uses your own images, so there is nothing to fetch."
        )
    raise UserError(f"Unknown benchmark '{name}'. {suggest(name, known)}")


def _install(dataset: Dataset, root: Path, source: str) -> None:
    """Download and unpack the set, and give it its own folder name only once it is complete."""
    work, final = root / ".downloads", root / dataset.name
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(work / f"{dataset.name}.lock"):
        if dataset.locate(root):  # another process fetched it while this one waited
            return
        if final.exists() and (final.is_file() or any(final.iterdir())):
            raise UserError(
                f"{final}: exists, but does not hold {dataset.name}. Move it away and fetch again."
            )
        staging = work / f"{dataset.name}.unpacking"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            if "://" in source:
                _download_and_unpack(dataset, source, work, staging)
            else:
                _unpack(dataset, Path(source).expanduser(), staging)
            if final.exists():
                final.rmdir()
            staging.rename(final)
        except UserError as error:
            raise UserError(f"{error}\n{dataset.manual_steps(root)}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _download_and_unpack(dataset: Dataset, url: str, work: Path, staging: Path) -> None:
    # Named after the address, so that one address's archive is never taken for another's.
    archive = work / f"{dataset.name}-{derive_seed(url) % 16**8:08x}"
    if not archive.exists():  # else an earlier call was stopped while unpacking
        log.info(f"Downloading {dataset.name} from {url}")
        download(url, archive)
    try:
        _unpack(dataset, archive, staging)
    except UserError as error:
        # A full disk is no fault of the archive. After anything else, download it afresh.
        if not getattr(error.__cause__, "errno", None):
            archive = archive.replace(work / f"{dataset.name}.rejected")
        raise UserError(f"{error} It came from {url}, and is kept at {archive}.") from error
    archive.unlink()


def _unpack(dataset: Dataset, archive: Path, staging: Path) -> None:
    if not archive.is_file():
        raise UserError(f"{archive}: no such archive.")
    if dataset.checksum:
        verify(archive, dataset.checksum)
    extract_archive(archive, staging)
    if not (folder := dataset.search(staging)):
        raise UserError(f"{archive}: does not hold {dataset.name}.")
    if wrong := _wrong_counts(dataset, dataset.count(folder)):
        raise UserError(f"{archive}: not the published {dataset.name}: {wrong}.")


def _wrong_counts(dataset: Dataset, counts: dict[str, int]) -> str:
    return format_list(
        f"{part} has {counts.get(part, 0):,} images in place of {size:,}"
        for part, size in dataset.published.items()
        if counts.get(part) != size
    )
