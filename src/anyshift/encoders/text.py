"""Zero-shot classifier weights from class names, for an image encoder that has a text encoder."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.files import read_json
from anyshift.data.stores import digest
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.base import BackboneSpec
from anyshift.encoders.backbones.hub_encoders import quiet_transformers
from anyshift.encoders.store import VectorStore

log = logging.getLogger(__name__)

# The prompts' embeddings are averaged, since the target's style and framing are unknown.
PROMPTS = ("a photo of a {}.", "a drawing of a {}.", "a close-up of a {}.")
MANY_CLASSES = 50  # above this, only one prompt is used, since each costs a third of an image
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"


def reads_text(spec: BackboneSpec) -> bool:
    """Return whether the backbone comes with a text encoder and its tokenizer."""
    return spec.config.get("family") == "siglip" and fetch_text_files(spec.name)


def fetch_text_files(name: str) -> bool:
    """Download the text encoder's tokenizer, and return whether the model has both."""
    if "text_config" not in hub.read_config(name):
        return False
    if all(hub.find_optional(name, file) for file in (TOKENIZER, TOKENIZER_CONFIG)):
        return True
    _warn_of_no_tokenizer(name)
    return False


@cache  # one command asks several times
def _warn_of_no_tokenizer(name: str) -> None:
    log.warning(
        f"{name}: found no {TOKENIZER} and {TOKENIZER_CONFIG}, so class names are not used, "
        "which may cost accuracy."
    )


def text_head(spec: BackboneSpec, names: Sequence[str]) -> Tensor:
    """Return the zero-shot classifier's weights for unit features, with a row for each name."""
    prompts = PROMPTS if len(names) <= MANY_CLASSES else PROMPTS[:1]
    texts = [prompt.format(spoken(name)) for name in names for prompt in prompts]
    paths = [path.resolve() for path in hub.weight_files(spec.name)]
    identity: list[Any] = ["text"]
    for path in paths:
        identity += [str(path), path.stat().st_size, path.stat().st_mtime_ns]
    keys = [digest(text.encode(errors="replace")) for text in texts]
    vectors = VectorStore(identity, f"{spec.name} (class names)", spec.size).get_or_make(
        keys, lambda missing: _embed(spec.name, [texts[index] for index in missing])
    )
    scale = _logit_scale(spec.name)
    return scale * F.normalize(F.normalize(vectors).view(len(names), len(prompts), -1).mean(1))


def spoken(name: str) -> str:
    """Turn a class name such as `003.Golden_Retriever` or `goldenRetriever` into plain words."""
    name = re.sub(r"^\d+[._ -]+(?=[^\W\d_]{3})", "", name.encode(errors="replace").decode())
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_/-]", " ", name).lower().split())


def _logit_scale(name: str) -> Tensor:
    for path in hub.weight_files(name):
        with safe_open(path, "pt") as file:
            if "logit_scale" in file.keys():  # noqa: SIM118 (the file is no mapping)
                return file.get_tensor("logit_scale").float().exp()
    raise UserError(f"{name}: its weights lack the text encoder's 'logit_scale'.")


@torch.no_grad()
def _embed(name: str, texts: list[str]) -> Tensor:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub.fetch(name, TOKENIZER)))
    with quiet_transformers(name) as transformers, torch.random.fork_rng(devices=[]):
        folder = hub.weight_files(name)[0].parent
        model: Any = transformers.SiglipTextModel.from_pretrained(folder, use_safetensors=True)
    # SigLIP reads the last position of a text that is padded to its full length.
    length = model.config.max_position_embeddings
    pad = read_json(hub.fetch(name, TOKENIZER_CONFIG))["pad_token"]
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad), pad_token=pad)
    ids = torch.tensor([row.ids for row in tokenizer.encode_batch(texts)])
    return torch.cat([model.float()(input_ids=part).pooler_output for part in ids.split(32)])
