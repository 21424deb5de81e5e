"""A study's tables as Markdown, LaTeX and CSV."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyshift.core.files import write_text
from anyshift.data import write_csv
from anyshift.studies import stream_tables
from anyshift.studies.lines import Column, Line, overall_columns, section_lines, target_columns
from anyshift.studies.results import Plan, Results
from anyshift.studies.tables import Table, plan_tables

CSV_HEADER = (
    *("benchmark", "row", "adapter", "source", "target", "accuracy", "deviation"),
    *("gain", "gain_low", "gain_high", "runs", "planned", "failed", "published_percent", "differs"),
)

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end, it would be read as a length
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}


def write_tables(plan: Plan, results: Results, folder: Path) -> list[Table]:
    """Write `NAME.md`, `NAME.tex` and `NAME.csv` in `folder`."""
    tables = plan_tables(plan, results)
    write_text(folder / f"{plan.name}.md", "\n".join(map(markdown, tables)))
    write_text(folder / f"{plan.name}.tex", "\n".join(map(latex, tables)))
    path = folder / f"{plan.name}.csv"
    if any(section.streams for section in plan.sections):
        write_csv(path, stream_tables.CSV_HEADER, stream_tables.csv_rows(plan, results))
    else:
        write_csv(path, CSV_HEADER, _csv_rows(plan, results))
    return tables


def markdown(table: Table) -> str:
    def text(cell: str) -> str:
        # An underscore inside a word, and a bracket that starts no link, are already plain.
        return re.sub(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])", r"\\\g<0>", _flat(cell))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---" if index < table.labels else "--:" for index in range(len(table.header))]
    header, *rows = ([text(cell) for cell in row] for row in [table.header, *table.rows])
    grid = "\n".join(map(line, [header, rule, *rows]))
    return "\n\n".join([f"### {text(table.title)}", grid, *map(text, table.notes)]) + "\n"


def latex(table: Table) -> str:
    """Needs the booktabs package."""

    def text(cell: str) -> str:
        return _flat(cell).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in [table.header, *table.rows])
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    caption = text(" ".join([f"{table.title}.", *table.notes]))
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _flat(cell: str) -> str:
    return " ".join(cell.split())


def _csv_rows(plan: Plan, results: Results) -> Iterator[list[Any]]:
    """Fractions, unrounded. An empty source or target stands for the mean over all of them."""
    for section in plan.sections:
        columns = list(overall_columns(section))
        for task in section.targets:
            columns += target_columns(section, task)
            columns += target_columns(section, task, by_family=True) if section.families else []
        for line in section_lines(plan, section, results):
            yield from (_csv_row(line, column) for column in columns)


def _csv_row(line: Line, column: Column) -> list[Any]:
    mean, gain = line.mean(column.pairs), line.difference(column.pairs)
    done, total, errors = line.progress(column.pairs)
    published = line.published(column)
    return [
        *(line.section.label, line.row.label, line.adapter, column.task, column.target),
        *((mean.value, mean.spread) if mean else (None, None)),
        gain and gain.value,
        *((gain and gain.interval) or (None, None)),
        *(done, total, len(errors), published.partition(" ")[0]),
        "; ".join(line.section.differs) if published else "",
    ]
