"""Which frozen encoders the default uses: those within reach, the budget and `--min-speed`."""

import logging
from collections.abc import Iterator, Sequence

import torch

from anyshift.auto.budget import gigaflops, seconds_for
from anyshift.auto.constants import PLANNER
from anyshift.auto.request import Request
from anyshift.core.errors import UserError
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.zoo import SCRATCH, create_backbone
from anyshift.encoders.devices import place
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.encoders.text import fetch_text_files

log = logging.getLogger(__name__)

OPENING_IMAGES = 40  # opening and saving an encoder take about as long as it does on so many


def open_encoders(request: Request) -> list[Backbone]:
    """Open the user's backbone, or else each default encoder that can be had, the largest first."""
    s, plan, clock = request.overrides.settings, request.plan, request.clock
    if s.weights == SCRATCH:
        return []
    if "backbone" in request.overrides.frozen:
        with clock.stopped():
            return [_open(request, s.backbone, s.size)]
    encoders = []
    for name, cost in PLANNER.encoders:
        last = name == PLANNER.encoders[-1][0]
        if (
            clock.limited
            and not last
            and cost * OPENING_IMAGES / gigaflops(request.device) > clock.left / 2
        ):
            plan.say(f"To keep the budget, gave up {name}.")
            continue
        try:
            with clock.stopped():
                hub.fetch(name, hub.CONFIG)
                hub.fetch(name, hub.WEIGHTS)
                fetch_text_files(name)
            encoders.append(_open(request, name, None))
        except hub.Unavailable as error:
            cause = str(error).splitlines()[0]
            log.warning(f"{cause}\nGoing on without it, which may cost a lot of accuracy.")
            plan.reasons.append(f"{name} was neither on this machine nor within reach.")
    return encoders


def fast_enough(request: Request, encoders: Sequence[Backbone], speed: float) -> list[Backbone]:
    """Return the first of ever cheaper choices that classifies `speed` images a second here."""
    seconds: dict[Backbone, float] = {}
    fastest = 0.0
    for choice in _choices(request, encoders):
        seconds |= {x: _seconds_each(x) for x in choice if x not in seconds}
        rate = 1 / sum(seconds[encoder] for encoder in choice) / PLANNER.speed_headroom
        if rate >= speed:
            request.plan.say(
                f"{describe(choice)} classifies about {rate:.0f} images a second here."
            )
            return choice
        fastest = max(fastest, rate)
    raise UserError(
        f"No encoder reaches {speed:g} images a second on {request.device}; the fastest does about "
        f"{fastest:.0f}. Lower --min-speed, or make a small network with `anyshift distill`."
    )


def describe(encoders: Sequence[Backbone]) -> str:
    return f"{' and '.join(x.spec.name for x in encoders)} at {encoders[0].spec.size} px"


def _choices(request: Request, encoders: Sequence[Backbone]) -> Iterator[list[Backbone]]:
    yield list(encoders)
    yield from ([encoder] for encoder in encoders)
    spec = encoders[-1].spec
    for size in PLANNER.smaller_sizes:
        if spec.config.get("patch", 1) * 2 <= size < spec.size:
            yield [_open(request, spec.name, size - size % spec.config.get("patch", 1))]


def _open(request: Request, name: str, size: int | None) -> Backbone:
    int8 = request.overrides.frozen.get("precision") == "int8"
    with torch.random.fork_rng(devices=[]):
        encoder = create_backbone(name, size, request.overrides.settings.weights, int8=int8)
    encoder.freeze_all()
    return place(encoder, request.device).eval()


def _seconds_each(encoder: Backbone) -> float:
    count, size = 8 if encoder.mean.is_cpu else 32, encoder.spec.size
    x = torch.zeros(count, 3, size, size, device=encoder.mean.device)
    running = FrozenEncoder(encoder, cache=False)  # in int8, if that was asked for
    return seconds_for(lambda: running.encode(x)) / count
