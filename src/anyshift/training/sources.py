"""Finding a model's training images again."""

from os import PathLike
from pathlib import Path
from typing import Any

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, load_images, split_validation
from anyshift.models.bundle import Model


def source_paths(data: Any) -> list[str]:
    """Where `data` lies on this machine; empty unless all of it is files or folders."""
    sources = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(source, str | PathLike) and Path(source).exists() for source in sources):
        return [str(Path(source).absolute()) for source in sources]
    return []


def training_split(model: Model) -> tuple[ImageSet, ImageSet] | None:
    """The model's training and validation images; None if they have moved or changed."""
    data = model.info.get("data", {})
    if not (paths := source_paths(data.get("sources", []))):
        return None
    try:
        images = load_images(paths[0] if len(paths) == 1 else paths, model.decoding, role="train")
    except UserError:
        return None
    if images.fingerprint != data["fingerprint"]:
        return None
    settings = model.info["settings"]
    split = split_validation(images, settings["validation"], settings["seed"])
    return split if split[1].fingerprint == data["validation_fingerprint"] else None
