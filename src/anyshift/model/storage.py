"""The files of a saved model, which hold all that it needs to predict on another machine."""

from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshift.core.errors import UserError
from anyshift.core.files import read_json, write_json
from anyshift.core.settings import Settings, validate
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import BackboneSpec, batch_norms
from anyshift.encoders.backbones.zoo import rebuild_backbone
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.heads.rule import Rule
from anyshift.model.memory import read_memory
from anyshift.model.reference import read_reference

FORMAT = 1
CARD, WEIGHTS = "model.json", "model.safetensors"
REFERENCE, MEMORY = "reference.safetensors", "memory.safetensors"  # both are optional
RUN_RECORD = "run.json"  # written when training starts; the card is written when it ends
PLAN = "plan.json"  # likewise, by the planner


class Card(Settings):
    """The content of `model.json`."""

    format: int
    classes: tuple[str, ...]
    decoding: Decoding
    adapter: str
    architecture: str
    options: dict[str, Any]
    backbone: BackboneSpec
    batch_norm_eps: dict[str, float]  # rescaling changes them, and they are not tensors
    info: dict[str, Any]
    temperature: float = Field(1.0, gt=0, allow_inf_nan=False)
    rule: Rule | None = None


def write_model(folder: Path, classifier: Classifier, **fields: Any) -> None:
    """Save a classifier with the card's other `fields`. The card comes last, and marks it whole."""
    card = Card(
        format=FORMAT,
        architecture=classifier.name,
        options=classifier.options,
        backbone=classifier.backbone.spec,
        batch_norm_eps={name: layer.eps for name, layer in batch_norms(classifier).items()},
        **fields,
    )
    write_tensors(folder / WEIGHTS, classifier.state_dict(keep_vars=True))
    for name, part in {REFERENCE: classifier.reference, MEMORY: classifier.memory}.items():
        if part:
            part.save(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)  # an earlier model's
    write_json(folder / CARD, card.model_dump(mode="json", exclude=None if card.rule else {"rule"}))


def read_model(folder: Path, module: nn.Module | None) -> tuple[Classifier, Card]:
    """Rebuild a saved classifier. `module` supplies the code of a user's own network."""
    card = _read_card(folder)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), _Uninitialised():
        backbone = rebuild_backbone(card.backbone, module)
        classifier = ARCHITECTURES[card.architecture](backbone, len(card.classes), **card.options)
    try:
        read_tensors(folder / WEIGHTS, into=classifier)
        for name, layer in batch_norms(classifier).items():
            layer.eps = card.batch_norm_eps[name]
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{folder / WEIGHTS}: does not match {CARD}. {cause}") from error
    if (folder / REFERENCE).exists():
        classifier.reference = read_reference(folder / REFERENCE, classifier.head)
    if (folder / MEMORY).exists():
        classifier.memory = read_memory(folder / MEMORY, classifier.head)
    return classifier.eval(), card


class _Uninitialised(TorchFunctionMode):
    """Gives layers zeros in place of the random weights that loading is about to replace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.kaiming_uniform_:
            return nn.init.zeros_(kwargs["tensor"])
        return func(*args, **(kwargs or {}))


def check_format(path: Path, content: Any) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path}: not written by anyshift.")
    if version > FORMAT:
        raise UserError(f"{path}: format {version} is newer than this anyshift. Upgrade anyshift.")


def _read_card(folder: Path) -> Card:
    path = folder / CARD
    if not path.is_file():
        if (folder / RUN_RECORD).is_file() or (folder / PLAN).is_file():
            raise UserError(f"{folder}: training has not finished. Run the same command to resume.")
        cause = f"it has no {CARD}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder}: not a trained model; {cause}.")
    content = read_json(path)
    check_format(path, content)
    return validate(Card, content, str(path))
