"""Printing: results on standard output, everything else on standard error."""

import io
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from anyshift.core.terminal import visible

MOST_ROWS = 40  # of a table of classes or groups; --json has them all


def echo(*lines: Any, file: TextIO | None = None) -> None:
    """Print each line. All output goes through here, so that no name can control a terminal."""
    print(visible("\n".join(map(str, lines))), file=file, flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar replaces the stream while it is shown.
        echo(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def show_messages() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash a narrow terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("anyshift"), _Messages()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextmanager
def resumable() -> Iterator[None]:
    """Say how to go on, when a signal stops training."""
    from anyshift.training.interrupts import Interrupted

    try:
        yield
    except Interrupted as stop:
        echo(stop, file=sys.stderr)
        raise SystemExit(128 + stop.number) from None


def print_json(value: Any) -> None:
    echo(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1
) -> None:
    """Cells are printed as they are, never as markup. Columns after the text ones align right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(
            Text(visible(name)),
            justify="left" if index < text_columns else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(visible(str(cell)).replace("\n", r"\n")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def print_class_report(report: Mapping[str, Any]) -> None:
    """Print the `to_dict()` of a `ClassReport`: the recalls, and the score of a constant answer."""
    from anyshift.evaluation.metrics import LEVEL

    measured = {name: row for name, row in report["recall"].items() if row["images"]}
    worst = sorted(measured, key=lambda name: measured[name]["recall"])[:MOST_ROWS]
    rows = [
        [name, x["images"], x["images"] - x["found"], percent(x["recall"]), interval(x)]
        for name, x in measured.items()
        if name in worst
    ]
    print_table(["class", "images", "missed", "recall", f"{LEVEL:.0%} interval"], rows)
    if len(measured) > len(worst):
        echo(f"These are the lowest {len(worst)} of {len(measured)}. For all of them, add --json.")
    if unmeasured := [f"'{name}'" for name in report["recall"] if name not in measured]:
        more = ", ..." if len(unmeasured) > MOST_ROWS else ""
        echo(f"Unmeasured, as no image has that label: {', '.join(unmeasured[:MOST_ROWS])}{more}.")
    echo(f"Always answering '{report['commonest']}' would score {report['constant_accuracy']:.0%}.")


def interval(figure: Mapping[str, float]) -> str:
    """Show `low` and `high` in whole points, rounded outwards so that neither claims too much."""
    low, high = (round(100 * figure[end], 6) for end in ("low", "high"))
    return f"{math.floor(low)}% to {math.ceil(high)}%"
