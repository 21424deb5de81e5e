"""SigLIP, DINOv2 and ViT checkpoints of the Hugging Face layout, as timm's vision transformer.

A saved model then needs neither `transformers` nor its layer names, which change between releases.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "patch_size": 16}
# A config.json may leave out these defaults.
_FAMILIES: dict[str, dict[str, Any]] = {
    "siglip": _BASE | {"layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"},
    "dinov2": _BASE | {"layer_norm_eps": 1e-6, "hidden_act": "gelu", "patch_size": 14},
    "vit": _BASE | {"layer_norm_eps": 1e-12, "hidden_act": "gelu"},
}
_RENAMES = (
    (r"^(vision_model|dinov2|vit)\.", ""),
    (r"^embeddings\.patch_embedding(s\.projection)?", "patch_embed.proj"),
    (r"^embeddings\.position_embedding.*", "pos_embed"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^(post_)?layernorm", "norm"),
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"layer_norm1|layernorm_before", "norm1"),
    (r"layer_norm2|layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"(\d)\.(self_attn|attention)\.(attention\.)?([qkv])[a-z_]+\.", r"\1.attn.\4."),
    (r"(\d)\.(self_attn|attention)\.(out_proj|o_proj|output\.dense)", r"\1.attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
)


def vit_shape(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the shape that `build_vit` needs, or None if the model is of another kind."""
    family = str(config.get("model_type")).removesuffix("_vision_model")
    if family not in _FAMILIES:
        return None
    c = _FAMILIES[family] | dict(config.get("vision_config") or config)
    plain = not c.get("use_swiglu_ffn") and c.get("vision_use_head", True)
    if not plain or c["hidden_act"] not in _ACTIVATIONS:
        return None
    width = c["hidden_size"]
    hidden = c.get("mlp_ratio", 4) * width if family == "dinov2" else c.get("intermediate_size")
    return {
        "family": family,
        "patch": c["patch_size"],
        "width": width,
        "hidden": int(hidden or 3072),
        "depth": c["num_hidden_layers"],
        "heads": c["num_attention_heads"],
        "qkv_bias": c.get("qkv_bias", True),
        "eps": c["layer_norm_eps"],
        "activation": _ACTIVATIONS[c["hidden_act"]],
    }


def build_vit(shape: Mapping[str, Any], size: int, *, initialise: bool) -> VisionTransformer:
    siglip = shape["family"] == "siglip"
    return VisionTransformer(
        img_size=size,
        patch_size=shape["patch"],
        num_classes=0,
        global_pool="map" if siglip else "token",
        class_token=not siglip,
        embed_dim=shape["width"],
        depth=shape["depth"],
        num_heads=shape["heads"],
        mlp_ratio=(shape["hidden"] + 0.5) / shape["width"],  # timm rounds the product down
        qkv_bias=shape["qkv_bias"],
        init_values=1.0 if shape["family"] == "dinov2" else None,
        norm_layer=partial(nn.LayerNorm, eps=shape["eps"]),
        act_layer=shape["activation"],
        weight_init="" if initialise else "skip",
    )


def timm_state(stored: Mapping[str, Tensor], network: VisionTransformer) -> dict[str, Tensor]:
    """Rename a checkpoint's vision weights for `network`. A KeyError names a missing one."""
    state = {}
    for key, value in stored.items():
        for pattern, new in _RENAMES:
            key = re.sub(pattern, new, key)
        state[key] = value
    wanted = network.state_dict()
    for key in wanted:
        if ".attn.qkv." in key:
            state[key] = torch.cat([state[key.replace("qkv", part)] for part in "qkv"])
        elif found := re.fullmatch(r"attn_pool\.(q|kv)\.(\w+)", key):
            joined, width = state[f"head.attention.in_proj_{found[2]}"], network.embed_dim
            state[key] = joined[:width] if found[1] == "q" else joined[width:]
    state["pos_embed"] = resample_abs_pos_embed(
        state["pos_embed"].reshape(1, -1, network.embed_dim).float(),
        list(network.patch_embed.grid_size),
        num_prefix_tokens=network.num_prefix_tokens,
        antialias=False,
    )
    return {key: state[key] for key in wanted}
