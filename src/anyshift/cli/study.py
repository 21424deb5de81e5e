import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo, print_json, print_table

Names = list[str] | None


def study(
    name: Annotated[
        str, typer.Argument(metavar="NAME|FILE", help="One of `anyshift list studies`, or TOML.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for runs, results and tables.")],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="The data root. For `compare`: your <domain>/<class>/ folders, or one --data for "
            "each domain.",
        ),
    ] = None,
    scale: Annotated[str, Option(help="cpu (small) or paper (the published protocol).")] = "cpu",
    method: Annotated[Names, Option(help="Run only this method, added if new. Repeatable.")] = None,
    row: Annotated[Names, Option(metavar="LABEL", help="Run only this row. Repeatable.")] = None,
    benchmark: Annotated[Names, Option(help="Run only this benchmark. Repeatable.")] = None,
    source: Annotated[Names, Option(help="Train only on this source. Repeatable.")] = None,
    seed: Annotated[
        list[int] | None, Option(min=0, help="Run only this seed, added if new. Repeatable.")
    ] = None,
    adapt: Annotated[Names, Option(help="Use only this adapter, added if new. Repeatable.")] = None,
    stream: Annotated[Names, Option(help="Feed only this stream. Repeatable.")] = None,
    pairs: Annotated[
        Names,
        Option("--set", metavar="KEY=VALUE", help="Fix a grid value, or change a setting."),
    ] = None,
    executor: Annotated[str, Option(help="local, ray or slurm.")] = "local",
    option: Annotated[
        Names,
        Option(metavar="KEY=VALUE", help="For the executor: address=…, slurm_partition=…"),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Runs at a time. By default, as many as fit.")
    ] = None,
    threads: Annotated[int, Option(min=1, help="CPU threads for each run.")] = 1,
    device: options.Device = "auto",
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs, with measured time and disk.")
    ] = False,
    tables_only: Annotated[
        bool, Option("--tables-only", help="Rebuild the tables; needs no data or weights.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Run a grid of methods, sources and seeds. Run the same command again to resume."""
    from anyshift import studies
    from anyshift.core.settings import parse_pairs

    try:
        result = studies.study(
            name,
            out,
            data=data,
            scale=scale,
            methods=method or (),
            rows=row or (),
            benchmarks=benchmark or (),
            sources=source or (),
            seeds=seed or (),
            adapters=adapt or (),
            streams=stream or (),
            settings=parse_pairs(pairs or []),
            executor=executor,
            executor_options=parse_pairs(option or []),
            workers=workers,
            threads=threads,
            device=device,
            dry_run=dry_run,
            tables_only=tables_only,
        )
    except KeyboardInterrupt as stop:
        echo("Stopped. Run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(128 + getattr(stop, "number", 2)) from None
    if json:
        print_json(result.to_dict())
    else:
        for table in result.tables:
            echo(f"{table.title}\n")
            print_table(table.header, table.rows, table.labels)
            echo("", *table.notes, *([""] if table.notes else []))
    if result.failed:
        echo(f"Error: {len(result.failed)} of the runs failed.", file=sys.stderr)
        raise typer.Exit(1)
