# ruff: noqa: F811
"""The model card, the fingerprint, and models on the Hub."""

import shutil

import pytest
from huggingface_hub import ModelCard

import anyshift
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.heads.rule import Rule
from anyshift.model.model import new_model
from anyshift.model.model_card import model_card
from tests.fake_hub import fake_hub  # noqa: F401
from tests.serving.models import edited, tiny_model
from tests.tiny import QUICK


def test_the_card_has_the_classes_counts_scores_and_licence(stripes_run):
    model, card = anyshift.load(stripes_run), ModelCard.load(stripes_run / "README.md")
    assert card.data.pipeline_tag == "image-classification" and model.fingerprint in card.text
    counts = model.info["class_counts"]
    assert sum(counts.values()) == model.info["data"]["training_images"]
    assert all(f"| {name} | {counts[name]} |" in card.text for name in model.classes)
    assert f"scored {model.info['validation']['accuracy']:.1%}" in card.text
    assert not (card.data.base_model or card.data.license)
    assert "from scratch" in card.text and model.info["data"]["sources"][0] not in card.text


def test_the_card_names_the_pretrained_weights_licence_and_keeps_names_as_text():
    classifier = Classifier(create_backbone("resnet18.a1_in1k", 32, "none"), 2)
    info = {"settings": {"weights": "pretrained"}}
    names = ["<b>a|b", "![x](y)\n# z"]
    text = model_card(new_model(classifier, names, Decoding(size=32), record=info))
    assert "licence as apache-2.0" in text
    header = ModelCard(text).data
    assert (header.base_model, header.license) == (["timm/resnet18.a1_in1k"], "apache-2.0")
    assert r"| \<b\>a\|b |" in text and r"| !\[x\](y) # z |" in text


def test_a_card_follows_its_model_unless_a_person_edited_it(
    stripes_folder, stripes_run, tmp_path, caplog
):
    card = shutil.copytree(stripes_run, run := tmp_path / "run") / "README.md"
    model = anyshift.train(stripes_folder, run, settings=QUICK, epochs=1, overwrite=True)
    assert model.fingerprint in card.read_text()
    card.write_text(theirs := card.read_text().replace("An image", "Our image"))
    anyshift.train(stripes_folder, run, settings=QUICK, epochs=2, overwrite=True)
    tiny_model().save(run)
    assert card.read_text() == theirs and caplog.text.count("your own text") == 2


def test_the_fingerprint_survives_saving_and_follows_what_decides_an_answer(stripes_run, tmp_path):
    (model := anyshift.load(stripes_run)).save(tmp_path)
    assert anyshift.load(tmp_path).fingerprint == (before := model.fingerprint)
    changes = {"temperature": 2, "classes": ("a", "b", "c"), "rule": Rule(min_confidence=0.5)}
    others = {edited(model, **{k: v}).fingerprint for k, v in changes.items()}
    model.classifier.head.reset_parameters()
    assert len({before, model.fingerprint, *others}) == 5


def test_a_model_opens_from_the_hub_and_then_offline(
    fake_hub, command, stripes_run, stripes_folder, tmp_path
):
    fake_hub.add("clinic/stripes", stripes_run)
    fake_hub.add("clinic/stripes", stripes_run, "v1")
    expected = anyshift.load(stripes_run).fingerprint
    assert anyshift.load("hf://clinic/stripes").fingerprint == expected
    assert anyshift.load("hf://clinic/stripes@v1").fingerprint == expected
    assert not {"examples.png", "run.json"} & set(fake_hub.downloads)
    fake_hub.go_offline()
    for words in (
        ("predict", stripes_folder, "--out", tmp_path / "a.csv"),
        ("report", "--out", tmp_path / "a.html"),
    ):
        code, _, said = command(words[0], "hf://clinic/stripes", *words[1:])
        assert code == 0, said


def test_a_busy_hub_is_asked_again(fake_hub, stripes_run):
    fake_hub.add("clinic/stripes", stripes_run)
    fake_hub.busy = 1
    assert (
        anyshift.load("hf://clinic/stripes").fingerprint == anyshift.load(stripes_run).fingerprint
    )


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://clinic/absent", "hf://clinic/absent: .* not found; if it is private"),
        ("hf://clinic/other", "not an anyshift model"),
        ("hf://clinic", "hf://OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_named(fake_hub, tmp_path, address, cause):
    (tmp_path / "model.safetensors").write_bytes(b"large")
    fake_hub.add("clinic/other", tmp_path)
    with pytest.raises(anyshift.UserError, match=cause):
        anyshift.load(address)
    assert not fake_hub.downloads


def test_no_file_names_the_datas_folders_and_yet_a_moved_model_finds_them(stripes_folder, tmp_path):
    data = shutil.copytree(stripes_folder, tmp_path / "clinic-x" / "photos")
    anyshift.train(data, tmp_path / "run", settings=QUICK, epochs=1)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert not any(b"clinic-x" in file.read_bytes() for file in moved.iterdir())
    assert anyshift.load(moved).info["data"]["sources"] == [str(data)]
    data.rename(away := tmp_path / "away")  # as on another machine, where it is saved again
    anyshift.load(moved).save(tmp_path / "copy")
    away.rename(data)
    assert anyshift.load(tmp_path / "copy").info["data"]["sources"] == [str(data)]
