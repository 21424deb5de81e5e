from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options
from anyshift.cli.output import echo


@options.with_manifest_flags("data")
def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="RUN|DIR", help="A folder written by `train` or by `study`."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            "--data", metavar="DATA", help="Field images, with or without labels. Repeatable."
        ),
    ] = None,
    site: options.Site = None,
    adapt: options.Adapt = None,
    shares: options.Shares = None,
    pairs: options.AdapterSettings = None,
    batch_size: options.StreamBatch = 32,
    seed: options.StreamSeed = 0,
    class_map: options.ClassMap = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Write one self-contained HTML page about a run or a study."""
    from anyshift.core.settings import parse_pairs
    from anyshift.report import write_report

    page = write_report(
        folder,
        out,
        *(data or ()),
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=parse_pairs(pairs or []),
        batch_size=batch_size,
        seed=seed,
        map=class_map,
        device=device,
        overwrite=overwrite,
    )
    echo(f"Wrote {page}")
