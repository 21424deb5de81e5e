"""What a run's page shows."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from torch import nn

from anyshift.core.errors import UserError
from anyshift.core.files import read_json
from anyshift.core.settings import flatten
from anyshift.data import ImageSet
from anyshift.evaluation.evaluate import read_target
from anyshift.evaluation.metrics import true_labels
from anyshift.field.samples import learnt_ids
from anyshift.model.model import Model, Run, load, open_predictor
from anyshift.model.storage import CARD, RUN_RECORD, check_format
from anyshift.report.curves import mad_chart, read_lines, training_charts
from anyshift.report.pictures import picture_url
from anyshift.report.scoring import SURE, Part, Scored, Scoring, score_set
from anyshift.report.weight_shift import HELD_OUT, measure_shift
from anyshift.training.run_folder import EXAMPLES
from anyshift.training.source import training_split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    folder: Path | None
    record: Mapping[str, Any]  # how it was trained
    model: Model | None
    obstacle: str = ""  # why there is no model


def is_run(folder: Path) -> bool:
    return (folder / CARD).is_file() or (folder / RUN_RECORD).is_file()


def open_run(source: Run, backbone: nn.Module | None, *, needs_model: bool) -> OpenRun:
    if isinstance(source, Model):
        return OpenRun(None, source.info, source)
    folder = Path(source)
    finished = (folder / CARD).is_file()
    path = folder / (CARD if finished else RUN_RECORD)
    check_format(path, content := read_json(path))
    if not finished and not all(isinstance(content.get(key), dict) for key in ("settings", "data")):
        raise UserError(f"{path}: damaged, as it lacks a part. Train again with --overwrite.")
    if not finished and not needs_model:
        obstacle = "Training has not finished, so there is no model to score yet."
        return OpenRun(folder, content, None, obstacle)
    custom = content.get("backbone", {}).get("library") == "custom"
    if custom and backbone is None and not needs_model:
        obstacle = (
            "This model was trained on your own module, whose code is not saved. To score it, "
            "call anyshift.write_report in Python with an instance as backbone."
        )
        return OpenRun(folder, content["info"], None, obstacle)
    model = load(folder, backbone=backbone)
    return OpenRun(folder, model.info, model)


def run_page(run: OpenRun, targets: Sequence[Any], scoring: Scoring) -> dict[str, Any]:
    model, record = run.model, run.record
    lines = read_lines(run.folder) if run.folder else []
    scored, shift, notice = [], None, run.obstacle
    if model is not None:
        sets = _load_targets(model, targets, scoring.names)
        held_out, notice = _held_out(model)
        scored = _score(model, held_out, sets, scoring)
        shift = measure_shift(model, [*held_out, *sets], scoring.device)
    if notice:
        log.warning(notice)
    columns = dict.fromkeys(column for entry in scored for column in entry.by_column)
    breakdowns = [(name, {s.name: s.by_column.get(name, {}) for s in scored}) for name in columns]
    breakdowns.append(("class", {entry.name: entry.by_class for entry in scored}))
    return {
        "title": run.folder.resolve().name if run.folder else "Model",
        "record": record,
        "model": model,
        "notice": notice,
        "epochs_done": len(lines),
        "scored": scored,
        "targets": scored[len(scored) - len(targets) :],
        "scoring": scoring,
        "sure": SURE,
        "breakdowns": [(name, _breakdown(tables)) for name, tables in breakdowns],
        "curves": training_charts(lines, record.get("epoch")),
        "mad": mad_chart(lines, record.get("epoch")),
        "examples": _examples(run.folder / EXAMPLES) if run.folder else None,
        "shift": shift,
        "settings": _as_text(record.get("settings", {})),
        "provenance": _as_text(_provenance(record)),
    }


def _load_targets(model: Model, targets: Iterable[Any], names: Mapping[str, str]) -> list[ImageSet]:
    sets, seen = [], Counter([HELD_OUT])
    for target in targets:
        images = read_target(model, target, names)
        true_labels(images, model.classes)  # refuse before any work
        seen[images.name] += 1
        if (count := seen[images.name]) > 1:
            images = images.replace(name=f"{images.name} ({count})")
        sets.append(images)
    return sets


def _held_out(model: Model) -> tuple[list[ImageSet], str]:
    """Return the run's own validation images, or why there are none."""
    data = model.info.get("data", {})
    if not data.get("validation_images"):
        return [], "No source images were held out, so none are scored."
    if not data.get("sources"):
        return [], "The run has no path to its images, so the held-out ones are not scored."
    if not (split := training_split(model)):
        return [], "The training images have moved or changed, so the held-out ones are not scored."
    return [split.validation.replace(name=HELD_OUT)], ""


def _score(
    model: Model, held_out: list[ImageSet], targets: list[ImageSet], scoring: Scoring
) -> list[Scored]:
    adapted = open_predictor(model, scoring.adapt, scoring.adapter_settings, scoring.device)
    # Unless asked otherwise, held-out images are scored as they were when the epoch was chosen.
    plain = adapted if scoring.adapt else open_predictor(model, "none", None, scoring.device)
    pairs = [(plain, images) for images in held_out] + [(adapted, images) for images in targets]
    learnt = learnt_ids(model)
    return [score_set(model, *pair, scoring, learnt) for pair in pairs]


def _breakdown(tables: Mapping[str, Mapping[str, Part]]) -> dict[str, Any]:
    """Return a column for each set that has values, and a row a key, the lowest mean first."""
    tables = {name: table for name, table in tables.items() if table}
    keys = dict.fromkeys(key for table in tables.values() for key in table)
    rows = [(key, [table.get(key) for table in tables.values()]) for key in keys]
    rows.sort(key=lambda row: fmean(part.accuracy for part in row[1] if part))
    return {"sets": list(tables), "rows": rows}


def _examples(path: Path) -> str | None:
    try:
        with Image.open(path) as sheet:
            sheet.thumbnail((1280, 1280))
            return picture_url(sheet)
    except FileNotFoundError:
        return None
    except OSError as error:
        log.warning(f"{path}: left out, because it cannot be read ({error}).")
        return None


def _provenance(record: Mapping[str, Any]) -> dict[str, Any]:
    # Pages get passed on, and the sources' full paths are of no use to the reader.
    data = {key: value for key, value in record.get("data", {}).items() if key != "sources"}
    return {"data": data, "revision": record.get("revisions", {}), **record.get("versions", {})}


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in flatten(values).items()}
