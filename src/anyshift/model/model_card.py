"""The model card: a README in a run's folder, in the form that the Hugging Face Hub shows."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import timm

from anyshift.core.files import write_text
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.hub import repository
from anyshift.encoders.backbones.zoo import PRETRAINED, SCRATCH
from anyshift.model.history import Score
from anyshift.model.site import Site

if TYPE_CHECKING:
    from anyshift.model.model import Model

log = logging.getLogger(__name__)

MODEL_CARD = "README.md"
LICENCES = {"google/siglip-base-patch16-224": "apache-2.0", "facebook/dinov2-small": "apache-2.0"}
# The Hub refuses the upload of a card whose licence is not on its own list.
_HUB_LICENCE = re.compile(r"apache-2\.0|mit|bsd-3-clause|cc-by(-nc)?(-sa)?-4\.0")
_HEADER = """---
library_name: anyshift
pipeline_tag: image-classification
{}---

# An image classifier made with anyshift
"""
_LIMITS = """
## Limits

- Scores on held-out source images say little about another camera, clinic or factory. Measure it
  there with `anyshift estimate`.
- The model answers with one of its classes, whatever an image shows. A high `novelty` marks an
  image that is unlike those that it remembers.
- It has not been checked for fairness, or for any use where a mistake does harm.
- These files hold no pictures. They do hold the features of some.
"""


def model_card(model: "Model") -> str:
    """Return the card's text, with each figure under the site whose head it was measured on."""
    specs = {x.spec.name: x.spec for x in model.network.modules() if isinstance(x, Backbone)}
    encoders = " and ".join(_plain(spec.title) for spec in specs.values())
    parts = [
        _HEADER.format("".join(f"{line}\n" for line in _lineage(specs, model.record))),
        f"It reads images at {model.decoding.size} px with {encoders}. "
        + f"It also reads them as tiles of {model.decoding.tile} px. " * bool(model.decoding.tile)
        + "Open it with `anyshift.load`, from this folder or as `hf://OWNER/NAME`.\n",
        " ".join(_training(model.record)) + "\n",
    ]
    for name, site in model.sites.items():
        default = "It answers unless another site is named. " * (name == model.site)
        parts += [
            f"## The site {_plain(name)}\n",
            f"{default}Its fingerprint is `{model.at_site(name).fingerprint}`.\n",
            *_class_table(site, model.record),
            "",
            *(f"- {line}" for line in _history(site)),
            "",
        ]
    parts += [
        _LIMITS,
        "## Licence of the weights\n",
        *(f"- {line}" for line in _licences(specs, model.record)),
        "- The training images may have terms of their own.\n",
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(parts))


def write_model_card(folder: Path, text: str) -> None:
    """Write the card, unless the folder has a README that a person wrote or edited."""
    if (path := folder / MODEL_CARD).exists() and read_model_card(folder) is None:
        log.warning(
            f"{path} is your own text, so it is kept, and may describe another model. "
            "To get a model card there, move it away and save the model again."
        )
    else:
        write_text(path, text + _seal(text))


def read_model_card(folder: Path) -> str | None:
    """Return the folder's card, if it is as `write_model_card` left it."""
    with suppress(OSError, UnicodeError):
        text, mark, rest = (folder / MODEL_CARD).read_text("utf-8").rpartition("\n<!-- ")
        if mark + rest == _seal(text):
            return text
    return None


def _seal(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return (
        f"\n<!-- Written by anyshift, which never replaces a card that was edited. {digest} -->\n"
    )


def _class_table(site: Site, info: Mapping[str, Any]) -> Iterator[str]:
    columns = {"Training images": info.get("class_counts")}
    columns["Field labels"] = (site.history.updates or [{}])[-1].get("labels")
    known = {title: counts for title, counts in columns.items() if counts}
    yield f"| {' | '.join(['Class', *known])} |"
    yield "| --- |" + " --: |" * len(known)
    for name in site.classes:
        counts = (f"{counts.get(name, 0):,}" for counts in known.values())
        yield f"| {' | '.join([_plain(name), *counts])} |"


def _training(info: Mapping[str, Any]) -> Iterator[str]:
    data, method = info.get("data", {}), info.get("settings", {}).get("method")
    if "training_images" in data and method:
        method = "auto" if "auto" in info else _plain(method)
        yield f"It was trained with the method {method} on {data['training_images']:,} images."
    else:
        yield "It was trained elsewhere, and its training data is not recorded."
    if taught := info.get("distilled"):
        yield f"Of those, {taught['model_labelled_images']:,} were model-labelled by its teacher."


def _history(site: Site) -> Iterator[str]:
    history, rule = site.history, site.rule
    if score := history.validation:
        yield f"{_basis(score)}, it scored {_scores(dict(score))}."
    for domain, score in history.left_out.items():
        yield (
            f"On the {score.images:,} images of the domain {_plain(domain)}, a head that was "
            f"fitted to the other domains scored {_scores(dict(score))}."
        )
    for step in history.adaptations:
        if step.get("changed", True):
            count = step["data"]["images"]
            yield f"It was adapted with {_plain(step['adapter'])} to {count:,} unlabelled images."
    for step in history.updates[-1:]:
        yield (
            f"It was updated with {step['labelled']:,} field labels. Cross-validated on those, "
            f"which is a biased figure, it scores {_scores(step['after'])}."
        )
    for guarantee in rule.guarantees if rule else ():
        yield f"With 90% confidence, on the field that it was calibrated for: {_plain(guarantee)}"


def _basis(score: Score) -> str:
    if score.basis == "held-out":
        return f"On {score.images:,} held-out source images"
    return f"In cross-validation on {score.images:,} source images"


def _scores(scores: Mapping[str, float]) -> str:
    return f"{scores['accuracy']:.1%} accuracy and {scores['balanced_accuracy']:.1%} balanced"


def _licences(specs: Mapping[str, BackboneSpec], info: Mapping[str, Any]) -> Iterator[str]:
    weights = info.get("settings", {}).get("weights")
    for spec in specs.values():
        if weights == SCRATCH and spec.library != "custom":
            terms = "It was trained from scratch, so no pretrained weights' licence applies."
        elif weights != PRETRAINED or spec.library == "custom":
            terms = "It started from its maker's own weights, whose licence is not recorded."
        elif licence := _published_licence(spec):
            terms = f"Its publisher gives the pretrained weights' licence as {_plain(licence)}."
        else:
            terms = "The licence of its pretrained weights is on their publisher's page."
        commit = f", at commit {spec.commit}" if spec.commit else ""
        yield f"{_plain(spec.title)}{commit}: {terms}"


def _lineage(specs: Mapping[str, BackboneSpec], info: Mapping[str, Any]) -> Iterator[str]:
    """Yield the header's lines that name the pretrained models, and the licence that they share."""
    if info.get("settings", {}).get("weights") != PRETRAINED:
        return
    bases = [
        repository(x.name) if x.commit else _timm_value(x, "hf_hub_id") for x in specs.values()
    ]
    if any(bases):
        yield f"base_model: {json.dumps(list(filter(None, bases)))}"
        yield "base_model_relation: finetune"  # the Hub takes several for a merge
    licence, *others = set(map(_published_licence, specs.values()))
    if not others and _HUB_LICENCE.fullmatch(licence or ""):
        yield f"license: {licence}"


def _published_licence(spec: BackboneSpec) -> str | None:
    return _timm_value(spec, "license") or LICENCES.get(repository(spec.name))


def _timm_value(spec: BackboneSpec, key: str) -> str | None:
    if spec.library == "timm" and timm.is_model(spec.name):
        with suppress(RuntimeError):  # a tag that this timm does not know
            return timm.get_pretrained_cfg_value(spec.name, key)
    return None


def _plain(text: str) -> str:
    """Keep a user's text from acting as Markdown or HTML."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
