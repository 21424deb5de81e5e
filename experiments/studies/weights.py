"""`python experiments/studies/weights.py` writes the weights that two studies train from.

They are `microsoft/resnet-18` under timm's names, for machines that cannot get `resnet18.tv_in1k`.
"""

import re
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

RENAMED = {
    r"resnet\.embedder\.embedder\.convolution": "conv1",
    r"resnet\.embedder\.embedder\.normalization": "bn1",
    r"resnet\.encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"classifier\.1": "fc",
}


def timm_name(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


if __name__ == "__main__":
    tensors = load_file(hf_hub_download("microsoft/resnet-18", "model.safetensors"))
    renamed = {timm_name(name): tensor for name, tensor in tensors.items()}
    save_file(renamed, Path(__file__).with_name("resnet18.safetensors"))
