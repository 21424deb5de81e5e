import os
from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options


def serve(
    run: options.Run,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(help="A secret that clients must send. [default: $ANYSHIFT_TOKEN]")
    ] = None,
    site: options.Site = None,
    adapt: options.Adapt = None,
    shares: options.Shares = None,
    pairs: options.AdapterSettings = None,
    min_confidence: options.MinConfidence = None,
    max_novelty: options.MaxNovelty = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Add a line for each image.")
    ] = None,
    collect: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep novel and abstained images, to label.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep streams across restarts.")
    ] = None,
    device: options.Device = "auto",
    max_body_mb: Annotated[float, typer.Option(help="The largest request.")] = 32,
    max_images: Annotated[int, typer.Option(min=1, help="Files in one request.")] = 128,
    max_pending: Annotated[int, typer.Option(min=1, help="Requests at once; more get 503.")] = 64,
    max_streams: Annotated[int, typer.Option(min=1, help="Streams at once.")] = 64,
    max_stream_mb: Annotated[float, typer.Option(help="The largest state of a stream.")] = 64,
    max_collect_mb: Annotated[float, typer.Option(help="The most that --collect keeps.")] = 500,
) -> None:
    """Answer over HTTP, for all of the model's sites."""
    import anyshift
    from anyshift.core.settings import parse_pairs

    anyshift.serve(
        run,
        host=host,
        port=port,
        # Typer would take an empty variable for none, and so start an open server.
        token=os.environ.get("ANYSHIFT_TOKEN") if token is None else token,
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=parse_pairs(pairs or []),
        min_confidence=min_confidence,
        max_novelty=max_novelty,
        log=log,
        collect=collect,
        state=state,
        device=device,
        max_body_mb=max_body_mb,
        max_images=max_images,
        max_pending=max_pending,
        max_streams=max_streams,
        max_stream_mb=max_stream_mb,
        max_collect_mb=max_collect_mb,
    )
