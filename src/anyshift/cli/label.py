import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo


@options.with_manifest_flags("images")
def label(
    run: options.Run,
    images: options.Images,
    labels: Annotated[
        Path, Option(metavar="FILE.csv", help="The label file, which is made or continued.")
    ],
    site: options.Site = None,
    count: Annotated[int, Option(min=1, help="How many images to label.")] = 50,
    page: Annotated[
        bool, Option(help="With --no-page, only add blank rows, for a spreadsheet.")
    ] = True,
    random: Annotated[
        bool, Option("--random", help="Draw at random, for `estimate` and `calibrate`.")
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 0,
    class_map: options.ClassMap = None,
    seed: Annotated[int, Option(min=0, help="The seed of the choice.")] = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
) -> None:
    """Choose the field images whose labels will help most, and label them on a local page."""
    import anyshift

    added = anyshift.label(
        run,
        *images,
        labels=labels,
        site=site,
        count=count,
        page=page,
        random=random,
        port=port,
        map=class_map,
        seed=seed,
        device=device,
        strict=strict,
    )
    if not page:
        echo(f"Added {len(added)} rows to {labels}. Fill in their 'label' column.", file=sys.stderr)
