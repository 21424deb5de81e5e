"""The files of a saved model, which hold all that it needs to predict on another machine.

| File | Holds |
|---|---|
| `model.json` | the architecture, the training record, and each site's settings and history |
| `model.safetensors` | the network as trained, each site's own tensors, and the learnt ids |
| `reference.safetensors` | the source's remembered rows, which the sites share; optional |
| `memory.safetensors` | each site's remembered field rows; optional |
| `patches.safetensors` | the patches from which an update fits a patch head again; optional |
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyshift.core.errors import UserError
from anyshift.core.files import read_json, write_json
from anyshift.core.settings import Settings, validate
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.architectures.tiled import Tiled
from anyshift.encoders.backbones.base import BackboneSpec, batch_norms
from anyshift.encoders.backbones.wrapped import check_rebuilt, checked_spec
from anyshift.encoders.backbones.zoo import rebuild_backbone
from anyshift.encoders.tensors import read_tensors, write_tensors
from anyshift.heads.bags import packed, unpacked
from anyshift.heads.head import Head
from anyshift.heads.patches import PatchHead
from anyshift.heads.rule import Rule
from anyshift.model import migrations
from anyshift.model.foreign import refuse_foreign
from anyshift.model.history import History
from anyshift.model.private_paths import find_paths, hide_paths
from anyshift.model.rows import Learnt, Rows
from anyshift.model.site import SOURCE, Site
from anyshift.model.tiled import RememberedPatches

if TYPE_CHECKING:
    from anyshift.model.model import Model

FORMAT = 2
CARD, WEIGHTS = "model.json", "model.safetensors"
REFERENCE, MEMORY = "reference.safetensors", "memory.safetensors"
PATCHES = "patches.safetensors"
MODEL_FILES = (CARD, WEIGHTS, REFERENCE, MEMORY, PATCHES)
RUN_RECORD = "run.json"  # written when training starts; the card is written when it ends
PLAN = "plan.json"  # likewise, by the default method

Tensors = dict[str, Tensor]

_OPTIONAL = "Copy it again, or delete it: the model predicts without it."


class SiteCard(Settings):
    classes: tuple[str, ...]
    temperature: float = Field(gt=0)
    rule: Rule | None
    float32: bool
    history: History


class Card(Settings):
    """The content of `model.json`."""

    format: int
    site: str
    sites: dict[str, SiteCard]
    decoding: Decoding
    adapter: str
    architecture: str
    outputs: int  # of the network's own head
    options: dict[str, Any]
    backbone: BackboneSpec
    batch_norm_eps: dict[str, float]  # rescaling changes them, and they are not tensors
    info: dict[str, Any]


def write_model(folder: Path, model: "Model") -> None:
    """Save a model. The card comes last, and marks it whole."""
    network = model.network
    card = Card(
        format=FORMAT,
        site=model.site,
        sites={
            name: SiteCard(**{key: getattr(site, key) for key in SiteCard.model_fields})
            for name, site in model.sites.items()
        },
        decoding=model.decoding,
        adapter=model.adapter,
        architecture=network.name,
        outputs=network.head.out_features,
        options=network.options,
        backbone=checked_spec(network.backbone),
        batch_norm_eps={name: layer.eps for name, layer in batch_norms(network).items()},
        info=dict(model.record),
    )
    for name, tensors in _files(model).items():
        if tensors:
            write_tensors(folder / name, tensors)
        else:
            (folder / name).unlink(missing_ok=True)  # an earlier model's
    write_json(folder / CARD, hide_paths(card.model_dump(mode="json")))


def _files(model: "Model") -> dict[str, Tensors]:
    files = {WEIGHTS: model.network.state_dict(keep_vars=True), REFERENCE: {}, MEMORY: {}}
    files[PATCHES] = {}
    files[WEIGHTS] |= _under("trained_on", vars(model.trained_on))
    for name, site in model.sites.items():
        files[WEIGHTS] |= _under(f"sites/{name}/learnt", vars(site.learnt))
        files[WEIGHTS] |= _under(f"sites/{name}/overrides", site.overrides)
        for part, head in {"head": site.head, "prior": site.prior}.items():
            if head and name != SOURCE:  # that site's head is the network's own
                files[WEIGHTS] |= _under(f"sites/{name}/{part}", vars(head))
        if site.patches:
            files[WEIGHTS] |= _under(f"sites/{name}/patches", vars(site.patches))
        if (kept := site.remembered_patches).source:
            files[PATCHES] |= _under("source", packed(kept.source) | {"labels": kept.labels})
        if kept.field:
            tensors = packed(list(kept.field.values())) | {"ids": torch.tensor(list(kept.field))}
            files[PATCHES] |= _under(f"sites/{name}", tensors)
        if len(site.field):
            files[MEMORY] |= _under(name, vars(site.field))
        if len(site.source):
            files[REFERENCE] |= vars(site.source)
        if site.source_logits is not None:
            files[REFERENCE][f"logits/{name}"] = site.source_logits
    return files


def read_model(folder: Path, module: nn.Module | None) -> dict[str, Any]:
    """Return the fields of a saved `Model`. `module` supplies the code of a user's own network."""
    card = read_card(folder)
    network, tensors = _read_network(folder, card, module)
    files = {name: _read_optional(folder / name) for name in (REFERENCE, MEMORY)}
    if card.format < FORMAT:
        upgraded = migrations.upgrade_tensors(card.site, network, files[REFERENCE], files[MEMORY])
        files = dict(zip((WEIGHTS, REFERENCE, MEMORY), upgraded, strict=True))
    else:
        files[WEIGHTS] = tensors
    files[PATCHES] = _read_optional(folder / PATCHES)
    try:
        sites = {name: _site(folder, name, x, network, files) for name, x in card.sites.items()}
    except TypeError as error:  # a part lacks one of its tensors
        raise _foreign(folder / WEIGHTS) from error
    return {
        "network": network,
        "decoding": card.decoding,
        "sites": sites,
        "site": card.site,
        "adapter": card.adapter,
        "record": card.info,
        "trained_on": Learnt(**_part("trained_on", files[WEIGHTS])),
    }


def read_card(folder: Path) -> Card:
    """Read `model.json` in today's layout. Its `format` stays that of the files beside it."""
    path = folder / CARD
    if not path.is_file():
        if (folder / RUN_RECORD).is_file() or (folder / PLAN).is_file():
            raise UserError(f"{folder}: training has not finished. Run the same command to resume.")
        refuse_foreign(folder)
        cause = f"it has no {CARD}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder}: not a trained model; {cause}.")
    check_format(path, content := read_json(path))
    if content["format"] < FORMAT:
        content = migrations.upgrade_card(content, str(path))
    card = validate(Card, find_paths(content), str(path))
    if card.site not in card.sites:
        raise UserError(f"{path}: damaged, as it lacks its site '{card.site}'. Copy it again.")
    return card


def read_record(path: Path) -> dict[str, Any]:
    """Read a run's `run.json` or `plan.json`, in today's layout."""
    check_format(path, content := read_json(path))
    if not all(isinstance(content.get(part), dict) for part in ("settings", "data")):
        raise UserError(f"{path}: damaged, as it lacks a part. Train again with --overwrite.")
    return migrations.upgrade_record(content) if content["format"] < FORMAT else find_paths(content)


def check_format(path: Path, content: Any) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path}: not written by anyshift.")
    if version > FORMAT:
        raise UserError(f"{path}: format {version} is newer than this anyshift. Upgrade anyshift.")


def _read_network(folder: Path, card: Card, module: nn.Module | None) -> tuple[Classifier, Tensors]:
    """Return the network, and all tensors of its file."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), _Uninitialised():
        backbone = rebuild_backbone(card.backbone, module)
        network = ARCHITECTURES[card.architecture](backbone, card.outputs, **card.options)
    try:
        tensors = read_tensors(folder / WEIGHTS, into=network)[0]
        for name, layer in batch_norms(network).items():
            layer.eps = card.batch_norm_eps[name]
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{folder / WEIGHTS}: does not match {CARD}. {cause}") from error
    check_rebuilt(network.backbone)
    return network.eval(), tensors


class _Uninitialised(TorchFunctionMode):
    """Gives layers zeros in place of the random weights that loading is about to replace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.kaiming_uniform_:
            return nn.init.zeros_(kwargs["tensor"])
        return func(*args, **(kwargs or {}))


def _site(
    folder: Path, name: str, card: SiteCard, network: Classifier, files: Mapping[str, Tensors]
) -> Site:
    own, state = _part(f"sites/{name}", files[WEIGHTS]), network.state_dict()
    head = Head.of(network.head) if name == SOURCE else Head(**_part("head", own))
    overrides, prior = _part("overrides", own), _part("prior", own)
    fitting = all(key in state and x.shape == state[key].shape for key, x in overrides.items())
    if not fitting or head.weight.shape != (len(card.classes), network.head.in_features):
        raise _foreign(folder / WEIGHTS)
    patches = _part("patches", own)
    if bool(patches) != isinstance(network, Tiled):
        raise _foreign(folder / WEIGHTS)
    return Site(
        head=head,
        source=_rows(folder / REFERENCE, {} if overrides else files[REFERENCE], head),
        field=_rows(folder / MEMORY, _part(name, files[MEMORY]), head),
        overrides=overrides,
        source_logits=files[REFERENCE].get(f"logits/{name}"),
        prior=Head(**prior) if prior else None,
        learnt=Learnt(**_part("learnt", own)),
        patches=PatchHead(**patches) if patches else None,
        remembered_patches=_patches(name, files[PATCHES]),
        **dict(card),
    )


def _patches(site: str, tensors: Tensors) -> RememberedPatches:
    kept = RememberedPatches()
    if source := _part("source", tensors):
        kept = RememberedPatches(unpacked(source), source["labels"])
    if own := _part(f"sites/{site}", tensors):
        kept = replace(kept, field=dict(zip(own["ids"].tolist(), unpacked(own), strict=True)))
    return kept


def _rows(path: Path, tensors: Tensors, head: Head) -> Rows:
    classes, width = head.weight.shape
    if not tensors:
        return Rows.empty(width)
    rows = Rows(**{x.name: tensors.get(x.name, torch.empty(0)) for x in fields(Rows)})
    count = rows.labels.numel()
    shapes = {column.shape for column in vars(rows).values() if column is not rows.features}
    shaped = count and shapes == {(count,)} and rows.features.shape == (count, width)
    if not (shaped and rows.labels.max() < classes):
        raise UserError(f"{path}: does not belong to this model. {_OPTIONAL}")
    return rows


def _read_optional(path: Path) -> Tensors:
    try:
        return read_tensors(path)[0] if path.exists() else {}
    except UserError as error:
        raise UserError(f"{error} {_OPTIONAL}") from error


def _foreign(path: Path) -> UserError:
    return UserError(f"{path}: does not match {CARD}. Copy the model again.")


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{key}": tensor for key, tensor in tensors.items()}


def _part(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors that `_under` put under `prefix`."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}
