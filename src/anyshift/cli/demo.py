import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyshift.cli import options
from anyshift.cli.output import echo, percent, print_json, print_table

if TYPE_CHECKING:
    from anyshift.demos.line import Line
    from anyshift.demos.tour import Tour


def demo(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for its files. [default: a temporary one]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the data and of training.")] = 0,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Watch a model fail under a shift and a few labels mend it. It needs no download."""
    import anyshift
    from anyshift.demos import inspect_line, take_tour

    if json:
        print_json(anyshift.demo(out=out, seed=seed, device=device))
        return
    folder = (out or Path(tempfile.mkdtemp(prefix="anyshift-demo-"))).expanduser()
    tour, line = take_tour(folder, seed, device), inspect_line(folder / "line", seed, device)
    _print_methods(anyshift.demo(seed=seed, device=device))
    _print_line(line)
    _print_tour(tour)


def _print_methods(rows: list[dict[str, Any]]) -> None:
    shifts = list(rows[0]["accuracy"])
    cells = [[r["method"], r["adapter"], *map(percent, r["accuracy"].values())] for r in rows]
    echo("\nPlain training (erm) and two published methods, on handwritten digits:\n")
    print_table(["method", "adapter", *shifts], cells, text_columns=2)
    echo("\nThis is one seed of a very small network, so it ranks no method.")


def _print_line(line: "Line") -> None:
    from anyshift.demos.line import GOOD, SCRATCHED
    from anyshift.demos.tour import LABELS

    echo(
        "\nA rare defect, on generated plates from another camera:\n",
        f"Always answering '{GOOD}' scores {line.before.constant_accuracy:.0%} there, so count "
        "misses and false alarms instead.",
        f"Of the {LABELS} plates that `label` chose, {line.found} were scratched.\n",
    )
    rows = []
    for name, report in {"as trained": line.before, "updated": line.after}.items():
        recalls = (report.recall[SCRATCHED], report.recall[GOOD])
        rows.append([name, *(f"{x.images - x.found} of {x.images}" for x in recalls)])
    print_table(["model", "scratches missed", "good plates rejected"], rows)


def _print_tour(tour: "Tour") -> None:
    from anyshift.demos.tour import LABELS

    found = tour.estimate
    verdict = "it cannot tell, and asks for labels"
    if found.accuracy is not None:
        verdict = f"it expects {found.accuracy:.0%} ({found.low:.0%} to {found.high:.0%})"
    steps = {
        "train": f"A small network gets {tour.source_accuracy:.0%} of held-out digits right.",
        "evaluate": f"From a second camera, mounted at an angle, it gets {tour.before:.0%}.",
        "estimate": f"Without any labels, {verdict}.",
        "label": f"It chose {LABELS} images. The data set's own labels stand in for yours.",
        "update": f"With those, it gets {tour.after:.0%} of the second camera's other images.",
        "report": f"Open {tour.report.absolute()}",
    }
    echo("\nMending a model in the field:\n")
    for command, result in steps.items():
        echo(f"  {command:<10}{result}")
