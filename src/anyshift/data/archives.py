"""Unpacking zip and tar archives, within limits and never outside the destination."""

import logging
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from anyshift.core.errors import UserError
from anyshift.core.progress import progress

log = logging.getLogger(__name__)

MAX_ENTRIES = 5_000_000
MAX_RATIO = 200  # unpacked bytes for each byte of the archive, beyond the allowance
ALLOWANCE = 2**30

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_ZIP_UTF8_FLAG = 0x800


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None  # gives a binary file; None for a folder


def check_expansion(archive: Path, unpacked: int, entries: int) -> None:
    limit = max(ALLOWANCE, MAX_RATIO * archive.stat().st_size)
    if unpacked > limit or entries > MAX_ENTRIES:
        passed = f"{limit / 2**30:.1f} GiB" if unpacked > limit else f"{MAX_ENTRIES:,} entries"
        raise UserError(
            f"{archive}: expands past the limit of {passed}. If you trust it, unpack it yourself."
        )


def extract_archive(archive: str | Path, destination: str | Path) -> None:
    """Unpack a zip or tar archive. Links are never made: one to a packed file becomes a copy."""
    archive, destination = Path(archive), Path(destination)
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with archive.open("rb") as file:
            head = file.read(512)
            file.seek(0)
            if head.startswith(b"PK"):
                _extract_zip(archive, file, destination.resolve())
            elif head.lstrip().lower().startswith((b"<!doctype", b"<html")):
                raise UserError(f"{archive}: a web page, not an archive. Download it again.")
            else:
                _extract_tar(archive, file, destination.resolve())
    except _DAMAGE as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise UserError(f"{archive}: not a complete zip or tar archive ({cause}).") from error
    except NotImplementedError as error:
        raise UserError(f"{archive}: {error}. Unpack it yourself.") from error
    except OSError as error:
        raise UserError(f"{archive}: cannot unpack it: {error.strerror or error}.") from error


def _extract_zip(archive: Path, file: IO[bytes], root: Path) -> None:
    with zipfile.ZipFile(file) as packed:
        infos = packed.infolist()
        check_expansion(archive, sum(info.file_size for info in infos), len(infos))
        members = []
        for info in infos:
            name = _zip_name(info)
            _target(archive, name, root)
            if info.flag_bits & 1:
                raise UserError(f"{archive}: needs a password. Unpack it yourself.")
            if stat.S_ISLNK(info.external_attr >> 16):
                log.warning(f"Skipped {archive}/{name}: a link.")
            elif name.endswith(("/", "\\")):
                members.append(_Member(name, 0, None))
            else:
                members.append(_Member(name, info.file_size, partial(packed.open, info)))
        _write(archive, file, iter(members), root)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and many Linux tools write UTF-8 names without saying so."""
    if info.flag_bits & _ZIP_UTF8_FLAG:
        return info.filename
    try:
        return info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _extract_tar(archive: Path, file: IO[bytes], root: Path) -> None:
    def members(packed: tarfile.TarFile) -> Iterator[_Member]:
        for info in packed:
            if info.isdir():
                yield _Member(info.name, 0, None)
            elif info.isfile():
                yield _Member(info.name, info.size, partial(packed.extractfile, info))
            elif info.islnk() and (first := _target(archive, info.linkname, root)).is_file():
                if first != _target(archive, info.name, root):
                    yield _Member(info.name, first.stat().st_size, partial(first.open, "rb"))
            else:
                log.warning(f"Skipped {archive}/{info.name}: a link or a special file.")
        # `tarfile` takes a cut between two members for the end; a real end is a block of zeros.
        packed.fileobj.seek(packed.offset)
        if packed.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError

    with tarfile.open(fileobj=file) as packed:
        _write(archive, file, members(packed), root)


def _write(archive: Path, file: IO[bytes], members: Iterator[_Member], root: Path) -> None:
    unpacked = position = 0
    with progress(f"Unpacking {archive.name}", archive.stat().st_size) as advance:
        for count, member in enumerate(members, 1):
            unpacked += member.size
            check_expansion(archive, unpacked, count)
            target = _target(archive, member.name, root)
            (target.parent if member.open else target).mkdir(parents=True, exist_ok=True)
            if member.open and (source := member.open()):
                with source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            advance(file.tell() - position)
            position = file.tell()


def _target(archive: Path, name: str, root: Path) -> Path:
    target = (root / name.replace("\\", "/")).resolve()
    if not target.is_relative_to(root) or re.match(r"[A-Za-z]:[/\\]", name):
        raise UserError(f"{archive}: refused, because its entry '{name}' leads outside its folder.")
    return target
