"""Which frozen encoders the default uses: those within reach and within the budget."""

import logging
from collections.abc import Sequence

import torch

from anyshift.auto import budget
from anyshift.auto.constants import PLANNER
from anyshift.auto.request import Request
from anyshift.core.errors import UserError
from anyshift.core.hub_errors import is_temporary
from anyshift.encoders.backbones import hub, zoo
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.text import fetch_text_files

log = logging.getLogger(__name__)


def input_size(request: Request) -> int:
    """Return the size of image that the encoders take, without loading their weights."""
    if "backbone" in request.values:
        return zoo.describe(request.settings.backbone, request.settings.size).size
    errors = []
    for name in PLANNER.encoders:
        try:
            return zoo.describe(name).size
        except hub.Unavailable as error:
            errors.append(error)
    raise _out_of_reach(errors[0])


def open_encoders(request: Request, *, last_only: bool = False) -> list[Backbone]:
    """Open the user's backbone, or else each default encoder that can be had, the largest first.

    With `last_only`, the smallest suffices.
    The time that this takes is left out of the budget, since it may be that of a download.
    """
    before, encoders, errors = budget.now(), [], {}
    if "backbone" in request.values:
        encoders.append(_open(request, request.settings.backbone, request.settings.size))
    for name in () if encoders else PLANNER.encoders[:: -1 if last_only else 1]:
        if last_only and encoders:
            break
        try:
            hub.fetch(name, hub.CONFIG)
            hub.fetch(name, hub.WEIGHTS)
            fetch_text_files(name)
            encoders.append(_open(request, name, None))
        except hub.Unavailable as error:
            if is_temporary(error):
                raise UserError(
                    f"{str(error).splitlines()[0]}\nRun the command again later. To train a weaker "
                    "model with the encoders that are on disk, set HF_HUB_OFFLINE=1."
                ) from error
            errors[name] = error
    if not encoders:
        raise _out_of_reach(next(iter(errors.values())))
    for name, failure in errors.items():
        cause = str(failure).splitlines()[0]
        log.warning(f"{cause}\nGoing on without it, which may cost a lot of accuracy.")
        request.reasons.append(f"{name} was neither on this machine nor within reach.")
    request.started += budget.now() - before
    return encoders


def within_budget(
    request: Request, encoders: Sequence[Backbone], wanted: int, fewest: int
) -> tuple[list[Backbone], float]:
    """Return the encoders, and the share of `wanted` images that the budget lets them embed.

    Images are given up first, down to `fewest`, and then the costliest encoder.
    """
    kept, seconds = list(encoders), [budget.seconds_each(x, request.device) for x in encoders]
    available = PLANNER.embedding_share * max(request.seconds - request.spent, 0)
    while len(kept) > 1 and available / sum(seconds) < min(fewest, wanted):
        request.say(f"To keep the budget, gave up {kept.pop(0).spec.title}.")
        seconds.pop(0)
    return kept, min(available / sum(seconds) / wanted, 1)


def describe(encoders: Sequence[Backbone]) -> str:
    return f"{' and '.join(x.spec.title for x in encoders)} at {encoders[0].spec.size} px"


def _open(request: Request, name: str, size: int | None) -> Backbone:
    settings = request.settings
    with torch.random.fork_rng(devices=[]):
        encoder = zoo.create_backbone(
            name, size, settings.weights, int8=settings.precision == "int8"
        )
    encoder.freeze_all()
    return encoder.eval()


def _out_of_reach(error: Exception) -> UserError:
    return UserError(
        f"No pretrained encoder is on this machine or within reach. {str(error).splitlines()[0]}\n"
        "Connect once to download it, or train another network with --method camera."
    )
