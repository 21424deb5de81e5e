import sys
from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options
from anyshift.cli.output import echo
from anyshift.core.errors import UserError


@options.with_manifest_flags("images")
def embed(
    run: options.Run,
    images: options.Images,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the arrays.")],
    site: options.Site = None,
    batch_size: options.PassBatch = 32,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write each image's features, as the arrays `paths` and `embeddings` in input order."""
    import numpy as np

    import anyshift

    result = anyshift.embed(
        run,
        *images,
        out=out,
        site=site,
        batch_size=batch_size,
        device=device,
        strict=strict,
        overwrite=overwrite,
    )
    if np.isnan(result.embeddings).all():
        raise UserError("None of the images can be read.")
    count, width = result.embeddings.shape
    echo(f"Wrote {count} embeddings of {width} values to {out}", file=sys.stderr)
