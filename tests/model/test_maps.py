import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import anyshift
from anyshift.adapters import ADAPTERS
from anyshift.data import Decoding, ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.architectures.branched import BranchedClassifier
from anyshift.encoders.architectures.concatenated import Concatenated
from anyshift.encoders.architectures.paired import PairedClassifier
from anyshift.encoders.architectures.probe import Probe
from anyshift.encoders.architectures.tapped import TappedClassifier
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.heads.fitting import ridge_head
from anyshift.model import maps
from anyshift.model.model import new_model
from anyshift.model.predictor import Predictor
from tests.tiny import SIZE, tiny_backbone


def noise(count, size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), dtype=np.uint8)


def model_of(classifier, **decoding):
    names = [f"c{number}" for number in range(classifier.head.out_features)]
    size = classifier.backbone.spec.size
    return new_model(classifier.eval(), names, Decoding(size=size, **decoding))


def tiny_model():
    torch.manual_seed(0)
    return model_of(Classifier(tiny_backbone(size=32), 3))


def brightest(image):
    grey = np.asarray(image.convert("L"))
    y, x = np.nonzero(grey >= grey.max() - 2)
    return x.mean(), y.mean()


def frame(colour, left, top):
    """A grey frame of 300 x 100 with a coloured box, whose brightness is the frame's."""
    picture = Image.new("RGB", (300, 100), (100, 100, 100))
    picture.paste([(220, 48, 48), (10, 160, 20)][colour], (left, top, left + 40, top + 24))
    return picture


@pytest.mark.parametrize("region", [None, (100, 10, 300, 100)])
@pytest.mark.parametrize("architecture", [Classifier, Probe])
def test_the_map_is_brightest_on_the_object_in_the_original(tmp_path, architecture, region):
    torch.manual_seed(0)
    classifier = architecture(create_backbone(torch.nn.Conv2d(3, 8, 2, 2), 32), 2)
    places = [(0, 120, 15), (1, 240, 70), (0, 200, 60), (1, 110, 40)]
    pictures = [frame(*place) for place in places]
    features = torch.tensor(model_of(classifier, region=region).embed(pictures))
    classifier.head.load_state_dict(vars(ridge_head(features, torch.tensor([0, 1, 0, 1]), 2)))
    found = model_of(classifier, region=region).predict(pictures, maps=tmp_path)
    for prediction, (colour, left, top) in zip(found, places, strict=True):
        x, y = brightest(drawn := Image.open(prediction.map))
        assert (prediction.label, drawn.size) == (f"c{colour}", (300, 100))
        assert left <= x <= left + 40 and top <= y <= top + 24


@pytest.mark.parametrize(
    "make",
    [
        lambda: Classifier(create_backbone("test_vit", 64, "none"), 3),
        lambda: BranchedClassifier(tiny_backbone(size=32), 3, 2, 2, True),
        lambda: PairedClassifier(tiny_backbone(size=32), 3),
        lambda: TappedClassifier(tiny_backbone(), 3),
    ],
    ids=["tokens", "branched", "paired", "tapped"],
)
def test_every_architecture_has_evidence_even_in_inference_mode(make):
    torch.manual_seed(0)
    model = model_of(make())
    images, rows = ImageSet.from_arrays(noise(3, model.decoding.size)), np.arange(3)
    with torch.inference_mode():
        predictor = Predictor(model, device="cpu")
        grids = maps.evidence_grids(predictor, images, rows, rows)
    assert all(grid.max() > 0 for grid in grids)
    alone = maps.evidence_grids(predictor, images, rows[2:], rows[2:])
    assert alone[0] == pytest.approx(grids[2], abs=1e-6)


@pytest.mark.parametrize("cached", [0, 3, 10])
def test_the_default_passes_each_image_through_its_encoders_once(tmp_path, cached):
    torch.manual_seed(cached)
    first, second = (create_backbone("test_vit", 64, "none", int8=True) for _ in range(2))
    model, pixels = model_of(Concatenated(first, 3, [second], [1, 1])), noise(10, 64)
    if cached:
        model.predict(pixels[:cached])
    seen = []
    for encoder in (first, second):
        encoder.stem.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    found = model.predict(pixels, maps=tmp_path / "first", batch_size=4)
    assert sum(seen) == 2 * 10
    again = model.predict(pixels, maps=tmp_path / "again", batch_size=4)
    for ours, theirs, plain in zip(found, again, model.predict(pixels), strict=True):
        assert ours.confidence == pytest.approx(plain.confidence)
        assert np.allclose(*(np.asarray(Image.open(x.map), int) for x in (ours, theirs)), atol=4)


@pytest.mark.parametrize("name", list(ADAPTERS))
def test_maps_change_no_answer_under_any_adapter(tmp_path, name):
    model, pixels = tiny_model(), noise(12, 32)
    options = {"adapt": name, "shares": "even" if name == "auto" else None, "batch_size": 4}
    plain, mapped = (model.predict(pixels, maps=x, **options) for x in (None, tmp_path))
    assert [x.confidence for x in mapped] == [x.confidence for x in plain]
    assert len(list(tmp_path.iterdir())) == 12


def test_a_map_is_of_the_adapted_network():
    images, row = ImageSet.from_arrays(noise(8, 32)), np.array([0])
    predictor = Predictor(tiny_model(), "batch-stats", device="cpu")
    before = maps.evidence_grids(predictor, images, row, row)[0]
    predictor.predict(images)
    assert maps.evidence_grids(predictor, images, row, row)[0] != pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "drawn"), [((4096, 256), (4096, 256)), ((4096, 2304), (2731, 1536)), ((1, 1), (1, 1))]
)
def test_a_map_keeps_the_shape_of_its_picture_within_a_limit(size, drawn):
    assert maps.draw_map(Image.new("RGB", size), np.zeros((2, 30))).size == drawn


def test_a_grid_of_any_shape_is_laid_over_the_region():
    grid = np.full((2, 10), -1.0)
    grid[1, 7] = 0.01
    drawn = maps.draw_map(Image.new("RGB", (400, 300)), grid, (200, 100, 400, 140))
    assert brightest(drawn) == pytest.approx((350, 135), abs=5)


@pytest.fixture
def field(tmp_path):
    for name in ("a/same.png", "b/same.png", "b/same.bmp", f"b/-{'é' * 100} x?.png"):
        (tmp_path / "field" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(1)[0]).save(tmp_path / "field" / name)
    (tmp_path / "field/b/broken.png").write_bytes(b"broken")
    return tmp_path / "field"


def test_the_command_names_a_file_of_its_own_for_each_readable_row(command, field, tmp_path):
    tiny = model_of(Classifier(create_backbone("test_resnet", 32, "none"), 3))
    tiny.save(run := tmp_path / "run")
    (folder := tmp_path / "maps").mkdir()
    (folder / "same.jpg").write_text("mine")
    for _ in range(2):
        command("predict", run, field, "--out", tmp_path / "out.csv", "--maps", folder)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8").splitlines()))
    files = {Path(row["map"]) for row in rows if not row["error"]}
    assert [row["map"] for row in rows if row["error"]] == [""]
    assert len(files) == 4
    assert set(folder.iterdir()) == files | {folder / "same.jpg"}
    assert (folder / "same.jpg").read_text() == "mine"


def test_a_map_that_was_edited_is_not_replaced(field, tmp_path):
    edited = Path(tiny_model().predict(field / "a", maps=tmp_path / "maps")[0].map)
    Image.open(edited).rotate(90).save(edited)
    before = edited.read_bytes()
    with pytest.raises(anyshift.UserError, match="is not a heat map as anyshift wrote it"):
        tiny_model().predict(field, maps=tmp_path / "maps")
    assert [file.read_bytes() for file in edited.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("place", "cause"),
    [(".", "read as images"), ("a/maps", "read as images"), ("a/same.png", "file")],
)
def test_maps_do_not_go_among_the_inputs(field, place, cause):
    before = set(field.rglob("*"))
    with pytest.raises(anyshift.UserError, match=cause):
        tiny_model().predict([field], maps=field / place)
    assert set(field.rglob("*")) == before
