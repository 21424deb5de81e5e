import sys
from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options


def predict(
    run: options.Run,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Files, folders or any other source.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Where to write the labels.")],
    adapt: options.Adapt = None,
    pairs: options.AdapterSettings = None,
    batch_size: options.StreamBatch = 32,
    seed: options.StreamSeed = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
) -> None:
    """Label images, and write path,label,confidence in input order."""
    import anyshift
    from anyshift.core.settings import parse_pairs

    predictions = anyshift.predict(
        run,
        *images,
        out=out,
        adapt=adapt,
        adapter_settings=parse_pairs(pairs or []),
        batch_size=batch_size,
        seed=seed,
        device=device,
        strict=strict,
    )
    failed = sum(prediction.label is None for prediction in predictions)
    unreadable = f", {failed} of them for unreadable files" if failed else ""
    print(f"Wrote {len(predictions)} rows to {out}{unreadable}", file=sys.stderr)
