"""Epoch metrics for TensorBoard."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyshift.core.errors import import_extra
from anyshift.core.settings import flatten


def tensorboard_logger(run: Path) -> Callable[[dict[str, Any]], None]:
    """A function that writes a line of metrics under `run/tensorboard`."""
    module = import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")

    def write(line: dict[str, Any]) -> None:
        with module.SummaryWriter(run / "tensorboard") as writer:
            for key, value in flatten(line).items():
                writer.add_scalar(key.replace(".", "/"), value, line["step"])

    return write
