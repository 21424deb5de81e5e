"""Label Studio's exports: full JSON, and the flat rows of its CSV, TSV and JSON-MIN formats."""

import logging
import re
from base64 import urlsafe_b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from anyshift.core.errors import UserError
from anyshift.core.files import parse_json
from anyshift.data.manifest import Manifest
from anyshift.data.names import format_list
from anyshift.data.readers.columns import candidates, column_key, matches
from anyshift.data.readers.grids import Grid, cell_text, grid_of_records

log = logging.getLogger(__name__)

_BOOKKEEPING = frozenset(
    {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
)
_SERVED = re.compile(
    r"(https?://[^?]+?)?/(data/local-files/?\?d=|data/(?=upload/)|storage-data/uploaded/?\?filepath="
    r"|(tasks|projects)/\d+/(resolve|presign)/?\?fileuri=)"
)
_CLASSES = ("choices", "taxonomy")
_KINDS = (*_CLASSES, "rating", "number", "text")
_SHAPES = frozenset({"x", "points", "vertices", "rle", "start", "sequence"})


def is_task(record: Any) -> bool:
    """Tell whether a JSON record is a task of the full export."""
    is_object = isinstance(record, dict) and isinstance(record.get("data"), dict)
    return is_object and not record.keys().isdisjoint({"annotations", "completions", "predictions"})


def grid_of_tasks(tasks: list[tuple[int, Any]], name: str) -> Grid:
    """Flatten tasks as the CSV export does. Predictions and cancelled work are never labels."""
    kinds: dict[str, str] = {}

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, task in tasks:
            work = task.get("annotations") or task.get("completions") or ()
            done = [a for a in work if not (a.get("was_cancelled") or a.get("skipped"))]
            for annotation in [a for a in done if a.get("ground_truth")] or done or [{}]:
                answers: dict[str, dict[str, list[Any]]] = {}
                for question, kind, values in _answers(annotation.get("result") or []):
                    kinds[question] = kind
                    answers.setdefault(question, {}).setdefault(kind, []).extend(values)
                # An imported column that has a question's name must not stand in for its answer.
                data = {f"data.{key}": value for key, value in task["data"].items()}
                yield number, data | answers | {"annotation_id": None, "annotator": None}

    try:
        grid = grid_of_records(records())
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{name}: not a complete Label Studio export. Export it again.") from error
    questions = [question for question, kind in kinds.items() if kind in _CLASSES] or list(kinds)
    if len(questions) > 1:
        log.info(f"{name}: --label-column chooses among its questions: {format_list(questions)}.")
    if not questions:
        log.warning(
            f"{name}: no annotation has a choice for its whole image. Boxes, their own choices and "
            "predictions are not labels."
        )
        grid.header.append("choice")
    if len(questions) < 2 and all(kinds[x] in (*_CLASSES, "rating") for x in questions):
        grid.label_column = next(iter(questions), "choice")
    taken = {*kinds, grid.label_column} | ({"label"} if len(questions) > 1 else set())
    names = {cell: cell.removeprefix("data.") for cell in grid.header}
    names = {cell: cell if plain in taken else plain for cell, plain in names.items()}
    grid.header = list(names.values())
    return grid


def _answers(results: list[Any]) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the question, kind and values of each answer that is about the whole image."""
    # An answer about a region has the region's id, and its shape beside the answer.
    regions = {x.get("id") for x in results if _SHAPES & x.get("value", {}).keys()}
    for result in results:
        value = result.get("value", {})
        if _SHAPES.isdisjoint(value) and result.get("id") not in regions - {None}:
            for kind in value.keys() & _KINDS:
                listed = value[kind] if isinstance(value[kind], list) else [value[kind]]
                yield str(result.get("from_name", "choice")), kind, listed


def is_export(header: list[str]) -> bool:
    return {"annotationid", "annotator"} <= set(map(column_key, header))


def without_bookkeeping(grid: Grid, manifest: Manifest) -> Grid:
    """Blank the names of the tool's own columns, and write its answers and addresses plainly.

    A column with a cell of several answers, or of regions, is noted as nested.
    """
    header = ["" if column_key(cell) in _BOOKKEEPING else cell for cell in grid.header]
    nested: dict[str, int] = {}
    rows = [(line, list(map(_as_path, cells))) for line, cells in grid.rows]
    for at, column in enumerate(header):
        held = [(line, cells) for line, cells in rows if at < len(cells)]
        branches = {cells[at]: _branch(cells[at]) for _, cells in held}
        leaves = Counter(branch[-1] for branch in set(branches.values()) if branch)
        for line, cells in held:
            if not (branch := branches[cells[at]]):
                nested.setdefault(column, line)
            else:
                cells[at] = branch[-1] if leaves[branch[-1]] == 1 else " > ".join(branch)
    label = grid.label_column
    if not (label or manifest.label_column) and matches(header, "choice"):
        label = "choice"  # the name in Label Studio's own template
        if rivals := [header[at] for at in candidates(header, "label")]:
            log.warning(
                f"{manifest}: its labels are read from 'choice'. To use '{rivals[0]}', name it "
                "with --label-column."
            )
    return Grid(header, rows, nested, label)


def _branch(cell: str) -> tuple[str, ...]:
    """Return a cell's one answer after its parents in a taxonomy, or nothing if it has several."""
    try:
        value = parse_json(cell, "") if cell.startswith(("{", "[")) else cell
    except UserError:
        return (cell,)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        value = value.get(next(iter(value), "")) if value.keys() <= set(_KINDS) else None
        if value is None:
            return ()
    values = value if isinstance(value, list) else [value]
    branches = {tuple(map(cell_text, x if isinstance(x, list) else [x])) for x in values}
    deepest = max(branches, key=len, default=("",))  # a taxonomy may also list the parents
    return deepest if all(deepest[: len(branch)] == branch for branch in branches) else ()


def _as_path(cell: str) -> str:
    """Turn an address on the tool's server into the path or address of the file behind it."""
    if not (match := _SERVED.match(cell)):
        return cell
    path = unquote(cell[match.end() :])
    if match[0].endswith("fileuri=") and "://" not in path:
        with suppress(ValueError):
            return urlsafe_b64decode(f"{path}==").decode()
    return path


def one_row_an_image(columns: dict[str, list[str]], name: str) -> dict[str, list[str]]:
    """Merge the rows of several annotators."""
    first: dict[str, int] = {}
    answers: dict[str, set[str]] = {}
    for row, (path, label) in enumerate(zip(columns["path"], columns["label"], strict=True)):
        first.setdefault(path, row)
        answers.setdefault(path, set()).update({label} - {""})
    if disputed := [path for path, labels in answers.items() if len(labels) > 1]:
        log.warning(
            f"{name}: annotators disagree on {len(disputed)} images, which are read as unlabelled: "
            f"{format_list(disputed, 3)}. Keep one annotation of each."
        )
    merged = {key: [values[row] for row in first.values()] for key, values in columns.items()}
    merged["label"] = [min(labels) if len(labels) == 1 else "" for labels in answers.values()]
    return merged
