"""Keeping an archive's files unpacked in the cache, for as long as they are whole."""

import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.core.files import write_json
from anyshift.data.archives import extract_archive
from anyshift.data.cache import UNPACKED, Claim, locked_entry, read_record, trim_cache
from anyshift.data.listing import Listing, file_stamp
from anyshift.data.stores import digest


def read_unpacked(archive: Path, read: Callable[[Path], Listing]) -> Listing:
    """Return what `read` makes of the archive's folder, which is kept while that can fetch images.

    The archive is unpacked again only if it has changed, or one of the unpacked files has.
    """
    origin, stamp = str(archive.resolve()), file_stamp(archive)
    with locked_entry("archives", origin, origin, origin=origin) as entry:
        folder = entry / "files"
        if read_record(entry / UNPACKED) != _describe(folder, stamp):
            (entry / UNPACKED).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            try:
                extract_archive(archive, folder)
            except UserError:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            write_json(entry / UNPACKED, _describe(folder, stamp))
        claim = Claim(entry)
    trim_cache()
    listing = read(folder)
    weakref.finalize(listing.fetch, Claim.release, claim)
    return listing


def _describe(folder: Path, stamp: str) -> dict[str, Any]:
    """Return a record that changes whenever the archive or a file in `folder` does."""
    files = sorted(f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    stamps = "\0".join(f"{file[len(str(folder)) :]}:{file_stamp(file)}" for file in files)
    size = sum(map(os.path.getsize, files))
    return {"archive": stamp, "files": digest(os.fsencode(stamps)).hex(), "bytes": size}
