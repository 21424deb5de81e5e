"""The files of a Hugging Face model, which is named as `owner/model[@revision]` or as a folder."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.files import read_json
from anyshift.core.hub_errors import hub_failure_reason, is_missing_file, root_cause

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
# The default encoders stay the ones that were measured, whatever their publishers upload later.
PINNED = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
_TIMM_PREFIX = re.compile(r"^(hf[-_]hub|local-dir):")


class Unavailable(UserError):
    """A model's file is not on this machine, and could not be downloaded."""


def is_hub_name(name: str) -> bool:
    return "/" in name or Path(name, CONFIG).is_file() or name != without_prefix(name)


def without_prefix(name: str) -> str:
    """Drop timm's `hf-hub:` or `local-dir:`, since the rest of the name says which it is."""
    return _TIMM_PREFIX.sub("", name)


def repository(name: str) -> str:
    return without_prefix(name).partition("@")[0]


def commit(name: str) -> str | None:
    """Return the commit that a model's files come from, or None until its configuration is cached.

    A folder has none.
    """
    config = None if Path(name).is_dir() else _cached(name, CONFIG, _named_revision(name))
    return config.parent.name if isinstance(config, Path) else None


def on_disk(name: str, file: str) -> Path | None:
    found = Path(name, file) if Path(name).is_dir() else _look_in_cache(name, file)
    return found if isinstance(found, Path) and found.is_file() else None


def fetch(name: str, file: str) -> Path:
    """Return the file's path. A copy on disk is used without asking the Hub for a newer one."""
    if path := find(name, file):
        return path
    raise Unavailable(f"{name}: has no {file}.")


def find(name: str, file: str) -> Path | None:
    """Do as `fetch` does, but return None if the model has no such file."""
    if path := on_disk(name, file):
        return path
    if Path(name).is_dir() or _look_in_cache(name, file) is hub._CACHED_NO_EXIST:
        return None
    if file.endswith(".safetensors"):
        announce(name, file)
    try:
        return Path(hub.hf_hub_download(repository(name), file, revision=_revision(name)))
    except Exception as error:  # the Hub's client raises its own errors and its transport's
        if is_missing_file(error) and file != CONFIG:  # that is read first, so the model exists
            return None
        raise Unavailable(
            f"Could not get {file} of {name}: {hub_failure_reason(error)}.\n"
            "You can also give a folder that holds the model's files as --backbone."
        ) from error


def find_optional(name: str, file: str) -> Path | None:
    """Do as `find` does, but let a model whose weights are cached go without the file offline."""
    try:
        return find(name, file)
    except Unavailable as error:
        offline = isinstance(error.__cause__, LocalEntryNotFoundError)
        busy = isinstance(root_cause(error), HfHubHTTPError)  # the file may well exist
        if offline and not busy and _weights_on_disk(name):
            return None
        raise


def announce(name: str, file: str = WEIGHTS) -> None:
    """Say how large the weights are, if they have to be downloaded and the Hub tells."""
    with suppress(Exception):  # the download itself reports what is wrong
        if not on_disk(name, file):
            address = hub.hf_hub_url(repository(name), file, revision=_revision(name))
            size = hub.get_hf_file_metadata(address).size or 0
            what = name if file == WEIGHTS else f"{file} of {name}"
            log.info(f"Downloading {what} ({size / 1e6:,.0f} MB), once")


def read_config(name: str) -> dict[str, Any]:
    return _read_object(fetch(name, CONFIG))


def read_preprocessor(name: str) -> dict[str, Any]:
    """Return the settings of the model's image processor, which are empty if it has none."""
    # As in transformers, the settings nested in a whole processor's come first. With the other
    # file already cached, the Hub is not asked for them.
    look = on_disk if on_disk(name, PREPROCESSOR) else find_optional
    path = look(name, PROCESSOR)
    if path and isinstance(nested := _read_object(path).get("image_processor"), dict):
        return nested
    path = find_optional(name, PREPROCESSOR)
    return _read_object(path) if path else {}


def weight_files(name: str) -> list[Path]:
    """Return the model's safetensors file, or all of its shards."""
    path = _weights_on_disk(name) or find(name, WEIGHTS) or find(name, SHARD_INDEX)
    if path is None:
        raise Unavailable(
            f"{name}: has no {WEIGHTS}. Pickled weights (.bin, .pt) are never opened."
        )
    return [fetch(name, shard) for shard in _shards(path)] if path.name == SHARD_INDEX else [path]


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, an index of shards, or a model's folder."""
    if path.is_dir():
        return read_tensors(weight_files(str(path)))
    if path.name.endswith(".safetensors.index.json"):
        return read_tensors(fetch(str(path.parent), shard) for shard in _shards(path))
    return read_tensors([path])


def read_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors = {}
    for path in files:
        try:
            tensors.update(load_file(path))
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path}: not a safetensors file ({error}). A .pt or .pth file is a pickle, which "
                "can run code, so it is never opened. If you trust it, convert it: "
                "safetensors.torch.save_file(torch.load(FILE), 'weights.safetensors')."
            ) from error
    return tensors


def _weights_on_disk(name: str) -> Path | None:
    return on_disk(name, WEIGHTS) or on_disk(name, SHARD_INDEX)


def _shards(index: Path) -> list[str]:
    weight_map = _read_object(index).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not shards or not all(re.fullmatch(r"[^/\\:]+\.safetensors", shard) for shard in shards):
        raise UserError(f"{index}: its weight_map must name .safetensors files that lie beside it.")
    return shards


def _read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise UserError(f"{path}: not a model's configuration.")
    return content


def _named_revision(name: str) -> str | None:
    return name.partition("@")[2] or PINNED.get(repository(name))


def _revision(name: str) -> str | None:
    """Return the configuration's commit, so that all files fit together after a branch moves."""
    return commit(name) or _named_revision(name)


def _look_in_cache(name: str, file: str) -> Any:
    """Return the file's path, None, or the client's mark for a file that it knows not to exist."""
    return _cached(name, file, _revision(name))


def _cached(name: str, file: str, revision: str | None) -> Any:
    try:
        found = hub.try_to_load_from_cache(repository(name), file, revision=revision)
    except ValueError:  # not a repository's name
        raise UserError(f"{name}: no such folder, and not a name such as owner/model.") from None
    return Path(found) if isinstance(found, str) else found
