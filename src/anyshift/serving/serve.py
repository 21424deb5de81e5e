"""Running the HTTP server."""

import ipaddress
import logging
import re
import socket
from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import uvicorn

from anyshift.core.errors import UserError, import_extra
from anyshift.core.logs import each_message_once
from anyshift.core.settings import validate
from anyshift.model.model import Run, open_model
from anyshift.model.shares import Shares
from anyshift.serving.records import Collection, PredictionLog, Records
from anyshift.serving.schema import Limits
from anyshift.serving.sockets import bind
from anyshift.serving.streams import Streams

logger = logging.getLogger(__name__)

GRACE_SECONDS = 30  # for the requests under way when the server is told to stop


def serve(
    run: Run,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    adapter_settings: Mapping[str, Any] | None = None,
    min_confidence: float | None = None,
    max_novelty: float | None = None,
    log: str | PathLike[str] | None = None,
    collect: str | PathLike[str] | None = None,
    state: str | PathLike[str] | None = None,
    device: str = "auto",
    **limits: float,
) -> None:
    """Answer HTTP requests until interrupted. This needs the `serve` extra.

    Parameters
    ----------
    run
        A model, or its folder.
    adapt
        A test-time adapter, with which each named stream adapts on its own.
    shares
        Each class's share of the images, as for `anyshift.predict`.
    adapter_settings
        The adapter's settings.
    min_confidence
        An answer is withheld below this calibrated confidence.
    max_novelty
        An answer is withheld above this novelty.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    site
        The site that answers a request without `?site=`. All of the model's sites are served.
    host
        The address to listen on.
    port
        The port to listen on, or 0 for any free one.
    token
        A secret that clients must send as a bearer token.
    log
        A `.jsonl` file, to which a line is added for each image.
    collect
        A folder for the images that are novel or abstained on, which `label` takes as it is.
    state
        A folder in which streams are kept, so that they go on after a restart.
    **limits
        `max_body_mb`, `max_images`, `max_pending`, `max_streams`, `max_stream_mb` and
        `max_collect_mb`.

    Examples
    --------
    >>> anyshift.serve("model", port=8000, max_streams=8)
    """
    for module in ("python_multipart", "prometheus_client", "fastapi_offline"):
        import_extra(module, "serve", "Serving")
    from anyshift.serving.app import create_app

    checked = validate(Limits, limits)
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise UserError(
            "The token (--token or ANYSHIFT_TOKEN) must be printable ASCII without spaces, "
            "and not empty."
        )
    with bind(host, port) as listener:
        model = open_model(run, site)
        records = Records(
            PredictionLog(Path(log).expanduser()) if log else None,
            Collection(Path(collect).expanduser(), checked.max_collect_mb) if collect else None,
        )
        kept = Path(state).expanduser() if state else None
        with each_message_once():  # and not once for each site
            streams = Streams(
                *(model, adapt, adapter_settings, device, checked, kept),
                shares=shares,
                min_confidence=min_confidence,
                max_novelty=max_novelty,
            )
        with closing(streams):
            config = uvicorn.Config(
                create_app(streams, token, records),
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=GRACE_SECONDS,
            )
            listener.listen()
            _announce(listener, streams, token)
            uvicorn.Server(config).run([listener])


def _announce(listener: socket.socket, streams: Streams, token: str | None) -> None:
    host, port = listener.getsockname()[:2]
    if token is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach this machine can use the server. Set ANYSHIFT_TOKEN.")
    if streams.adapter != "none":
        logger.info("Only a request that names a ?stream= is adapted.")
    if len(streams.sites) > 1:
        sites = ", ".join(streams.sites)
        logger.info(f"Sites: {sites}. Without ?site=, '{streams.model.site}' answers.")
    logger.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
