"""The routes of the labelling page. They are private to it, and may change in any release."""

import threading
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel

from anyshift.core.errors import UserError
from anyshift.field.choose import FIRST_ROUND, ROUND
from anyshift.labelling.pictures import encoded, source_examples
from anyshift.labelling.session import Session

LOOPBACK = ("127.0.0.1", "localhost", "::1")
READ_AHEAD = 3  # the next round is chosen once at most this many images are open
_FILES = {"": "page.html", "page.css": "page.css", "page.js": "page.js"}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Answer(BaseModel):
    id: int
    label: str = ""
    skipped: bool = False


class Wish(BaseModel):
    extend: bool = False  # beyond the goal, by one round


class Goal:
    """How many labels the sitting is to end with, and the rounds that lead there."""

    def __init__(self, session: Session, count: int, random: bool) -> None:
        self.session, self.random, self.exhausted = session, random, False
        self._lock = threading.Lock()  # two tabs must not each add a round
        labelled, waiting = self._counts()
        # The next multiple of `count`, so that the same command resumes towards the same goal.
        self.labels = max(count * (labelled // count + 1), labelled + waiting)

    def top_up(self) -> None:
        """List the next round, if the open images are about to run out."""
        with self._lock:
            labelled, waiting = self._counts()
            missing = self.labels - labelled - waiting
            if missing > 0 and waiting <= READ_AHEAD and not self.exhausted:
                count = min(missing, ROUND if labelled + waiting else FIRST_ROUND)
                self.exhausted = len(self.session.add(count, self.random)) < count
                # A random round may hold nothing but copies of pictures that have their label.
                while not (self.exhausted or self._counts()[1]):
                    count *= 2
                    self.exhausted = len(self.session.add(count, self.random)) < count

    def _counts(self) -> tuple[int, int]:
        rows = self.session.rows()
        labelled = sum(bool(row["label"]) for row in rows)
        return labelled, len(rows) - labelled - sum(row["skipped"] for row in rows)


def create_app(session: Session, goal: Goal, next_command: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(_only_this_page)
    examples = source_examples(session.model)

    @app.exception_handler(UserError)
    async def refuse(_: Request, error: UserError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    @app.post("/state")
    def state(wish: Wish) -> dict[str, Any]:
        goal.labels += ROUND * wish.extend
        goal.top_up()
        return {
            "file": session.sheet.path.name,
            "classes": [
                {"name": x, "examples": len(examples.get(x, ()))} for x in session.classes()
            ],
            "rows": session.rows(),
            "goal": goal.labels,
            "exhausted": goal.exhausted,
            "readAhead": READ_AHEAD,
            "next": next_command,
        }

    @app.post("/answer")
    def answer(given: Answer) -> dict[str, str]:
        return {"label": session.answer(given.id, given.label, given.skipped)}

    @app.get("/picture/{image}")
    def picture(image: int) -> Response:
        if (found := session.picture(image)) is None:
            raise HTTPException(404, "The label file lists no such image.")
        return _picture_response(found, "private, max-age=3600")

    @app.get("/example/{number}")
    def example(number: int, name: str) -> Response:
        if not 0 <= number < len(examples.get(name, ())):
            raise HTTPException(404, "The source has no such example.")
        return _picture_response(Image.fromarray(examples[name].pixels(number)[0]), "no-cache")

    @app.get("/{name:path}")
    def page(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        content = files(__package__).joinpath(_FILES[name]).read_bytes()
        return Response(content, media_type=_TYPES[_FILES[name].partition(".")[2]])

    return app


def _picture_response(picture: Image.Image, caching: str) -> Response:
    content, kind = encoded(picture)
    return Response(content, media_type=kind, headers={"Cache-Control": caching})


async def _only_this_page(
    request: Request, answer: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Refuse what another site's page sends, even under a host name that it points at loopback."""
    headers, own = request.headers, f"http://{request.headers.get('host')}"
    opening = request.url.path == "/" and headers.get("sec-fetch-mode") == "navigate"
    ours = opening or headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    typed = request.method == "GET" or headers.get("content-type") == "application/json"
    if not (
        request.url.hostname in LOOPBACK and headers.get("origin", own) == own and ours and typed
    ):
        return JSONResponse({"detail": "Only the labelling page may use this server."}, 403)
    response = await answer(request)
    response.headers.update(_HEADERS)
    return response
