"""The HTTP routes."""

import io
import re
import secrets
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from PIL import Image
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from anyshift.core.errors import suggest
from anyshift.core.style import style_sheet
from anyshift.model.site import NotFinite
from anyshift.serving.metrics import Metrics, Observed
from anyshift.serving.queue import RequestQueue
from anyshift.serving.records import NOVEL, Records
from anyshift.serving.schema import STREAM_NAME, Answers, ModelInfo, Problem, Refusal, StreamStatus
from anyshift.serving.streams import Streams

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:"}
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"images": {"type": "array", "items": _FILE}}}
# Described by hand, since FastAPI would read a declared body before any limit could refuse it.
_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": _FORM}, "image/*": {"schema": _FILE}},
}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning}
    for status, meaning in {
        400: "No file, a damaged form, a bad stream name, or an unknown query parameter.",
        404: "The model has no such site.",
        408: "The body arrived too slowly.",
        409: "The stream is full.",
        413: "The body is too large, or holds too many files.",
        415: "No file is a readable image.",
        503: "Too many requests or streams.",
        507: "The stream could not be saved.",
    }.items()
}

SiteName = Annotated[str | None, Query(description="One of the sites that /model lists.")]


def create_app(
    streams: Streams, token: str | None = None, records: Records | None = None
) -> ASGIApp:
    app = FastAPIOffline(title="anyshift", version=version("anyshift"), redoc_url=None)
    queue = RequestQueue(streams, Metrics(streams), records or Records())

    @app.exception_handler(Refusal)
    async def refuse(_: Request, error: Refusal) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, error.status, _HEADERS.get(error.status))

    @app.exception_handler(NotFinite)
    async def fail(_: Request, error: NotFinite) -> JSONResponse:
        return JSONResponse({"detail": f"{error} If this is a stream, reset it."}, 500)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers at once, even under load, and needs no token."""
        return {"status": "ok"}

    guards = [Depends(_same_site)] + ([] if token is None else [Depends(_bearer(token))])
    guards.append(Depends(_known_parameters))
    app.include_router(_page(), include_in_schema=False)
    app.include_router(_routes(queue), dependencies=guards)
    return Observed(app, queue.metrics)  # outermost, so that it also sees a crash's response


def _page() -> APIRouter:
    """Return the routes of the page's own files, which say nothing about the model."""
    router, folder = APIRouter(), files(__package__)
    html, css, js = (folder.joinpath(f"page.{x}").read_text("utf-8") for x in ("html", "css", "js"))

    def add(path: str, text: str, kind: str) -> None:
        router.add_api_route(path, lambda: Response(text, 200, _PAGE_HEADERS, kind))

    add("/", html.replace("$novel", str(NOVEL)), "text/html")
    add("/page.css", style_sheet() + css, "text/css")
    add("/page.js", js, "text/javascript")
    return router


def _routes(queue: RequestQueue) -> APIRouter:
    router, streams = APIRouter(), queue.streams

    @router.get("/model")
    async def model(site: SiteName = None) -> ModelInfo:
        served = streams.site(site).model
        return ModelInfo(
            fingerprint=streams.fingerprints[served.site],
            site=served.site,
            sites=list(served.sites),
            classes=list(served.classes),
            backbone=served.classifier.backbone.spec.name,
            architecture=served.classifier.name,
            decoding=served.decoding,
            temperature=served.temperature,
            adapter=streams.adapter,
            rule=served.rule,
            limits=streams.limits,
            anyshift=version("anyshift"),
        )

    @router.post("/predict", openapi_extra={"requestBody": _BODY}, responses=_REFUSALS)
    async def predict(
        request: Request,
        stream: Annotated[
            str | None, Query(description="The stream that these images join.")
        ] = None,
        site: SiteName = None,
    ) -> Answers:
        """Label one picture, sent as the body, or several, sent as multipart files."""
        if stream is not None and not re.fullmatch(STREAM_NAME, stream):
            raise Refusal(
                400, "A stream's name is 1 to 64 letters, digits or _, with . : - after the first."
            )
        return await queue.predict(request, stream, site)

    @router.post("/thumbnail", include_in_schema=False)
    async def thumbnail(request: Request) -> Response:
        """Give the page a picture that a browser cannot show, such as a TIFF."""
        pixels, (width, height) = await queue.thumbnail(request)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        return Response(
            file.getvalue(), 200, {"X-Original-Size": f"{width}x{height}"}, "image/jpeg"
        )

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Counters and gauges in Prometheus's text format."""
        return Response(generate_latest(queue.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/streams")
    async def list_streams(site: SiteName = None) -> list[StreamStatus]:
        """List the streams of one site or, without `site`, of all."""
        only = None if site is None else streams.site(site).name
        return [status for status in streams.statuses() if only in (None, status.site)]

    @router.get("/streams/{name}", responses={404: {"model": Problem}})
    async def show_stream(name: str, site: SiteName = None) -> StreamStatus:
        return streams.status(name, site)

    @router.delete("/streams/{name}", status_code=204)
    async def reset_stream(name: str, site: SiteName = None) -> None:
        """Forget all that the stream has seen. Its next image meets the model as trained."""
        await queue.reset(name, site)

    return router


async def _same_site(request: Request) -> None:
    # Any web page may post to loopback, and could spoil a stream. Browsers say when one does.
    if request.method != "GET" and request.headers.get("sec-fetch-site") == "cross-site":
        raise Refusal(403, "Pages of other sites may not use this server.")


async def _known_parameters(request: Request) -> None:
    """Refuse a query that would be ignored, such as a mistyped `?steam=` or `?sites=`."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            hint = suggest(name, known) if known else "This route takes none."
            raise Refusal(400, f"Unknown query parameter '{name[:64]}'. {hint}")
        if len(request.query_params.getlist(name)) > 1:
            raise Refusal(400, f"The query gives '{name}' more than once.")


def _bearer(token: str) -> Any:
    scheme = HTTPBearer(auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(scheme)]) -> None:
        if given is None or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            raise Refusal(401, "Send the server's token as 'Authorization: Bearer TOKEN'.")

    return check
