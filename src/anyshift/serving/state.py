"""A stream's state, and the folder in which it outlives the server."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from anyshift.core.errors import UserError
from anyshift.core.files import make_private_folder
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.model.predictor import State
from anyshift.serving.schema import Refusal

log = logging.getLogger(__name__)

FORMAT = 1
_READINGS = "(readings)"  # no adapter's tensor can have this name

Key = tuple[str, str]  # a site's name and a stream's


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
    """A file for each stream. Each site has a subfolder, named by what its streams depend on."""

    def __init__(self, root: Path, owners: Mapping[str, Any]) -> None:
        self.root = root
        self.folders = {site: root / _digest([FORMAT, owner]) for site, owner in owners.items()}
        try:
            with ExitStack() as locks:
                for folder in self.folders.values():
                    make_private_folder(folder)
                    locks.enter_context(FileLock(folder / ".lock", timeout=0, thread_local=False))
                self._locks = locks.pop_all()
        except Timeout:
            raise UserError(
                f"{root}: another server keeps this model's streams there. Stop it first, or name "
                "another --state."
            ) from None
        except OSError as error:
            raise UserError(f"{root}: cannot keep streams there: {error.strerror}.") from error

    def close(self) -> None:
        self._locks.close()

    def read(self) -> dict[Key, Stream]:
        streams = {}
        for site, folder in self.folders.items():
            for leftover in folder.glob(".*.tmp"):  # what a killed server was writing
                leftover.unlink()
            for path in sorted(folder.glob("*.safetensors")):
                try:
                    state, metadata = read_tensors(path)
                    about, readings = json.loads(metadata["stream"]), state.pop(_READINGS).numpy()
                    name = about.pop("name")
                    streams[site, name] = Stream(state, readings, **about)
                except (UserError, KeyError, TypeError, ValueError):
                    log.warning(f"{path} is damaged, so its stream starts afresh.")
        if streams:
            log.info(f"Streams taken up from {self.root}: {len(streams)}")
        elif any(x.parent not in self.folders.values() for x in self.root.glob("*/*.safetensors")):
            log.warning(
                f"The streams in {self.root} belong to another model or adapter. They are "
                "left as they are, and this server's streams start afresh."
            )
        return streams

    def write(self, key: Key, stream: Stream) -> None:
        about = {name: getattr(stream, name) for name in ("images", "decision", "used")}
        tensors = stream.state | {_READINGS: torch.tensor(stream.readings)}
        try:
            write_tensors(
                self._path(key), tensors, {"stream": json.dumps(about | {"name": key[1]})}
            )
        except (UserError, OSError) as error:
            raise _failure(key[1], error) from error

    def delete(self, key: Key) -> None:
        try:
            self._path(key).unlink(missing_ok=True)
        except OSError as error:
            raise _failure(key[1], error) from error

    def _path(self, key: Key) -> Path:
        # A hash, since some file systems refuse a colon, or take "A" and "a" for one name.
        return self.folders[key[0]] / f"{_digest(key[1])}.safetensors"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _failure(name: str, error: Exception) -> Refusal:
    log.warning(f"The stream '{name}' could not be saved: {error}")
    return Refusal(507, "The server could not save the stream, so it is unchanged. Try again.")
