"""The routes of the labelling page. They are private to it, and may change in any release."""

import threading
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, Field

from anyshift.core.errors import UserError
from anyshift.core.style import style_sheet
from anyshift.field.choose import FIRST_ROUND, ROUND
from anyshift.field.sheet import CHOSEN, RANDOM
from anyshift.labelling.pictures import Size, encoded, read_picture, source_examples
from anyshift.labelling.session import Answer, Session

LOOPBACK = ("127.0.0.1", "localhost", "::1")
READ_AHEAD = 3  # the next round is chosen once at most this many images are open
_FILES = ("page.html", "page.css", "page.js", "answers.js", "dom.js", "viewer.js")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Wish(BaseModel):
    version: str = ""  # of the state that the page has
    extend: bool = False  # beyond the goal, by one round
    screen: int = Field(0, ge=0, le=100)  # images that the page shows at once, in a grid


class Goal:
    """How many labels the sitting is to end with, and the rounds that lead there."""

    def __init__(self, session: Session, count: int, random: bool) -> None:
        self.session, self.random, self.exhausted = session, random, False
        self._lock = threading.Lock()  # two tabs must not each add a round
        # The same command resumes towards the same goal, and an updated model starts a new one.
        learnt, sampling = set(session.model.learnt.ids.tolist()), RANDOM if random else CHOSEN
        listed = session.listed().items()
        earlier = sum(key in learnt or x.sampling != sampling for key, x in listed if x.label)
        self.labels = max(earlier + count, sum(self._counts()))

    def extend(self, count: int) -> None:
        with self._lock:
            self.labels = max(self.labels, self._counts()[0] + count)

    def top_up(self, screen: int = 0) -> None:
        """List the next round, if the open images are about to run out or do not fill `screen`."""
        with self._lock:
            labelled, waiting = self._counts()
            count = (ROUND if labelled + waiting else FIRST_ROUND) * (waiting <= READ_AHEAD)
            count = min(max(count, screen - waiting), self.labels - labelled - waiting)
            if count > 0 and not self.exhausted:
                self.exhausted = len(self.session.add(count, self.random)) < count
                # A random round may hold nothing but copies of pictures that have their label.
                while not (self.exhausted or self._counts()[1]):
                    count *= 2
                    self.exhausted = len(self.session.add(count, self.random)) < count

    def _counts(self) -> tuple[int, int]:
        listed = self.session.listed().values()
        labelled = sum(bool(x.label) for x in listed)
        return labelled, len(listed) - labelled - sum(x.skipped for x in listed)


def create_app(session: Session, goal: Goal, next_command: Callable[[], str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(_only_this_page)
    examples, reading = source_examples(session.model), threading.Lock()

    @app.exception_handler(UserError)
    async def refuse(_: Request, error: UserError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    @app.post("/state")
    def state(wish: Wish) -> dict[str, Any]:
        """Return all that the page shows, or nothing if the page has that already."""
        if wish.extend:
            goal.extend(max(ROUND, wish.screen))
        goal.top_up(wish.screen)
        command = next_command()
        version = f"{session.sheet.version} {goal.labels} {goal.exhausted} {command}"
        if version == wish.version:
            return {}
        return {
            "version": version,
            "file": session.sheet.path.name,
            "rows": session.rows(),
            "classes": [
                {"name": name, "key": key, "examples": len(examples.get(name, ()))}
                | {"trained": name in session.model.classes}
                for name, key in session.classes().items()
            ],
            "marking": session.model.active_site.patches is not None,
            "region": session.model.decoding.region,
            "goal": goal.labels,
            "exhausted": goal.exhausted,
            "next": command,
        }

    @app.post("/answer")
    def answer(given: Answer | list[Answer]) -> dict[str, list[str]]:
        refused = session.answer(given if isinstance(given, list) else [given])
        return {"refused": list(map(str, refused))}

    @app.get("/picture/{image}")
    def picture(image: int, size: Size = "screen") -> Response:
        return _picture_response(session.picture(image, size), size, "private, max-age=3600")

    @app.get("/example/{number}")
    def example(number: int, name: str, size: Size = "screen") -> Response:
        if not 0 <= number < len(examples.get(name, ())):
            raise HTTPException(404, "The source has no such example.")
        with reading:
            original = read_picture(examples[name], number, size)
        return _picture_response(original, size, "no-cache")

    @app.get("/style.css")
    def style() -> Response:
        return Response(style_sheet(), media_type="text/css")

    @app.get("/{name:path}")
    def page(name: str) -> Response:
        if (name := name or _FILES[0]) not in _FILES:
            raise HTTPException(404)
        content = files(__package__).joinpath(name).read_bytes()
        return Response(content, media_type=_TYPES[name.partition(".")[2]])

    return app


def _picture_response(picture: Image.Image, size: Size, caching: str) -> Response:
    content, kind = encoded(picture, size)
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
