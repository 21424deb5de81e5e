from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from anyshift.cli import options
from anyshift.cli.output import echo, percent, print_json, print_table

if TYPE_CHECKING:
    from anyshift.evaluation.compare import Comparison, Paired

CLEAR = 0.05  # the p-value below which a difference is marked


@options.with_manifest_flags("data")
def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Models, or one with several sites.")
    ],
    data: Annotated[
        list[str], typer.Option("--data", metavar="DATA", help="Labelled images. Repeatable.")
    ],
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A site to compare. Repeatable.")
    ] = None,
    class_map: options.ClassMap = None,
    batch_size: options.PassBatch = 32,
    device: options.Device = "auto",
    strict: options.Strict = False,
    json: options.Json = False,
) -> None:
    """Set models or sites side by side on labelled images, for each class and domain."""
    import anyshift

    result = anyshift.compare(
        *runs,
        data=data[0] if len(data) == 1 else data,
        site=site,
        map=class_map,
        batch_size=batch_size,
        device=device,
        strict=strict,
    )
    return print_json(result.to_dict()) if json else _print(result)


def _print(result: "Comparison") -> None:
    rows = [_row("accuracy", result.overall)]
    rows.append(["mean of the classes", "", *map(percent, result.balanced_accuracy)])
    if any(result.abstained):
        rows.append(["sent to a person", "", *map(str, result.abstained)])
    print_table(["", "images", *result.models], rows)
    for title, parts in {"class": result.classes, "domain": result.domains}.items():
        if parts:
            echo()
            print_table([title, "images", *result.models], [_row(*x) for x in parts.items()])
    echo(
        f"\nIn brackets are the images that each gains and loses against {result.models[0]}. A * "
        f"marks a difference that chance is unlikely to explain (McNemar's test, p < {CLEAR})."
    )


def _row(name: str, part: "Paired") -> list[str]:
    figures = zip(part.accuracy, part.gained, part.lost, part.p_value, strict=True)
    cells = [f"{percent(x)} (+{up} -{down}){' *' * (p < CLEAR)}" for x, up, down, p in figures]
    return [name, str(part.images), percent(part.accuracy[0]), *cells[1:]]
