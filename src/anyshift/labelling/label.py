"""`anyshift.label`: choosing field images to label, and serving the page that labels them."""

import logging
import os
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from os import PathLike
from socket import socket
from typing import Any

from anyshift.core.errors import UserError
from anyshift.core.logs import each_message_once
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.field.sheet import Sheet
from anyshift.labelling.next_command import next_command
from anyshift.labelling.session import Session
from anyshift.model.model import Run, open_model
from anyshift.serving.sockets import bind

log = logging.getLogger(__name__)


def label(
    run: Run,
    *images: Any,
    labels: str | PathLike[str],
    site: str | None = None,
    count: int = 50,
    page: bool = True,
    random: bool = False,
    port: int = 0,
    map: ClassMap = None,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
) -> list[str]:
    """Choose the field images whose labels will help most, and serve a page to label them on.

    Typical and diverse images come first, and then uncertain and novel ones. Once the answers
    show that a class is rare, most are the images likeliest to be that class. The page is served
    on this machine alone, until it is interrupted, and saves every answer at once.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        The field, as for `predict`. Any labels that its images carry are ignored.
    site
        The site that answers. By default, it is the one that was written last.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    labels
        A CSV file with the columns `path` and `label`. If it exists, it is continued, and no
        other cell of it changes.
    count
        How many rows to add or, on the page, how many labels to aim for. These include the
        ones that earlier sittings asked for, unless the model has learnt them.
    page
        Whether to serve the page. Without it, the new rows are left blank.
    random
        Whether to draw at random instead, as `estimate` and `calibrate` need.
    port
        The page's port. 0 takes any free one.
    map
        As for `evaluate`.
    seed
        The seed of the choice.

    Returns
    -------
    list of str
        The files that were added to `labels`.

    Examples
    --------
    >>> anyshift.label("model", "field", labels="labels.csv", count=2, page=False)
    ['/data/field/0193.jpg', '/data/field/0027.jpg']
    """
    if count < 1:
        raise UserError(f"Ask for at least 1 image, not {count}.")
    sheet, names = Sheet(labels), read_class_map(map)
    with bind("127.0.0.1", port) if page else nullcontext() as listener:
        with each_message_once():
            session = Session(open_model(run, site), images, sheet, names, seed, device, strict)
        before = len(sheet)
        if listener:
            command = partial(next_command, run, images, session, site, random)
            _serve(listener, session, count, random, command)
        elif len(session.add(count, random)) < count:
            log.warning(
                f"Found only {len(sheet) - before} of {count} images. The others are listed "
                "already, were learnt from, or are copies of those."
            )
        return sheet.column("path")[before:]


def _serve(
    listener: socket, session: Session, count: int, random: bool, command: Callable[[], str]
) -> None:
    import uvicorn

    from anyshift.labelling.app import Goal, create_app

    goal = Goal(session, count, random)
    goal.top_up()
    config = uvicorn.Config(create_app(session, goal, command), log_config=None, access_log=False)
    listener.listen()
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    log.info(f"Label on {address}\nEach answer is saved in {session.sheet.path}. Ctrl+C stops.")
    # Without a display, Python would start a text browser in this terminal.
    if sys.stderr.isatty() and (sys.platform != "linux" or "DISPLAY" in os.environ):
        webbrowser.open(address)
    server = uvicorn.Server(config)
    # On a thread of its own, since a notebook's thread already runs an event loop.
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with suppress(KeyboardInterrupt):
            while thread.is_alive():
                thread.join(0.5)
    finally:
        server.should_exit = True
        thread.join(5)
    labelled = sum(bool(x.label) for x in session.listed().values())
    log.info(f"{labelled} images are labelled. Next: {command()}")
