"""What a run's page shows."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from torch import nn

from anyshift.core.logs import each_message_once
from anyshift.core.settings import flatten
from anyshift.data import ImageSet
from anyshift.model.model import Model, Run, load
from anyshift.model.storage import CARD, PLAN, RUN_RECORD, read_card, read_record
from anyshift.report.answered import Scoring, read_targets
from anyshift.report.curves import mad_chart, read_lines, training_charts
from anyshift.report.findings import Findings, examine
from anyshift.report.misses import FALSE_ALARMS
from anyshift.report.pictures import picture_url
from anyshift.report.scoring import SURE, Part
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


def run_page(run: OpenRun, sources: Sequence[Any], scoring: Scoring) -> dict[str, Any]:
    model, record = run.model, run.record
    lines = read_lines(run.folder) if run.folder else []
    findings, shift, notice, sets = Findings(), None, run.obstacle, []
    if model is not None:
        with each_message_once("anyshift"):  # an estimate reads the images and the options again
            targets = read_targets(model, sources, scoring.names)
            held_out, notice = _held_out(model)
            findings = examine(run.folder or model, model, held_out, targets, scoring)
        sets = ([held_out] if held_out else []) + [target.images for target in targets]
        shift = measure_shift(model, sets, scoring.device)
    if notice:
        log.warning(notice)
    scored = findings.scored
    columns = dict.fromkeys(column for entry in scored for column in entry.by_column)
    breakdowns = [(name, {s.name: s.by_column.get(name, {}) for s in scored}) for name in columns]
    breakdowns.append(("class", {entry.name: entry.by_class for entry in scored}))
    return {
        "title": run.folder.resolve().name if run.folder else "Model",
        "record": record,
        "model": model,
        "notice": notice,
        "epochs_done": len(lines),
        **vars(findings),
        "skipped": {images.name: len(images.skipped) for images in sets if images.skipped},
        "false_alarms": FALSE_ALARMS,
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


def _held_out(model: Model) -> tuple[ImageSet | None, str]:
    """Return the run's own validation images if it has any, or else why they cannot be found."""
    data = model.info.get("data", {})
    if not data.get("validation_images"):
        return None, ""
    if not data.get("sources"):
        return None, "The run has no path to its images, so the held-out ones are not scored."
    if not (split := training_split(model)):
        return (
            None,
            "The training images have moved or changed, so the held-out ones are not scored.",
        )
    return split.validation.replace(name=HELD_OUT), ""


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
            return picture_url(sheet, 1280)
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
