"""A pandas DataFrame, whose columns go by the same names as a manifest's."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data.listing import Listing
from anyshift.data.manifest import Manifest
from anyshift.data.names import format_list
from anyshift.data.readers.boxes import box_columns, parse_marks
from anyshift.data.readers.cells import group_values, split_values
from anyshift.data.readers.columns import OPTIONAL_COLUMNS, candidates, guess_columns
from anyshift.data.readers.grids import cell_text, grid_of_records
from anyshift.data.readers.memory import as_list, read_sequence
from anyshift.data.readers.provenance import doubt_labels
from anyshift.data.readers.several_labels import several_labels

log = logging.getLogger(__name__)

NAME = "DataFrame"


def read_frame(frame: Any, hint: Sequence[str] | None) -> Listing:
    """List the rows in order. The image column holds paths, or images themselves."""
    labels = _column(frame, "label")
    start = frame.head(100).select_dtypes("number").reindex(columns=frame.columns.unique())
    grid = grid_of_records(enumerate(start.rename(columns=str).to_dict("records")))
    if labels is not None and (doubt := doubt_labels(grid, NAME)):
        verdict = "read as unlabelled, because" if doubt.certain else "its labels are used, but"
        log.warning(f"{NAME}: {verdict} {doubt.reason}. To vouch for them, give (images, labels).")
        labels = None if doubt.certain else labels
    listing = read_sequence(NAME, image_column(frame), labels, hint=hint)
    # An index may repeat, so only paths tell that two rows are one image.
    files = [
        os.fspath(image) if isinstance(image, str | os.PathLike) else f"{NAME}[{row}]"
        for row, image in enumerate(as_list(image_column(frame)))
    ]
    listing.label_error = several_labels(NAME, files, listing.labels, hint)
    columns = {role: _column(frame, role) for role in OPTIONAL_COLUMNS}
    header = list(map(str, frame.columns)) if frame.shape[1] > 1 else []
    for role, at in guess_columns(header, {}, Manifest(NAME)).items():
        if columns.get(role) is None:
            columns[role] = frame.iloc[:, at]
    for role, column in columns.items():
        if column is not None:
            texts = list(map(cell_text, as_list(column)))
            values = split_values(texts, NAME) if role == "split" else group_values(texts)
            listing.columns[role] = values
    if sides := box_columns(header, (), NAME):
        cells = ([cell_text(x) for x in as_list(frame.iloc[:, at])] for at in sides.values())
        places = [f"{NAME}, row {row}" for row in range(len(frame))]
        marks = parse_marks(list(zip(*cells, strict=True)), places)
        for path, mark in zip(listing.paths, marks, strict=True):
            if mark:
                listing.marks.setdefault(path, []).append(mark)
    return listing


def image_column(frame: Any) -> Any:
    images = frame.iloc[:, 0] if frame.shape[1] == 1 else _column(frame, "path")
    if images is None:
        raise UserError(
            f"Cannot tell which column of the {NAME} holds the images: "
            f"{format_list(map(str, frame.columns))}. Name it `path`, or give that column alone."
        )
    return images


def _column(frame: Any, role: str) -> Any:
    found = candidates([str(name) for name in frame.columns], role)
    if len(found) > 1:
        rivals = " and ".join(f"'{frame.columns[at]}'" for at in found)
        raise UserError(f"{NAME}: the columns {rivals} could each be the {role}. Keep one.")
    return frame.iloc[:, found[0]] if found else None
