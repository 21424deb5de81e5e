"""Opening the files of earlier formats. No other module knows how they differ from today's.

Format 1 had one head and no sites, adapted while it answered, and its default method could
fine-tune a second candidate. Files are upgraded as they are read, and stay as they are on disk.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.settings import flatten, validate
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.zoo import rebuild_backbone
from anyshift.heads.head import Head
from anyshift.model.history import History
from anyshift.model.rows import UNLABELLED
from anyshift.model.site import FIELD, SOURCE

CANDIDATES = ".candidates"  # the folder in which the default method of format 1 fine-tuned
CANDIDATE_TENSORS = f"{CANDIDATES}/tuned/*.safetensors"
SURVEY_SIZE = 64  # pixels, at which that method fingerprinted all of its images
# The keys of stored studies were made without these settings, while they stood at their defaults.
UNKEYED_SETTINGS = frozenset({"bands", "frame_rate"})

Tensors = dict[str, Tensor]


def upgrade_card(content: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return a `model.json` with one site: `source`, or `field` if its head has been changed."""
    card = dict(content)
    try:
        info = dict(card["info"])
        history = {key: info.pop(key) for key in History.model_fields if key in info}
        if scores := history.get("validation"):
            history["validation"] = scores | _basis(info)
        site = {"classes": card.pop("classes"), "temperature": card.pop("temperature", 1.0)}
        site |= {"rule": card.pop("rule", None), "float32": False, "history": history}
        adapted = any(step.get("changed", True) for step in history.get("adaptations", []))
        name = FIELD if adapted or history.get("updates") else SOURCE
        card["adapter"] = "none" if card["adapter"] == "auto" else card["adapter"]
        card |= {"site": name, "sites": {name: site}, "outputs": len(site["classes"])}
        return card | {"info": upgrade_record(info) if "data" in info else info}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path}: damaged ({error!r}). Copy the model again.") from error


def _basis(info: Mapping[str, Any]) -> dict[str, Any]:
    """The default method always cross-validated, even where it recorded a validation split."""
    data = info.get("data", {})
    if "encoders" in info:
        return {"basis": "cross-validation", "images": data.get("training_images", 0)}
    return {"basis": "held-out", "images": data.get("validation_images", 0)}


def upgrade_tensors(
    site: str, network: Classifier, reference: Tensors, memory: Tensors
) -> tuple[Tensors, Tensors, Tensors]:
    """Return the sites' tensors, and today's reference and memory, from the older two files."""
    head, own = Head.of(network.head), f"sites/{site}"
    sites = {f"{own}/head/weight": head.weight, f"{own}/head/bias": head.bias}
    if "trained_on" in memory:
        sites["trained_on/ids"] = memory["trained_on"]
    if (prior := memory.get("source_head")) is not None:  # its bias was the last column
        sites |= {f"{own}/prior/weight": prior[:, :-1], f"{own}/prior/bias": prior[:, -1]}
    field = _all_columns(memory) if "ids" in memory else {}
    if field:
        sites[f"{own}/learnt/ids"] = field["ids"][field["labels"] != UNLABELLED]
    source = _all_columns(reference) if reference else {}
    # The stored logits outlived any change of the head, and count only if there was none.
    fitting = source and source["features"].shape[1:] == head.weight.shape[1:]
    if fitting and site == SOURCE:
        source[f"logits/{site}"] = reference.get("logits", head(source["features"]))
    return sites, source, {f"{site}/{key}": column for key, column in field.items()}


def _all_columns(old: Tensors) -> Tensors:
    labels = old.get("labels", torch.empty(0)).long()
    return {
        "features": old.get("features", torch.empty(0)).float(),
        "labels": labels,
        "ids": old.get("ids", torch.zeros_like(labels)),
        "answers": old.get("answers", torch.full_like(labels, UNLABELLED)),
    }


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `run.json`, a `plan.json` or a model's training record in today's layout."""
    upgraded = {**record, "data": record["data"] | {"infer_groups": False}}
    if "given" in (settings := record.get("settings", {})):
        # It is a plan, which knew no shares, and may hold a budget that the user never gave.
        unasked = {"shares": None} | ({} if settings.get("--budget given") else {"budget": None})
        upgraded["settings"] = settings | unasked
    return upgraded


def resumed_components(
    components: dict[str, dict[str, Any]], record: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the methods' settings under which a command finds its stored run again.

    The first runs of IAI re-weighted on every backbone, where the default now depends on it.
    """
    iai, stored = components.get("iai"), flatten(record["settings"])
    if record["format"] == 1 and iai and iai["reweight"] is None and stored.get("iai.reweight"):
        return components | {"iai": iai | {"reweight": True}}
    return components


def survey_size(folder: Path, plan: Mapping[str, Any]) -> int | None:
    """Return the size at which a plan fingerprinted all images, if it has left work to keep."""
    has_work = (folder / "model.json").exists() or any(folder.glob(CANDIDATE_TENSORS))
    return SURVEY_SIZE if plan["format"] == 1 and has_work else None


def fine_tuned_candidate(folder: Path, plan: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Return the folder and the settings of the run that a stored plan had begun to fine-tune."""
    return folder / CANDIDATES / "tuned", plan["decisions"]["tuned"]


@ARCHITECTURES.register
class Ensemble(Classifier):
    """A fine-tuned backbone and a frozen encoder, whose logits add up in one head.

    Images come at the encoder's size and in the backbone's normalisation. `gain` gives the
    encoder's unit features the length of the backbone's, so that distances heed both.
    Only stored models have this architecture, since `auto` now makes a `Concatenated`.
    """

    name = "ensemble"
    resize: Tensor

    def __init__(
        self, backbone: Backbone, classes: int, encoder: dict[str, Any], gain: float
    ) -> None:
        frozen = rebuild_backbone(validate(BackboneSpec, encoder))
        super().__init__(
            backbone, classes, backbone.width + frozen.width, encoder=encoder, gain=gain
        )
        self.encoder, self.gain = frozen, gain
        frozen.freeze_all()
        # Pillow's bicubic filter as a matrix, which every device and exporter can apply.
        large, small = frozen.spec.size, backbone.spec.size
        matrix = F.interpolate(
            torch.eye(large)[None, None], (small, large), mode="bicubic", antialias=True
        )
        self.register_buffer("resize", matrix[0, 0], persistent=False)

    def features(self, x: Tensor) -> Tensor:
        small = (self.resize @ x @ self.resize.T).contiguous(memory_format=torch.channels_last)
        large = self.encoder.normalize(self.backbone.denormalize(x))
        return torch.cat([self.backbone(small), self.gain * F.normalize(self.encoder(large))], 1)
