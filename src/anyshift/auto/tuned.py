"""The fine-tuned candidate: the largest network and size that can train for long enough."""

import math
from typing import Any

import numpy as np
import torch

from anyshift.auto.budget import seconds_for
from anyshift.auto.constants import PLANNER
from anyshift.auto.request import TUNED_METHOD, Request
from anyshift.auto.symmetry import symmetries
from anyshift.core.settings import merge
from anyshift.data import ImageSet
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, SCRATCH, create_backbone
from anyshift.encoders.devices import place

# The cheapest first.
LADDER = (
    (DEFAULT_BACKBONE, 64),
    (DEFAULT_BACKBONE, 112),
    (DEFAULT_BACKBONE, 160),
    ("resnet50.a1_in1k", 224),
)
GIGAFLOPS = {DEFAULT_BACKBONE: 3.6, "resnet50.a1_in1k": 8.2}  # for one image at 224 px
BATCH_SIZE = 32
MOST_EPOCHS, FEWEST_EPOCHS = 30, 6
FEWEST_STEPS = 300  # a small set gets more epochs
SHORTEST_EPOCH = 6 * BATCH_SIZE  # a shorter one costs as much, for its checkpoint
SHORT_OF_TIME = 10  # with fewer epochs than this, the lower stages are frozen to gain some
SLACK = 1.25  # augmentation, validation and checkpoints, on top of the network's own time
STARTING_STEPS = 15  # building and saving take about as long


def tuned_settings(request: Request, images: ImageSet) -> dict[str, Any]:
    """Return the settings of an ordinary run within the budget, or a fixed amount of work."""
    overrides, s = request.overrides, request.overrides.settings
    count = max(round(len(images) * (1 - s.validation)), 2)
    wanted = s.epochs or max(
        MOST_EPOCHS, math.ceil(FEWEST_STEPS * BATCH_SIZE / max(count, SHORTEST_EPOCH // 2))
    )

    def passes(backbone: str, size: int, freeze: int) -> float:
        """Return how many images can be trained on."""
        if not request.clock.limited:
            cost = GIGAFLOPS.get(backbone, max(GIGAFLOPS.values())) * (size / 224) ** 2
            return request.by_device(PLANNER.tuning_work) / cost
        rate = _rate(backbone, size, freeze, request.device) / SLACK
        return max(rate * request.clock.left - STARTING_STEPS * BATCH_SIZE, 0)

    rungs, epoch = _rungs(request, images), max(count, SHORTEST_EPOCH)
    (backbone, size), freeze = rungs[0], s.freeze
    afforded = passes(backbone, size, freeze)
    for larger in rungs[1:]:
        if afforded < 1.5 * wanted * epoch or (there := passes(*larger, freeze)) < wanted * epoch:
            break
        (backbone, size), afforded = larger, there
    if (
        afforded < SHORT_OF_TIME * count
        and s.weights != SCRATCH
        and "freeze" not in overrides.tuned
    ):
        freeze = 1 if backbone == DEFAULT_BACKBONE else 3 * _network(backbone, size).spec.staged
        afforded = passes(backbone, size, freeze)

    # Where time is short, fewer images are seen several times rather than all of them once.
    limit = max(int(afforded / (s.epochs or FEWEST_EPOCHS)), 8 * len(images.classes))
    mirror, turn = (False, False) if s.keep_orientation else symmetries(images, s.seed)
    chosen = {
        "method": TUNED_METHOD,
        "backbone": backbone,
        "size": size,
        "freeze": freeze,
        "epochs": int(np.clip(afforded / max(min(limit, count), SHORTEST_EPOCH), 1, wanted)),
        "limit": limit if limit < count else None,
        "validation_limit": max(limit // 8, 200) if limit < count else None,
        "batch_size": BATCH_SIZE,
        "schedule": "cosine",
        "select": "last",
        "balance": True,
        "standardise": not s.keep_colour,
        "augment": {"crop": 1, "flip": mirror, "jitter": 0, "hue": 0, "grayscale": 0},
        "camera": {"turn": 180} if turn else {},
    }
    return merge(chosen, overrides.tuned)


def describe_tuning(settings: dict[str, Any]) -> str:
    s = settings
    layers = f"above stage {s['freeze']}" if s["freeze"] else "in all its layers"
    images = f" on {s['limit']} images" if s["limit"] else ""
    turned = ", at any angle" if s["camera"].get("turn") == 180 else ""
    return (
        f"Fine-tuning {s['backbone']} {layers} at {s['size']} px for {s['epochs']} epochs{images}, "
        f"seen as through other cameras{turned}."
    )


def _rungs(request: Request, images: ImageSet) -> list[tuple[str, int]]:
    own, s = request.overrides.tuned, request.overrides.settings
    native = np.median(np.maximum(images.records["width"], images.records["height"]))
    rungs = [LADDER[0], *(rung for rung in LADDER[1:] if rung[1] <= 1.5 * native)]
    chosen = [(s.backbone if "backbone" in own else name, s.size or size) for name, size in rungs]
    return list(dict.fromkeys(chosen))


def _network(name: str, size: int) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        return create_backbone(name, size, SCRATCH)


def _rate(name: str, size: int, freeze: int, device: torch.device) -> float:
    """Images a second through a training step."""
    network = place(_network(name, size), device)
    network.freeze(freeze if network.spec.staged else 0)
    count = BATCH_SIZE if device.type != "cpu" or size <= 112 else BATCH_SIZE // 4
    x = torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))
    x = x.to(device, memory_format=torch.channels_last)
    weights = [p for p in network.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=0, momentum=0.9) if weights else None

    def step() -> torch.Tensor:
        loss = network(x).square().mean()
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss

    with torch.enable_grad():
        # However fast the device, an image must also be read.
        return 1 / (seconds_for(step) / count + 0.0005 * (size / 224) ** 2)
