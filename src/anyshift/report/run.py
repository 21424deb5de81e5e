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

from anyshift.core.settings import flatten
from anyshift.data import ImageSet
from anyshift.evaluation.evaluate import read_target
from anyshift.evaluation.metrics import true_labels
from anyshift.field.samples import learnt_images
from anyshift.model.model import Model, Run, load
from anyshift.model.predictor import open_predictor
from anyshift.model.storage import CARD, PLAN, RUN_RECORD, read_card, read_record
from anyshift.report.curves import mad_chart, read_lines, training_charts
from anyshift.report.pictures import picture_url
from anyshift.report.scoring import SURE, Part, Scored, Scoring, score_set
from anyshift.report.weight_shift import HELD_OUT, measure_shift
from anyshift.training.examples import examples_file
from anyshift.training.source import training_split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    folder: Path | None
    record: Mapping[str, Any]  # how it was trained
    model: Model | None
    obstacle: str = ""  # why there is no model


def is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (CARD, RUN_RECORD, PLAN))


def open_run(
    source: Run, site: str | None, backbone: nn.Module | None, *, needs_model: bool
) -> OpenRun:
    if isinstance(source, Model):
        return OpenRun(None, source.at_site(site).info, source.at_site(site))
    folder = Path(source)
    if not (folder / CARD).is_file() and (folder / RUN_RECORD).is_file() and not needs_model:
        obstacle = "Training has not finished, so there is no model to score yet."
        return OpenRun(folder, read_record(folder / RUN_RECORD), None, obstacle)
    card = read_card(folder)
    if card.backbone.library == "custom" and backbone is None and not (needs_model or site):
        obstacle = (
            "This model was trained on your own module, whose code is not saved. To score it, "
            "call anyshift.write_report in Python with an instance as backbone."
        )
        return OpenRun(folder, card.info | card.sites[card.site].history.to_dict(), None, obstacle)
    model = load(folder, site=site, backbone=backbone)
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
        "examples": _examples(examples_file(model, run.folder)) if model else None,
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
    adapter = scoring.adapt, scoring.shares, scoring.adapter_settings
    predictor, learnt = open_predictor(model, *adapter, scoring.device), learnt_images(model)
    return [score_set(model, predictor, x, scoring, learnt) for x in (*held_out, *targets)]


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
