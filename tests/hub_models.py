"""Tiny, untrained Hugging Face models, saved by `transformers` as a download would lie on disk."""

import json

import torch

_SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_VISION = _SMALL | {"image_size": 32, "patch_size": 8}
WORDS = [
    "</s>",
    "<unk>",
    "across",
    "down",
    "grid",
    "a",
    "photo",
    "drawing",
    "close",
    "-",
    "up",
    "of",
    ".",
]


def save_encoder(kind, folder, **options):
    """Save a model and return it. Every weight is random, so that no two can be mixed up."""
    import transformers as t

    text = _SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 10}
    text |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = {
        "siglip": lambda: t.SiglipModel(t.SiglipConfig(text_config=text, vision_config=_VISION)),
        "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**_VISION | {"image_size": 48})),
        "vit": lambda: t.ViTForImageClassification(t.ViTConfig(**_VISION)),
        "resnet": lambda: t.ResNetForImageClassification(
            t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        "clip": lambda: t.CLIPModel(t.CLIPConfig(text_config=text, vision_config=_VISION)),
        "blip": lambda: t.BlipModel(t.BlipConfig(text_config=text, vision_config=_VISION)),
        "registers": lambda: t.Dinov2WithRegistersModel(t.Dinov2WithRegistersConfig(**_VISION)),
        "mae": lambda: t.ViTMAEModel(t.ViTMAEConfig(**_VISION)),
        "deit": lambda: t.DeiTForImageClassification(t.DeiTConfig(**_VISION)),
        "ijepa": lambda: t.IJepaModel(t.IJepaConfig(**_VISION)),
        "data2vec": lambda: t.Data2VecVisionForImageClassification(
            t.Data2VecVisionConfig(**_VISION)
        ),
    }[kind]().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, **options)
    processor = {"size": {"height": 32}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if kind == "siglip":
        _save_tokenizer(folder)
    return model


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "</s>"}')
