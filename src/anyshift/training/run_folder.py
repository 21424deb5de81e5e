"""The folder of one run: what it was started with, its checkpoint, its metrics and its model."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.files import read_text, write_json, write_text
from anyshift.core.settings import flatten
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.model.foreign import protect_checkpoint
from anyshift.model.migrations import CANDIDATE_TENSORS, CANDIDATES
from anyshift.model.model import Model, Run
from anyshift.model.model_card import MODEL_CARD, read_model_card, write_model_card
from anyshift.model.private_paths import hide_paths
from anyshift.model.storage import CARD, FORMAT, MODEL_FILES, PLAN, RUN_RECORD, read_record
from anyshift.training.settings import parse_settings

log = logging.getLogger(__name__)

CHECKPOINT, METRICS, EXAMPLES = "checkpoint.safetensors", "metrics.jsonl", "examples.png"
LOCK, REPLACEMENT = ".lock", ".replacement"
# The card first: without it a half-cleared folder is never taken for a finished run.
FILES = (*MODEL_FILES, CHECKPOINT, METRICS, EXAMPLES, RUN_RECORD, PLAN)

_WAY_OUT = "Choose another --out, or replace it with --overwrite."

Status = Literal["new", "resume", "finished"]
Record = Mapping[str, Any]  # a run's `settings` and `data`


class Claim(NamedTuple):
    folder: "RunFolder"  # where to write
    status: Status


class RunFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    @contextmanager
    def claim(
        self, overwrite: bool, record: Record | None = None, name: str = RUN_RECORD
    ) -> Iterator[Claim]:
        """Lock the folder for the run that `record` describes, unless that would lose another.

        The record is kept in the file `name`, so that the same run can be resumed. A model that
        is to be overwritten stays whole until the block ends: its successor is built beside it.
        """
        with self._locked():
            folder, replacement = self, RunFolder(self.path / REPLACEMENT)
            if overwrite:
                shutil.rmtree(replacement.path, ignore_errors=True)
                folder = replacement if self.has(CARD) else self
                folder.clear()
            elif record and replacement.has(name) and not replacement._differences(record, name):
                folder = replacement
            status = folder._open(record, name)
            if status == "finished" and folder is self:
                log.warning(
                    f"{self.path} already holds this run, finished. "
                    "To train again, add --overwrite."
                )
            yield Claim(folder, status)
            if folder is replacement:
                self.install({file: replacement.path / file for file in FILES})
                shutil.rmtree(replacement.path)

    def refuse_input(self, run: Run) -> None:
        """Refuse to be the output of a command whose input `run` would be lost."""
        given = None if isinstance(run, Model) else Path(run).expanduser()
        if given and given.exists() and self.path.exists() and self.path.samefile(given):
            raise UserError(
                f"{self.path} holds the input model, which would be lost. Name another --out."
            )

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def stored_run(self) -> dict[str, Any] | None:
        """Return the folder's run record, if that run has a checkpoint or has finished."""
        begun = self.has(RUN_RECORD) and (self.has(CHECKPOINT) or self.has(CARD))
        return read_record(self.path / RUN_RECORD) if begun else None

    def clear(self) -> None:
        for name in FILES:
            (self.path / name).unlink(missing_ok=True)
        if read_model_card(self.path):
            (self.path / MODEL_CARD).unlink()
        shutil.rmtree(self.path / CANDIDATES, ignore_errors=True)

    def install(self, origins: Mapping[str, Path]) -> None:
        """Replace the named files, the card last. The origins stay whole, in case of a kill."""
        (self.path / CARD).unlink(missing_ok=True)
        if text := read_model_card(origins[CARD].parent):
            write_model_card(self.path, text)
        for name in sorted(origins, key=lambda name: name == CARD):
            (self.path / name).unlink(missing_ok=True)
            if origins[name].exists():
                try:
                    (self.path / name).hardlink_to(origins[name])
                except OSError:  # a file system without links
                    shutil.copyfile(origins[name], self.path / name)

    def write_checkpoint(
        self, sections: Mapping[str, Mapping[str, Tensor]], state: dict[str, Any]
    ) -> None:
        flat = {f"{name}/{k}": v for name, part in sections.items() for k, v in part.items()}
        write_tensors(self.path / CHECKPOINT, flat, {"state": json.dumps(state)})

    def read_checkpoint(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
        try:
            flat, metadata = read_tensors(self.path / CHECKPOINT)
        except UserError as error:
            raise UserError(f"{error} Start again with --overwrite.") from error
        sections: dict[str, dict[str, Tensor]] = {}
        for path, tensor in flat.items():
            name, _, key = path.partition("/")
            sections.setdefault(name, {})[key] = tensor
        if "state" not in metadata:
            raise UserError(f"{self.path / CHECKPOINT}: not a checkpoint. {_WAY_OUT}")
        return sections, json.loads(metadata["state"])

    def write_metrics(self, lines: list[dict[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in lines))

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in read_text(self.path / METRICS).splitlines()]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Name a folder for the model.")
        protect_checkpoint(self.path)
        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"{self.path}: another process is training in this folder.") from None
        except OSError as error:
            raise UserError(f"{self.path}: cannot be a run folder: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _open(self, record: Record | None, name: str) -> Status:
        for file in FILES:  # what a killed process was writing
            for leftover in self.path.glob(f".{file}.*.tmp"):
                leftover.unlink()
        present = [file for file in FILES if self.has(file)]
        if present and not (record and name in present):
            resume = ""
            if name == PLAN and RUN_RECORD in present:
                method = read_record(self.path / RUN_RECORD)["settings"].get("method")
                resume = f" If you mean that run, add --method {method}."
            raise UserError(
                f"{self.path} already holds {present[0]} of another run. {_WAY_OUT}{resume}"
            )
        begun = self.has(CHECKPOINT) or any(self.path.glob(CANDIDATE_TENSORS))
        if record and name in present and (begun or self.has(CARD)):
            if changes := self._differences(record, name):
                kind = "a finished" if self.has(CARD) else "an unfinished"
                raise UserError(
                    f"{self.path} holds {kind} run in which {'; '.join(changes)}. {_WAY_OUT}"
                )
            return "finished" if self.has(CARD) else "resume"
        self.clear()
        if record:
            write_json(self.path / name, hide_paths({"format": FORMAT, **record}))
        return "new"

    def _differences(self, asked: Record, name: str) -> list[str]:
        """Say how the stored run differs from the one that is asked for."""
        stored = read_record(self.path / name)
        old, new = flatten(stored["settings"]), flatten(asked["settings"])
        if "method" in new:  # a setting that a later release added stood at its default
            old = flatten(parse_settings({"method": new["method"]}).to_dict()) | old
        changes = [f"{key} was {old[key]}" for key in old if new.get(key, old[key]) != old[key]]

        if ":" in new.get("method", "") and stored.get("revisions") != asked["revisions"]:
            changes.append("the method's file was different")

        def differs(key: str) -> bool:
            return stored["data"].get(key) != asked["data"].get(key)

        if differs("fingerprint"):
            changes.append("the images or their labels were different")
        elif not (changes or self.has(CARD)) and differs("validation_fingerprint"):
            changes.append("other images were held out for validation")
        return changes
