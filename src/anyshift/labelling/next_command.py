"""The command that uses a sitting's labels, ready to be run."""

from collections.abc import Sequence
from typing import Any

from anyshift.field.commands import command_line, path_or, reading_flags, unused_name
from anyshift.labelling.session import Session
from anyshift.model.model import Run
from anyshift.model.site import SOURCE


def next_command(
    run: Run, images: Sequence[Any], session: Session, site: str | None, random: bool
) -> str:
    """Return `update`, or `calibrate` for a random sample, with the flags that `label` had."""
    verb, stem = ("calibrate", "calibrated") if random else ("update", "updated")
    words = [verb, path_or(run, "RUN")]
    words += dict.fromkeys(path_or(source, "IMAGES") for source in images)
    if site is not None:  # labels for a new site are chosen by the model as it was trained
        words += ["--site", "NEW-SITE" if site == SOURCE and not random else site]
    words += ["--labels", str(session.sheet.path)]
    without = ["label_column"] if session.sheet.has_own_columns else []
    words += reading_flags([*images, session.sheet.manifest], session.names, without)
    return command_line(*words, "--out", unused_name(stem))
