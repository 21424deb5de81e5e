"""The manual's tables that come from the results in studies/."""

from functools import cache
from statistics import fmean

from anyshift.studies.aggregate import (
    Line,
    read_runs,
    section_lines,
)
from anyshift.studies.plan import read_plans
from anyshift.studies.results import VALIDATION, read_results
from anyshift.studies.tables import format_gain
from tables import NOT_RUN, ROOT, shown, stored, table
from tables.default import hits, percent

FOLDER = ROOT / "experiments" / "studies"
FOUND = cache(lambda: read_results(FOLDER))
PLANS = cache(lambda: {plan.name.removesuffix("-cpu"): plan for plan in read_plans(FOLDER)})


def _lines(study: str, section: int = 0) -> dict[tuple[str, str], Line]:
    plan = PLANS()[study]
    return {
        (x.row.label, x.adapter): x for x in section_lines(plan, plan.sections[section], FOUND())
    }


def _mean(line: Line, source: str = "", column: str = "") -> str:
    cell = line.cell(source, column)
    spread = f" ± {100 * cell.spread:.1f}" if cell.spread else ""
    return NOT_RUN if cell.accuracy is None else f"{100 * cell.accuracy:.1f}{spread}"


def _seeds(line: Line, source: str = "") -> int:
    return min(map(len, line.accuracies(source)))


def _comparison(study: str, section: int = 0, source: str = "") -> str:
    """Build a study's table. The rows without a result share its last line."""
    lines, rows, missing = _lines(study, section), [], []
    for label in dict.fromkeys(label for label, _ in lines):
        plain, adapted = lines[label, "none"], lines[label, "ttbn"]
        if not (seeds := _seeds(adapted, source)):
            missing.append(label)
            continue
        row = [label, seeds, _mean(plain, source, VALIDATION)]
        for line in plain, adapted:
            row += [_mean(line, source), format_gain(line.cell(source).gain)]
        rows.append(row)
    rows += [[", ".join(missing), 0, "", NOT_RUN, "", NOT_RUN, ""]] * bool(missing)
    return table(["Method", "Seeds", "Validation", "Targets", "Gain", "With TTBN", "Gain"], rows)


@shown
def pacs_112() -> str:
    return _comparison("side-by-side")


@shown
def blood_112() -> str:
    return _comparison("side-by-side", 1)


@shown
def pacs_64() -> str:
    return _comparison("l2gp-main", source="photo")


@shown
def pacs_pairs() -> str:
    lines, rows = _lines("l2gp-main"), []
    sources = ("photo", "art_painting", "cartoon", "sketch", "")
    for adapter in ("none", "ttbn"):
        for label in ("ERM", "L2GP", "IAI"):
            line = lines[label, adapter]
            means = [_mean(line, source) for source in sources]
            rows.append([label, f"`{adapter}`", _seeds(line), *means])
    header = ["From photos", "From paintings", "From cartoons", "From sketches", "All 12 pairs"]
    return table(["Method", "Adapter", "Seeds", *header], rows, text=2)


@shown
def causes_112() -> str:
    return _comparison("causes")


@shown
def causes_64() -> str:
    return _comparison("causes", 1)


@shown
def papers_recipe() -> str:
    return _comparison("weights")


@shown
def iai_causes() -> str:
    rows = []
    for number, section in enumerate(PLANS()["iai-causes"].sections):
        erm, iai = _lines("iai-causes", number).values()
        means = [_mean(line, "", column) for column in (VALIDATION, "") for line in (erm, iai)]
        rows.append([section.label, _seeds(iai), *means, format_gain(iai.cell().gain)])
    header = ["DG-CIFAR with", "Seeds", "Validation: ERM", "IAI", "Targets: ERM", "IAI", "Gain"]
    return table(header, rows)


@shown
def filter_diversity() -> str:
    runs = [run for run in read_runs(FOLDER) if run.study.startswith("side-by-side")]
    rows = []
    for label in ("ERM", "L2GP"):
        own = [run.metrics for run in runs if (run.row, run.task) == (label, "photo")]
        last = ", ".join(f"{metrics[-1]['mad']:.2f}" for metrics in own) or NOT_RUN
        rows.append([label, f"{fmean(m[0]['mad'] for m in own):.2f}" if own else NOT_RUN, last])
    return table(["Method", "After the first epoch", "After the last, for each seed"], rows)


@shown
def kinds_of_shift() -> str:
    studies = [_lines(name) for name in ("iai-pacs", "iai-dg-cifar", "iai-b-cifar")]

    def cell(line: Line) -> str:
        seeds = _seeds(line)
        return f"{_mean(line)} ({seeds})" if seeds else NOT_RUN

    labels = ("ERM", "L2D", "IAI", "LfF", "LDR", "UBNet")
    rows = [[label, *(cell(lines[label, "none"]) for lines in studies)] for label in labels]
    return table(["Method", "PACS, 64 px", "DG-CIFAR", "B-CIFAR"], rows)


@shown
def study_progress() -> str:
    rows = []
    for name, plan in sorted(PLANS().items()):
        runs = {
            key
            for section in plan.sections
            for row in section.rows
            for keys in row.runs.values()
            for key in keys.values()
        }
        done = len(runs & FOUND().trainings.keys())
        rows.append([f"[`{name}`](../studies/tables/{plan.name}.md)", done, len(runs) - done])
    return table(["Study", "Runs made", "Not run"], rows)


@shown
def headline() -> str:
    auto, lines = stored("auto"), _lines("side-by-side")

    def resnets(adapter: str) -> tuple[str, str]:
        own = [lines[label, adapter] for label in ("ERM", "L2GP", "IAI")]
        means = ", ".join(_mean(line).split(" ±")[0] for line in own)
        return means, ", ".join(str(_seeds(line)) for line in own)

    pacs = percent(hits(auto, "pacs-photo:auto", "auto"))
    rows = [
        ["PACS photos", "paintings, cartoons, sketches", "the default: frozen SigLIP", pacs, 1],
        ["", "", "ResNet-18 at 112 px: ERM, L2GP, IAI", *resnets("none")],
        ["", "", "the same with test-time batch norm", *resnets("ttbn")],
    ]
    return table(["Trained on", "Tested on", "Model", "Accuracy", "Seeds"], rows, text=3)
