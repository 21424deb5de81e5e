"""The manual's tables that come from the results in experiments/studies/."""

from functools import cache
from statistics import fmean

from anyshift.studies.aggregate import Line, section_lines
from anyshift.studies.plan import read_plans
from anyshift.studies.published import read_published
from anyshift.studies.results import VALIDATION, read_results
from anyshift.studies.tables import format_gain
from tables import NOT_RUN, ROOT, shown, stored, table

FOLDER = ROOT / "experiments" / "studies"
FOUND = cache(lambda: read_results(FOLDER))
PLANS = cache(lambda: {plan.name.removesuffix("-cpu"): plan for plan in read_plans(FOLDER)})

TARGETS = {"art_painting": "Paintings", "cartoon": "Cartoons", "sketch": "Sketches"}

Lines = dict[tuple[str, str], Line]  # by row and adapter


def lines_of(study: str, section: int = 0) -> Lines:
    plan = PLANS()[study]
    found = section_lines(plan, plan.sections[section], FOUND())
    return {(line.row.label, line.adapter): line for line in found}


def mean(line: Line, source: str = "", column: str = "") -> str:
    cell = line.cell(source, column)
    spread = f" ± {100 * cell.spread:.1f}" if cell.spread else ""
    return NOT_RUN if cell.accuracy is None else f"{100 * cell.accuracy:.1f}{spread}"


def seeds(line: Line) -> int:
    return min(map(len, line.accuracies("")))


def last_terms(line: Line) -> dict[str, float]:
    """Return the losses in the last epoch of a line's run with seed 0."""
    (runs,) = line.row.runs.values()
    return FOUND().trainings[runs[0]].metrics[-1]["train"]


def _with_ttbn(lines: Lines) -> str:
    """Tabulate the rows that have a result, without and with TTBN."""
    rows = []
    for label in dict.fromkeys(label for label, _ in lines):
        plain, adapted = lines[label, "none"], lines[label, "ttbn"]
        if count := seeds(adapted):
            row = [label, count, mean(plain, "", VALIDATION)]
            for line in plain, adapted:
                row += [mean(line), format_gain(line.cell().gain)]
            rows.append(row)
    return table(["Method", "Seeds", "Validation", "Targets", "Gain", "With TTBN", "Gain"], rows)


@shown
def pacs_112() -> str:
    return _with_ttbn(lines_of("side-by-side"))


@shown
def blood_112() -> str:
    return _with_ttbn(lines_of("side-by-side", 1))


@shown
def pacs_pairs() -> str:
    lines, sources = lines_of("l2gp-main"), ("photo", "art_painting", "cartoon", "sketch", "")
    rows = [
        [label, f"`{adapter}`", *(mean(lines[label, adapter], source) for source in sources)]
        for adapter in ("none", "ttbn")
        for label in ("ERM", "L2GP")
    ]
    header = ["From photos", "From paintings", "From cartoons", "From sketches", "All 12 pairs"]
    return table(["Method", "Adapter", *header], rows, text=2)


@shown
def l2gp_recipe() -> str:
    first, short, full = lines_of("weights"), lines_of("l2gp-recipe"), lines_of("l2gp-recipe", 1)
    found = [
        ("ERM", 8, first, "ERM"),
        ("L2GP, summed over classes", 8, first, "L2GP"),
        ("L2GP, averaged over classes", 8, short, "L2GP, averaged"),
        ("The same with α = 10", 8, short, "L2GP, alpha 10"),
        ("ERM", 100, full, "ERM"),
        ("L2GP, averaged over classes", 100, full, "L2GP, averaged"),
    ]
    rows = []
    for title, epochs, lines, label in found:
        plain, adapted = lines[label, "none"], lines[label, "ttbn"]
        if seeds(adapted):
            second = f"{terms['ce2']:.2f}" if "ce2" in (terms := last_terms(plain)) else ""
            scores = mean(plain, "", VALIDATION), mean(plain), mean(adapted)
            rows.append([title, epochs, second, *scores])
    header = ["Method", "Epochs", "Second head's loss", "Validation", "Targets", "With TTBN"]
    return table(header, rows)


@shown
def iai_recipe() -> str:
    """Only the runs at the paper's image size have its figures beside them."""
    paper, rows = read_published("iai-pacs"), []
    for section, size in enumerate((224, 112)):
        for (label, adapter), line in lines_of("iai-recipe", section).items():
            if not seeds(line):
                continue
            cells = [*(mean(line, "photo", target) for target in TARGETS), mean(line)]
            if size == 224 and (theirs := paper.row(label).get(adapter)):
                keys = [*(f"photo > {target}" for target in TARGETS), "test"]
                cells = [f"{x} ({float(theirs[k]):.1f})" for x, k in zip(cells, keys, strict=True)]
            name = label + " with TTBN" * (adapter == "ttbn")
            rows.append([name, size, mean(line, "", VALIDATION), *cells])
    return table(["Method", "Pixels", "Validation", *TARGETS.values(), "Mean"], rows)


@shown
def target_curves() -> str:
    rows = []
    for name, run in stored("curve").items():
        if name == "provenance":
            continue
        method, size, _ = name.split()
        for epoch, scores in run["epochs"].items():
            figures = scores["validation"], fmean(scores[target] for target in TARGETS)
            when = epoch + " (chosen)" * (int(epoch) == run["chosen"])
            rows.append([method.upper(), size, when, *(f"{100 * x:.1f}" for x in figures)])
    return table(["Method", "Pixels", "Epoch", "Validation", "Targets"], rows)


@shown
def iai_draft() -> str:
    rows = [
        [label, mean(line, "", VALIDATION), mean(line), format_gain(line.cell().gain)]
        for (label, _), line in lines_of("iai-draft").items()
        if seeds(line)
    ]
    return table(["DG-CIFAR", "Validation", "Targets", "Gain"], rows)


@shown
def kinds_of_shift() -> str:
    pacs = lines_of("iai-pacs")
    studies, rows = [pacs, lines_of("iai-dg-cifar"), lines_of("iai-b-cifar")], []
    for key, line in pacs.items():
        if seeds(line) and key[0] != "L2GP":
            lines = [study.get(key) for study in studies]
            rows.append([key[0], *(mean(x) if x and seeds(x) else "" for x in lines)])
    return table(["Method", "PACS, 64 px", "DG-CIFAR", "B-CIFAR"], rows)
