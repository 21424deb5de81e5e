from typing import Annotated

import typer
from typer import Option

from anyshift.cli import options


@options.with_manifest_flags("images")
def adapt(
    run: options.Run,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Unlabelled images from the field.")
    ],
    out: options.NewRun,
    shares: options.Shares = None,
    site: options.NewSite = None,
    adapt: Annotated[str, Option(help="A test-time adapter; see `anyshift list`.")] = "auto",
    pairs: options.AdapterSettings = None,
    batch_size: options.StreamBatch = 32,
    seed: options.StreamSeed = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.OverwriteRun = False,
) -> None:
    """Adapt a model to unlabelled images, and save it with a site for them."""
    import anyshift
    from anyshift.core.settings import parse_pairs

    anyshift.adapt(
        run,
        *images,
        out=out,
        shares=shares,
        site=site,
        adapt=adapt,
        adapter_settings=parse_pairs(pairs or []),
        batch_size=batch_size,
        seed=seed,
        device=device,
        strict=strict,
        overwrite=overwrite,
    )
