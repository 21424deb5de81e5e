"""What the server keeps of its answers: a log of them all, and the images worth a second look."""

import hashlib
import io
import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from anyshift.core.errors import UserError
from anyshift.core.files import atomic, is_stream
from anyshift.data.formats.signatures import HEAD_BYTES, identify
from anyshift.data.readers.scan import IMAGE_SUFFIXES
from anyshift.serving.schema import Answer, Answers

log = logging.getLogger(__name__)

NOVEL = 0.99  # about one in a hundred images from the model's own site is above this
BLOCK = 4096  # bytes; a smaller file still takes this much of a disk
RECOUNT_SECONDS = 10  # between two looks at whether a full folder has room again


class PredictionLog:
    """A file of JSON lines. It is opened for each request, so it can be rotated at any time."""

    def __init__(self, path: Path) -> None:
        if not is_stream(path) and path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise UserError(f"{path}: name a .jsonl file for the log, or /dev/stdout.")
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not is_stream(path):
                with _open_private(path) as file:  # a killed server may have cut a line off
                    file.seek(max(file.tell() - 1, 0))
                    file.write(b"" if file.read(1) in b"\n" else b"\n")
        except OSError as error:
            raise UserError(f"{path}: cannot be written: {error.strerror}.") from error

    def add(self, answers: Answers, files: Sequence[str | None]) -> None:
        shared = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "model": answers.model,
            "site": answers.site,
            "stream": answers.stream and answers.stream.name,
            "adapter": answers.adapter,
        }
        rows = zip(answers.predictions, files, strict=True)
        lines = (json.dumps(shared | x.model_dump() | {"collected": file}) for x, file in rows)
        with self.path.open("ab") if is_stream(self.path) else _open_private(self.path) as out:
            out.write("".join(f"{line}\n" for line in lines).encode())


class Collection:
    """A folder of uploads as they were sent, each once.

    Nothing in it is ever deleted, since a label file may name it. When full, it takes no more.
    """

    def __init__(self, folder: Path, megabytes: float) -> None:
        self.folder, self.megabytes = folder, megabytes
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._recount()
        except OSError as error:
            raise UserError(f"{folder}: cannot collect images there: {error.strerror}.") from error

    @staticmethod
    def wants(answer: Answer) -> bool:
        return answer.abstained or (answer.novelty or 0) > NOVEL

    def add(self, content: bytes) -> str:
        """Keep a file, and return its name in the folder. The client's own name is never used."""
        path = self.folder / f"{hashlib.sha256(content).hexdigest()[:20]}.{_suffix(content)}"
        if not path.exists():
            size = max(len(content), BLOCK)
            if self.free < size and time.monotonic() - self.counted >= RECOUNT_SECONDS:
                self._recount()
            if self.free < size:
                way_out = "Move its images away, or raise --max-collect-mb"
                raise OSError(f"{self.folder} has reached its {self.megabytes:g} MB. {way_out}")
            with atomic(path) as temporary:
                temporary.touch(0o600)
                temporary.write_bytes(content)
            self.free -= size
        return path.name

    def _recount(self) -> None:
        sizes = (max(path.stat().st_size, BLOCK) for path in self.folder.glob("*"))
        self.free, self.counted = self.megabytes * 1e6 - sum(sizes), time.monotonic()


class Records:
    """The log and the collection, where there are any. Their failure never fails a request."""

    def __init__(
        self, predictions: PredictionLog | None = None, collection: Collection | None = None
    ) -> None:
        self.predictions, self.collection = predictions, collection
        self._warned: set[str] = set()

    def add(self, answers: Answers, contents: Sequence[bytes]) -> list[str]:
        """Record one request, and return `log` or `collect` for each answer that was lost."""
        files: list[str | None] = [None] * len(answers.predictions)
        lost = []
        for row, answer in enumerate(answers.predictions):
            if self.collection and self.collection.wants(answer):
                try:
                    files[row] = self.collection.add(contents[row])
                except OSError as error:
                    lost.append(self._warn_once("collect", error))
        if self.predictions:
            try:
                self.predictions.add(answers, files)
            except OSError as error:
                lost += [self._warn_once("log", error)] * len(files)
        return lost

    def _warn_once(self, flag: str, error: OSError) -> str:
        if flag not in self._warned:
            self._warned.add(flag)
            log.warning(f"--{flag} is losing answers, which /metrics counts from now on: {error}.")
        return flag


def _open_private(path: Path) -> BinaryIO:
    """Open a file to add to it. If it is new, only its owner can read it."""
    return open(path, "ab+", opener=lambda name, flags: os.open(name, flags, 0o600))


def _suffix(content: bytes) -> str:
    """Return the usual ending for a picture that was decoded."""
    if known := identify(content[:HEAD_BYTES]):
        return {"tiff": "tif", "dicom": "dcm", "video": "mp4"}[known]
    try:
        with Image.open(io.BytesIO(content)) as image:
            kind = image.format or ""
    except UnidentifiedImageError:
        return "dcm"  # without a preamble
    except Image.DecompressionBombError:
        return "jpg"  # the only format that may be so large
    endings = [end[1:] for end, name in Image.registered_extensions().items() if name == kind]
    return next((end for end in [kind.lower(), *endings] if end in IMAGE_SUFFIXES), "png")
