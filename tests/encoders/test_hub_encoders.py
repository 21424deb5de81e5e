import json
import re
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import anyshift
from anyshift import UserError
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones import hub
from anyshift.encoders.backbones.hub_encoders import OPTIONS, read_preprocessing
from anyshift.encoders.backbones.zoo import create_backbone, describe, rebuild_backbone
from anyshift.encoders.text import PROMPTS, reads_text, spoken, text_head
from anyshift.model.model import new_model
from tests.hub_models import WORDS, save_encoder


def unmasked_class_token(model, x):
    model.config.mask_ratio = 0.0
    return model(x).last_hidden_state[:, 0]


FEATURES = {
    "siglip": lambda model, x: model.vision_model(x).pooler_output,
    "dinov2": lambda model, x: model(x).pooler_output,
    "vit": lambda model, x: model.vit(x).last_hidden_state[:, 0],
    "resnet": lambda model, x: model.resnet(x).pooler_output.flatten(1),
    "clip": lambda model, x: model.vision_model(x).pooler_output,
    "blip": lambda model, x: model.vision_model(x).pooler_output,
    "registers": lambda model, x: model(x).pooler_output,
    "mae": unmasked_class_token,
    "deit": lambda model, x: model.deit(x).last_hidden_state[:, 0],  # its pooler was not saved
    "ijepa": lambda model, x: model(x).last_hidden_state.mean(1),  # it has no class token
    "data2vec": lambda model, x: model.data2vec_vision(x).pooler_output,
}


@pytest.mark.parametrize("kind", FEATURES)
def test_an_encoder_gives_the_features_of_transformers_and_reopens_alone(kind, tmp_path):
    import transformers

    if kind == "blip" and "blip_vision_model" not in transformers.CONFIG_MAPPING:
        pytest.skip("early releases of transformers 5 cannot build BLIP's image encoder alone")
    theirs = save_encoder(kind, tmp_path / "encoder")
    backbone = create_backbone(str(tmp_path / "encoder")).eval()
    x = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(backbone(x), FEATURES[kind](theirs, x), atol=1e-5, rtol=1e-4)
    assert (backbone.spec.size, backbone.spec.std) == (32, (0.25,) * 3)
    assert backbone.spec.staged == (kind in ("siglip", "dinov2", "vit"))
    assert torch.equal(backbone(x), backbone(x))

    classifier = Classifier(backbone, 2).eval()
    new_model(classifier, ("a", "b"), Decoding(size=32)).save(tmp_path / "run")
    (tmp_path / "encoder" / hub.CONFIG).unlink()  # without it, nothing there can be read
    torch.testing.assert_close(anyshift.load(tmp_path / "run").classifier(x), classifier(x))


def test_a_model_stored_without_a_pooling_keeps_the_mean_of_its_tokens(tmp_path):
    theirs = save_encoder("clip", tmp_path)
    backbone = create_backbone(str(tmp_path))
    config = {key: value for key, value in backbone.spec.config.items() if key != OPTIONS}
    stored = rebuild_backbone(backbone.spec.model_copy(update={"config": config})).eval()
    stored.load_state_dict(backbone.state_dict())
    x = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(stored(x), theirs.vision_model(x).last_hidden_state.mean(1))


def test_a_saved_siglip_opens_without_transformers(tiny_siglip, tmp_path, monkeypatch):
    classifier = Classifier(create_backbone(tiny_siglip), 2)
    new_model(classifier, ("a", "b"), Decoding(size=32)).save(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)  # importing it now fails
    assert anyshift.load(tmp_path).classifier.backbone.spec == classifier.backbone.spec


SIDES = {"size": {"height": 32, "width": 32}, "crop_size": {"height": 24, "width": 24}}
COLOURS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("CLIP", {}),  # the class's own mean and std
        ("CLIP", COLOURS | {"do_center_crop": False}),
        ("CLIP", COLOURS | {"do_normalize": False}),
        ("CLIP", COLOURS | {"do_rescale": False}),
        ("CLIP", {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 2.0}),
        ("EfficientNet", COLOURS),  # it divides by the std twice
        ("MobileViT", {}),  # it reverses the channels
        (None, COLOURS | {"do_center_crop": False, "do_rescale": False}),
        (None, COLOURS | {"do_normalize": False}),
    ],
)
def test_the_network_gets_the_pixels_that_transformers_would_give_it(kind, settings, tmp_path):
    import transformers

    theirs = save_encoder("resnet", tmp_path)
    named = {"image_processor_type": f"{kind}ImageProcessor"} if kind else {}
    (tmp_path / hub.PREPROCESSOR).write_text(json.dumps(SIDES | settings | named))
    processor = getattr(transformers, f"{kind or 'CLIP'}ImageProcessor")(**SIDES | settings)
    colour = (200, 90, 30)
    pixels = processor(Image.new("RGB", (50, 50), colour), return_tensors="pt")["pixel_values"]

    backbone = create_backbone(str(tmp_path)).eval()
    size = backbone.spec.size
    assert size == pixels.shape[-1]
    image = (torch.tensor(colour) / 255).view(1, 3, 1, 1).expand(1, 3, size, size)
    torch.testing.assert_close(
        backbone(backbone.normalize(image)),
        FEATURES["resnet"](theirs, pixels),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_whole_processor_saved_by_transformers_is_read(tiny_siglip, tmp_path):
    import transformers as t

    folder = shutil.copytree(tiny_siglip, tmp_path / "copy")
    tokenizer = t.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    images = t.SiglipImageProcessor(size={"height": 16, "width": 16}, **COLOURS)
    t.SiglipProcessor(images, tokenizer).save_pretrained(folder)
    expected = (16, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    assert read_preprocessing(str(folder))[:3] == expected  # the older file beside it is stale
    (folder / hub.PREPROCESSOR).unlink()
    spec = describe(str(folder))
    assert (spec.size, spec.mean, spec.std) == expected


def test_names_become_the_encoders_own_classifier(tmp_path):
    model = save_encoder("siglip", tmp_path)
    spec = describe(str(tmp_path))

    def direction(word):
        texts = [re.findall(r"\w+|[.-]", prompt.format(word)) for prompt in PROMPTS]
        ids = [[WORDS.index(w) for w in text] + [0] * (10 - len(text)) for text in texts]
        vectors = model.text_model(torch.tensor(ids)).pooler_output
        return F.normalize(F.normalize(vectors).mean(0), dim=0)

    expected = model.logit_scale.exp() * torch.stack([direction("grid"), direction("down")])
    assert reads_text(spec)
    for _ in ("made", "cached"):
        torch.testing.assert_close(text_head(spec, ["01_Grid", "down"]), expected)


@pytest.mark.parametrize(
    ("name", "words"),
    [("003.Golden_Retriever", "golden retriever"), ("fireTruck", "fire truck"), ("7", "7")],
)
def test_folder_names_are_read_as_words(name, words):
    assert spoken(name) == words


@pytest.mark.parametrize("method", ["l2gp", "iai"])
def test_the_papers_methods_train_an_encoders_upper_stage(
    method, tiny_siglip, stripes_folder, tmp_path
):
    model = anyshift.train(
        stripes_folder, tmp_path, method=method, backbone=tiny_siglip, freeze=3, epochs=1
    )
    before, after = create_backbone(tiny_siglip), model.classifier.backbone
    same = [
        all(map(torch.equal, ours.parameters(), theirs.parameters()))
        for ours, theirs in zip(before.stages, after.stages, strict=True)
    ]
    assert same == [True, True, True, False]


def test_pickled_or_foreign_weights_are_refused(tiny_siglip, tmp_path):
    folder = shutil.copytree(tiny_siglip, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"copy: has no model\.safetensors\. Pickled"):
        create_backbone(str(folder))
    save_encoder("vit", tmp_path / "vit")
    shutil.copy(tmp_path / "vit" / "model.safetensors", folder)
    with pytest.raises(UserError, match="these are not weights of"):
        create_backbone(str(folder))


def test_a_model_out_of_reach_is_named(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(hub.hub, "hf_hub_download", offline)
    with pytest.raises(hub.Unavailable, match=r"config\.json of nobody/nothing: no route"):
        create_backbone("nobody/nothing")
