from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyshift.cli.options import (
    Adapt,
    Device,
    Shares,
    Site,
    Strict,
    TrainingSettings,
    with_manifest_flags,
)
from anyshift.cli.output import resumable


@with_manifest_flags("images")
def distill(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of the teacher model.")],
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Unlabelled images from the field.")
    ],
    out: Annotated[Path, Option(metavar="RUN2", help="The folder for the student.")],
    backbone: Annotated[str, Option(help="The student's backbone.")] = "resnet18.a1_in1k",
    size: Annotated[int | None, Option(help="The student's image size. [default: 112]")] = None,
    epochs: Annotated[int | None, Option(help="[default: 10]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    site: Site = None,
    adapt: Adapt = None,
    shares: Shares = None,
    pairs: TrainingSettings = None,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in RUN2.")] = False,
    strict: Strict = False,
) -> None:
    """Teach a small, fast model from a robust one. Run the same command again to resume."""
    import anyshift
    from anyshift.core.settings import merge, parse_pairs

    flags = {"size": size, "epochs": epochs, "seed": seed}
    given = {key: value for key, value in flags.items() if value is not None}
    with resumable():
        anyshift.distill(
            run,
            *images,
            out=out,
            backbone=backbone,
            site=site,
            adapt=adapt,
            shares=shares,
            settings=merge(given, parse_pairs(pairs or [])),
            device=device,
            strict=strict,
            overwrite=overwrite,
        )
