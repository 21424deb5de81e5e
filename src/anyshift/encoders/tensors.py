"""Tensors on disk, as safetensors."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyshift.core.errors import UserError
from anyshift.core.files import atomic

CHECKSUM = "sha256"  # in a file's metadata; the first release wrote none
_DIGESTS = WeakIdKeyDictionary()  # each tensor's version and hash, for as long as it lives


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies on the CPU: safetensors refuses shared and channels-last ones."""
    return {
        key: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for key, value in tensors.items()
    }


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    for tensor in tensors.values():  # a fused optimiser, or `.data`, changes one unnoticed
        _DIGESTS.pop(tensor, None)
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            checksum = {CHECKSUM: tensors_digest(tensors)}
            save_file(_apart(tensors), temporary, (metadata or {}) | checksum)
        except SafetensorError as error:
            raise UserError(f"{path}: cannot be written ({error}).") from error
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors that safetensors takes. Only those that it would refuse are copied."""
    owners = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())

    def is_plain(tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        whole = owners[storage.data_ptr()] == 1 and storage.nbytes() == tensor.nbytes
        return whole and tensor.is_cpu and tensor.is_contiguous()

    plain = {key: tensor.detach() for key, tensor in tensors.items() if is_plain(tensor)}
    return plain | snapshot({key: tensor for key, tensor in tensors.items() if key not in plain})


def read_tensors(
    path: Path, into: nn.Module | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and its metadata, unless its checksum shows it to be damaged.

    The tensors are copies, so the file can be replaced. With `into`, they are that module's,
    apart from any that have a slash in their name.
    """
    try:
        with safe_open(path, "pt") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in keys}
            own = {key: tensors.pop(key) for key in keys if into is not None and "/" not in key}
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
            if into is not None:
                into.load_state_dict(own)
                tensors |= into.state_dict(keep_vars=True)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path}: missing or damaged ({error}).") from error
    if CHECKSUM in metadata and metadata[CHECKSUM] != tensors_digest(tensors):
        raise UserError(f"{path}: damaged, as its content does not match its checksum.")
    return tensors, metadata


def weights_version(module: nn.Module) -> list[tuple[int, int]]:
    """Return a cheap value that changes whenever one of the module's tensors is written to."""
    return [_version(tensor) for tensor in (*module.parameters(), *module.buffers())]


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Return a hash of the values, as float32. A tensor is hashed again only once it changes."""
    total = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        if _DIGESTS.get(tensor, (None,))[0] != _version(tensor):
            values = tensor.detach().cpu()
            values = values.float() if values.is_floating_point() else values
            raw = values.contiguous().view(-1).numpy().data
            _DIGESTS[tensor] = _version(tensor), hashlib.sha256(raw).digest()
        total.update(_DIGESTS[tensor][1])
    return total.hexdigest()


def _version(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.is_inference() or tensor._version
