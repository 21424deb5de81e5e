"""The training loop's own steps, to be taken one at a time and measured."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from anyshift.data import Decoding, load_images
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, create_backbone
from anyshift.encoders.devices import place
from anyshift.methods import Task
from anyshift.methods.learner import Learner
from anyshift.training.feed import Feed
from anyshift.training.loop import Loop
from anyshift.training.run_folder import RunFolder
from anyshift.training.settings import parse_settings, resolve
from anyshift.training.team import Team

CLASSES = 7


def new_loop(photos: Path, size: int, device: torch.device, settings: dict[str, Any]) -> Loop:
    """ResNet-18 on the PACS photos, halfway through a run, so that every phase is under way."""
    images = load_images(photos, Decoding(size=size))
    backbone = create_backbone(DEFAULT_BACKBONE, size)
    resolved = resolve(parse_settings(settings | {"epochs": 20}), backbone, len(images))
    labels = torch.tensor(images.labels)
    images = images.replace(columns={"group": (np.arange(len(images)) % 2).astype(str)})
    groups = torch.arange(len(images)) % 2
    task = Task(CLASSES, labels, lambda: create_backbone(DEFAULT_BACKBONE, size), groups)
    learner = place(Learner(resolved.method, backbone, task, resolved.components), device).train()
    feed = Feed(images, resolved, backbone)
    loop = Loop(learner, feed, images, resolved, RunFolder(Path("unused")), Team(), float("inf"))
    loop.state.epoch, loop.state.step = 10, 240
    return loop


def take_steps(loop: Loop, count: int) -> None:
    plan = loop.feed.plan(loop.state.step)
    for position in range(count):
        loop.state.position = position
        loop.step(plan)
        loop.state.step += 1
    loop.read_terms()


def convolution_flops(photos: Path, size: int, settings: dict[str, Any]) -> int:
    """Of one step, as if every convolution were computed directly. Nothing is computed."""
    loop = new_loop(photos, size, torch.device("meta"), settings)
    with FlopCounterMode(display=False) as counter:
        loop.step(loop.feed.plan(0))
    counts = counter.get_flop_counts()["Global"]
    return sum(flops for operation, flops in counts.items() if "convolution" in str(operation))
