"""Each claim of the two papers, as a difference of two accuracies, beside what we measured."""

from typing import NamedTuple

import numpy as np

from anyshift.studies.aggregate import Line
from anyshift.studies.published import read_published
from anyshift.studies.statistics import Gain, paired_gain
from anyshift.studies.tables import format_gain
from tables import shown, table
from tables.studies import lines_of

NOISE = 0.02  # a difference from one seed that is smaller than this has no direction
SCALES = {
    "side-by-side": "PACS photos, 112 px",
    "l2gp-recipe": "PACS photos, 112 px, 100 epochs",
    "iai-dg-cifar": "DG-CIFAR",
    "iai-b-cifar": "B-CIFAR",
}


class Claim(NamedTuple):
    words: str
    study: str  # that holds our figures
    paper: str  # the set of published figures
    better: str  # a row, with `/adapter` unless that is `none`
    worse: str
    section: int = 0  # which of the study's benchmarks holds our figures


CLAIMS = [
    Claim("TTBN improves ERM", "side-by-side", "l2gp-pacs", "ERM/ttbn", "ERM"),
    Claim("L2GP beats ERM", "side-by-side", "l2gp-pacs", "L2GP", "ERM"),
    Claim("L2GP beats ERM, both with TTBN", "side-by-side", "l2gp-pacs", "L2GP/ttbn", "ERM/ttbn"),
    Claim(
        "Under its recipe, L2GP beats ERM",
        "l2gp-recipe",
        "l2gp-pacs",
        "L2GP, averaged",
        "ERM",
        section=1,
    ),
    Claim(
        "Under its recipe, L2GP beats ERM, both with TTBN",
        "l2gp-recipe",
        "l2gp-pacs",
        "L2GP, averaged/ttbn",
        "ERM/ttbn",
        section=1,
    ),
    Claim(
        "EFDMix beats ERM, both with TTBN", "side-by-side", "l2gp-pacs", "EFDMix/ttbn", "ERM/ttbn"
    ),
    Claim("TTBN removes L2D's lead over ERM", "side-by-side", "l2gp-pacs", "L2D/ttbn", "ERM/ttbn"),
    Claim("With TTBN, RSC falls behind ERM", "l2gp-main", "l2gp-pacs", "RSC/ttbn", "ERM/ttbn"),
    *(
        Claim(
            f"With TTBN, L2GP beats ablation {row}",
            "l2gp-ablations",
            "l2gp-pacs",
            "L2GP/ttbn",
            f"{row}/ttbn",
        )
        for row in ("A: two heads only", "B: detached", "C: second head predicts", "D: one head")
    ),
    Claim("IAI beats ERM under a new style", "side-by-side", "iai-pacs", "IAI", "ERM"),
    Claim("IAI beats ERM under corruptions", "iai-dg-cifar", "iai-dg-cifar", "IAI", "ERM"),
    Claim("IAI beats ERM under a bias", "iai-b-cifar", "iai-b-cifar", "IAI", "ERM"),
    Claim("IAI beats L2D under a new style", "side-by-side", "iai-pacs", "IAI", "L2D"),
    Claim("IAI beats L2D under corruptions", "iai-dg-cifar", "iai-dg-cifar", "IAI", "L2D"),
    Claim("IAI beats L2D under a bias", "iai-b-cifar", "iai-b-cifar", "IAI", "L2D"),
    Claim("IAI beats Tent-B", "iai-pacs", "iai-pacs", "IAI", "Tent-B/tent-bn"),
    Claim("IAI beats T3A", "iai-pacs", "iai-pacs", "IAI", "T3A/t3a"),
    Claim(
        "LfF, made for biases, loses under corruptions",
        "iai-dg-cifar",
        "iai-dg-cifar",
        "LfF",
        "ERM",
    ),
    Claim("LDR, made for biases, beats L2D under one", "iai-b-cifar", "iai-b-cifar", "LDR", "L2D"),
    Claim(
        "IAI's cosine loss helps",
        "iai-components",
        "iai-pacs",
        "and the cosine loss",
        "with branches",
    ),
    Claim(
        "IAI's re-weighting helps",
        "iai-components",
        "iai-pacs",
        "and re-weighting",
        "and the cosine loss",
    ),
    *(
        Claim(f"The cosine beats the {row}", "iai-regularisers", "iai-pacs", "IAI", row)
        for row in ("L1 distance", "L2 distance", "KL divergence")
    ),
]


def _key(name: str) -> tuple[str, str]:
    row, _, adapter = name.partition("/")
    return row, adapter or "none"


def published(paper: str, name: str) -> float:
    """Return a paper's figure. What follows a comma in a row's label names our reading of it."""
    row, adapter = _key(name)
    row = row.partition(",")[0]
    return float(read_published(paper).row(row)[adapter]["test"].split()[0])


def difference(better: Line, worse: Line) -> Gain | None:
    """Pair two lines by seed, on the targets of their first source."""
    source = "photo" if "photo" in better.section.targets else ""
    ours, theirs = better.accuracies(source), worse.accuracies(source)
    shared = sorted(set.intersection(*map(set, ours + theirs)))
    gaps = [np.mean([a[s] - b[s] for a, b in zip(ours, theirs, strict=True)]) for s in shared]
    return paired_gain([np.array(gaps)]) if gaps else None


def verdict(claimed: float, ours: Gain) -> str:
    if ours.interval is None:
        if abs(ours.value) < NOISE:
            return "one seed shows no difference" if abs(claimed) >= NOISE else "one seed agrees"
        return "one seed agrees" if ours.value * claimed > 0 else "one seed disagrees"
    low, high = ours.interval
    if low * claimed > 0 and high * claimed > 0:
        return "holds"
    if low <= claimed <= high:
        return "undecided"
    return "smaller than published, if it exists"


def measured() -> list[tuple[Claim, float, Gain | None]]:
    """Return each claim with its published difference, and ours if its runs were made."""
    found = []
    for claim in CLAIMS:
        lines, names = lines_of(claim.study, claim.section), (claim.better, claim.worse)
        claimed = (published(claim.paper, names[0]) - published(claim.paper, names[1])) / 100
        found.append((claim, claimed, difference(*(lines[_key(name)] for name in names))))
    return found


@shown
def claims() -> str:
    rows = [
        [
            claim.words,
            SCALES.get(claim.study, "PACS photos, 64 px"),
            ours.clusters,
            verdict(claimed, ours),
            f"{100 * claimed:+z.1f}",
            format_gain(ours),
        ]
        for claim, claimed, ours in measured()
        if ours
    ]
    return table(["Claim", "Our scale", "Seeds", "Verdict", "Published", "Ours"], rows, text=4)
