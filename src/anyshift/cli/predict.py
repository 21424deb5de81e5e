import sys
from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options
from anyshift.cli.output import echo
from anyshift.core.errors import UserError


@options.with_manifest_flags("images")
def predict(
    run: options.Run,
    images: options.Images,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Where to write the labels.")],
    site: options.Site = None,
    adapt: options.Adapt = None,
    shares: options.Shares = None,
    min_confidence: options.MinConfidence = None,
    max_novelty: options.MaxNovelty = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add each class's probability, and the novelty.")
    ] = False,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each image's heat map here.")
    ] = None,
    pairs: options.AdapterSettings = None,
    batch_size: options.StreamBatch = 32,
    seed: options.StreamSeed = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Label images, and write path,label,confidence in input order."""
    import anyshift
    from anyshift.core.settings import parse_pairs

    predictions = anyshift.predict(
        run,
        *images,
        out=out,
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=parse_pairs(pairs or []),
        batch_size=batch_size,
        seed=seed,
        device=device,
        strict=strict,
        min_confidence=min_confidence,
        max_novelty=max_novelty,
        details=details,
        maps=maps,
        overwrite=overwrite,
    )
    failed = sum(prediction.error is not None for prediction in predictions)
    if failed == len(predictions):
        raise UserError(f"None of the images can be read. {out} gives the cause for each.")
    unreadable = f", {failed} of them for unreadable files" if failed else ""
    withheld = sum(prediction.abstained for prediction in predictions)
    abstained = f"; abstained on {withheld}" if withheld or min_confidence is not None else ""
    echo(f"Wrote {len(predictions)} rows to {out}{unreadable}{abstained}", file=sys.stderr)
