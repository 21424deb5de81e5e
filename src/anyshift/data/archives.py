"""Unpacking zip and tar archives, within limits and never outside the destination."""

import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from anyshift.core.errors import UserError
from anyshift.core.progress import progress

log = logging.getLogger(__name__)

MAX_ENTRIES = 5_000_000
MAX_DEPTH = 64  # folders above an entry
MAX_LINK = 4096  # bytes in the path that a link holds
MAX_RATIO = 200  # unpacked bytes for each byte of the archive, beyond the allowance
ALLOWANCE = 2**30

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")

# A name that cannot be decoded, or that holds a zero byte, gives a ValueError.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError)
_ZIP_UTF8_FLAG = 0x800


def check_expansion(archive: Path, unpacked: int, entries: int) -> None:
    """Refuse an archive that unpacks to too many bytes or entries."""
    limit = max(ALLOWANCE, MAX_RATIO * archive.stat().st_size)
    if unpacked > limit or entries > MAX_ENTRIES:
        passed = f"{limit / 2**30:.1f} GiB" if unpacked > limit else f"{MAX_ENTRIES:,} entries"
        raise UserError(
            f"{archive}: expands past the limit of {passed}. If you trust it, unpack it yourself."
        )


def extract_archive(archive: str | Path, destination: str | Path) -> None:
    """Unpack a zip or tar archive. A link to a file in it becomes a copy; others are skipped."""
    archive, destination = Path(archive), Path(destination)
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with archive.open("rb") as file:
            head = file.read(512)
            if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
                raise UserError(f"{archive}: a web page, not an archive. Download it again.")
            extract = _extract_zip if head.startswith(b"PK") else _extract_tar
            position = file.seek(0)
            with progress(f"Unpacking {archive.name}", archive.stat().st_size) as advance:
                for _ in extract(archive, file, destination.resolve()):
                    advance(file.tell() - position)
                    position = file.tell()
    except _DAMAGE as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise UserError(f"{archive}: not a complete zip or tar archive ({cause}).") from error
    except NotImplementedError as error:
        raise UserError(f"{archive}: {error}. Unpack it yourself.") from error
    except OSError as error:
        raise UserError(f"{archive}: cannot unpack it: {error.strerror or error}.") from error


def _extract_zip(archive: Path, file: IO[bytes], root: Path) -> Iterator[str]:
    """Check every entry, and then unpack them, yielding each one's name."""
    with zipfile.ZipFile(file) as packed:
        infos = packed.infolist()
        unpacked = sum(info.file_size for info in infos)
        check_expansion(archive, unpacked, len(infos))
        for info in infos:
            name = _zip_name(info)
            info.filename = _safe_name(archive, name, root) + "/" * name.endswith(("/", "\\"))
            if info.flag_bits & 1:
                raise UserError(f"{archive}: needs a password. Unpack it yourself.")
        links = {}
        for info in infos:
            if stat.S_ISLNK(info.external_attr >> 16):
                with packed.open(info) as link:
                    links[info.filename] = link.read(MAX_LINK).decode(errors="replace")
            else:
                yield packed.extract(info, root)
        _copy_links(archive, root, links, unpacked)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return an entry's name. macOS and many Linux tools write UTF-8 without saying so."""
    if info.flag_bits & _ZIP_UTF8_FLAG:
        return info.filename
    try:
        return info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _extract_tar(archive: Path, file: IO[bytes], root: Path) -> Iterator[str]:
    """Check and unpack one entry after another, yielding each one's name."""
    with tarfile.open(fileobj=file) as packed:
        packed.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        unpacked, links = 0, {}
        for count, info in enumerate(packed, 1):
            info.name, ordinary = _safe_name(archive, info.name, root), info.isfile()
            if info.islnk():
                info.linkname = _safe_name(archive, info.linkname, root)
                if info.linkname == info.name:  # the file was packed twice
                    continue
                if ordinary := (root / info.linkname).is_file():
                    unpacked += (root / info.linkname).stat().st_size  # it may become a copy
            unpacked += info.size
            check_expansion(archive, unpacked, count)
            if ordinary or info.isdir():
                packed.extract(info, root, set_attrs=False)
                yield info.name
            elif info.issym():
                links[info.name] = info.linkname
            else:
                log.warning(f"Skipped {archive}/{info.name}: a broken link or a special file.")
        # `tarfile` takes a cut between two members for the end; a real end is a block of zeros.
        packed.fileobj.seek(packed.offset)
        if packed.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError
        _copy_links(archive, root, links, unpacked)


def _copy_links(archive: Path, root: Path, links: dict[str, str], unpacked: int) -> None:
    """Put a copy in the place of each symbolic link that leads to one of the archive's files."""
    for name, target in links.items():
        copy = root / name
        original = Path(os.path.normpath(copy.parent / target))
        if original.is_relative_to(root) and os.path.isfile(original) and not copy.exists():  # noqa: PTH113
            unpacked += original.stat().st_size
            check_expansion(archive, unpacked, len(links))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, copy)
        else:
            log.warning(f"Skipped {archive}/{name}: a link that leads to no file in the archive.")


def _safe_name(archive: Path, name: str, root: Path) -> str:
    """Return an entry's path within `root`. The standard library would repair one that leaves."""
    path = PurePosixPath(name.replace("\\", "/"))
    if len(path.parts) > MAX_DEPTH + 1:
        raise UserError(
            f"{archive}: its entry '{name[:40]}…' lies under more than the limit of {MAX_DEPTH} "
            "folders. Pack the images nearer to the top."
        )
    target = (root / path).resolve()
    if not target.is_relative_to(root) or re.match(r"[A-Za-z]:[/\\]", name):
        raise UserError(f"{archive}: refused, because its entry '{name}' leads outside its folder.")
    return target.relative_to(root).as_posix()
