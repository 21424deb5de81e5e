"""The manual's tables, made from committed results. experiments/pages.py puts them in place."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "experiments" / "results"
NOT_RUN = "not run"

TABLES: dict[str, Callable[[], str]] = {}


def shown(make: Callable[[], str]) -> Callable[[], str]:
    """Offer a table to the pages, under its function's name."""
    TABLES[make.__name__] = make
    return make


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def paired_gain(gaps: np.ndarray) -> str:
    """The mean of each image's gain in points, ± its 95% margin."""
    return f"{gaps.mean():+z.1f} ± {1.96 * gaps.std(ddof=1) / len(gaps) ** 0.5:.1f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], text: int = 1) -> str:
    """Markdown whose first `text` columns hold words, and the rest figures."""
    rule = ["---" if column < text else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, rule, *rows])
