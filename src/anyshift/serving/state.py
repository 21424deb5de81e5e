"""A stream's state, and the folder in which it outlives the server."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from anyshift.core.errors import UserError
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.model.predictor import State
from anyshift.serving.schema import Refusal

log = logging.getLogger(__name__)

FORMAT = 1
_READINGS = "(readings)"  # no adapter's tensor can have this name


@dataclass(frozen=True)
class Stream:
    state: State = field(default_factory=dict)
    readings: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    images: int = 0
    decision: str = ""
    used: float = 0.0  # seconds since the Unix epoch

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())


class StreamStore:
    """A file for each stream. Each model and adapter has its own subfolder, named by `owner`."""

    def __init__(self, root: Path, owner: Any) -> None:
        self.folder = root / _digest([FORMAT, owner])
        self._lock = FileLock(self.folder / ".lock", timeout=0, thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"{root}: another server keeps this model's streams there. Stop it first, or name "
                "another --state."
            ) from None
        except OSError as error:
            raise UserError(f"{root}: cannot keep streams there: {error.strerror}.") from error

    def close(self) -> None:
        self._lock.release()

    def read(self) -> dict[str, Stream]:
        for leftover in self.folder.glob(".*.tmp"):  # what a killed server was writing
            leftover.unlink()
        streams = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                state, metadata = read_tensors(path)
                about, readings = json.loads(metadata["stream"]), state.pop(_READINGS).numpy()
                name = about.pop("name")
                streams[name] = Stream(state, readings, **about)
            except (UserError, KeyError, TypeError, ValueError):
                log.warning(f"{path} is damaged, so its stream starts afresh.")
        if streams:
            log.info(f"Streams taken up from {self.folder.parent}: {len(streams)}")
        elif any(path.parent != self.folder for path in self.folder.parent.glob("*/*.safetensors")):
            log.warning(
                f"The streams in {self.folder.parent} belong to another model or adapter. They are "
                "left as they are, and this server's streams start afresh."
            )
        return streams

    def write(self, name: str, stream: Stream) -> None:
        about = {key: getattr(stream, key) for key in ("images", "decision", "used")}
        tensors = stream.state | {_READINGS: torch.tensor(stream.readings)}
        try:
            write_tensors(self._path(name), tensors, {"stream": json.dumps(about | {"name": name})})
        except (UserError, OSError) as error:
            raise _failure(name, error) from error

    def delete(self, name: str) -> None:
        try:
            self._path(name).unlink(missing_ok=True)
        except OSError as error:
            raise _failure(name, error) from error

    def _path(self, name: str) -> Path:
        # A hash, since some file systems refuse a colon, or take "A" and "a" for one name.
        return self.folder / f"{_digest(name)}.safetensors"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _failure(name: str, error: Exception) -> Refusal:
    log.warning(f"The stream '{name}' could not be saved: {error}")
    return Refusal(507, "The server could not save the stream, so it is unchanged. Try again.")
