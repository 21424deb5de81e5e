"""Downloading one file, and verifying its checksum."""

import codecs
import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from anyshift.core.errors import UserError
from anyshift.core.progress import progress

TIMEOUT = 60.0  # seconds of silence


def download(url: str, path: Path) -> None:
    """Fetch `url` to `path`, which exists only once it is complete."""
    partial = path.with_name(f"{path.name}.part")
    try:
        with urlopen(Request(url, headers={"User-Agent": "anyshift"}), timeout=TIMEOUT) as reply:
            if reply.peek().removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
                raise UserError(
                    f"{url}: the server sent a web page, not an archive. It may want a sign-in or "
                    "a confirmation, or its download quota may be used up."
                )
            size = int(reply.headers.get("Content-Length", 0))
            with partial.open("wb") as file, progress("Downloading", size) as advance:
                while chunk := reply.read(2**20):
                    advance(file.write(chunk))
        if (got := partial.stat().st_size) < size:
            raise UserError(f"{url}: the download broke off after {got:,} bytes. Run it again.")
        partial.replace(path)
    except HTTPError as error:
        raise UserError(f"{url}: the server answered {error.code} {error.reason}.") from error
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"{url}: could not be downloaded ({error}).") from error
    finally:
        partial.unlink(missing_ok=True)


def verify(path: Path, checksum: str) -> None:
    """Compare a file with a checksum such as `md5:56bf…`."""
    algorithm, _, published = checksum.partition(":")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if digest.hexdigest() != published:
        raise UserError(
            f"{path.name}: its {algorithm} checksum is {digest.hexdigest()}, not the published "
            f"{published}. The file is incomplete, damaged or another one."
        )
