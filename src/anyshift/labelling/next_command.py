"""The command that uses a sitting's labels, ready to be run."""

import itertools
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any

from anyshift.data import Manifest
from anyshift.labelling.session import Session
from anyshift.model.model import Run
from anyshift.model.site import SOURCE


def next_command(
    run: Run, images: Sequence[Any], session: Session, site: str | None, random: bool
) -> str:
    """Return `update`, or `calibrate` for a random sample, with the flags that `label` had."""
    verb, stem = ("calibrate", "calibrated") if random else ("update", "updated")
    words = ["anyshift", verb, _shown(run, "RUN")]
    words += dict.fromkeys(_shown(source, "IMAGES") for source in images)
    if site is not None:  # labels for a new site are chosen by the model as it was trained
        words += ["--site", "NEW-SITE" if site == SOURCE and not random else site]
    words += ["--labels", str(session.sheet.path)]
    flags = {}
    for source in (*images, session.sheet.manifest):
        if isinstance(source, Manifest):
            flags |= {key: value for key, value in asdict(source).items() if value}
    if session.sheet.has_own_columns:
        flags.pop("label_column", None)
    for key, value in flags.items():
        words += [f"--{key.replace('_', '-')}", value] * (key != "path")
    for old, new in session.names.items():
        words += ["--map", f"{old}={new}"]
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    words += ["--out", next(itertools.filterfalse(os.path.lexists, names))]
    return shlex.join(words).encode(errors="replace").decode()


def _shown(value: Any, placeholder: str) -> str:
    return os.fspath(value) if isinstance(value, str | PathLike) else placeholder
