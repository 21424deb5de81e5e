"""Small defects in large frames, from training to the server, on a tiny untrained encoder."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import anyshift
from anyshift import UserError
from anyshift.data import load_images
from anyshift.serving.app import create_app
from anyshift.serving.streams import Streams
from anyshift.training.diagnosis import at_chance
from anyshift.training.settings import parse_settings
from tests.frames import FRAME, frame, write_frames
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.sites import fill

MANUAL = Path(__file__).parents[2] / "docs" / "defects.md"

pytestmark = pytest.mark.usefixtures("small_world")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("frames")
    write_frames(root / "source", {"ok": 20, "pit": 20})
    write_frames(root / "field", {"ok": 20, "pit": 20}, seed=1)
    write_frames(root / "later", {"ok": 12, "pit": 6, "stain": 6}, seed=2)
    return root


@pytest.fixture(scope="module")
def model(data, tiny_siglip, tiny_vit):
    with pytest.MonkeyPatch.context() as patch:
        set_planner(patch, encoders=(tiny_siglip, tiny_vit))
        return anyshift.train(data / "source", data / "model")


def boxes(folder):
    rows = list(csv.reader((folder.parent / f"{folder.name}.csv").open()))[1:]
    return {path: np.array(box, float) for path, *box in rows}


def hits(predictions, folder):
    """The share of the defects within ten pixels of the place that is given."""
    places = {p.path: np.array([p.x, p.y]) for p in predictions}
    gaps = [abs(places[path] - (b[:2] + b[2:]) / 2).max() for path, b in boxes(folder).items()]
    return np.mean(np.array(gaps) <= 10)


def balanced(model, folder):
    return anyshift.evaluate(model, folder).targets[0].balanced_accuracy


def test_labels_alone_find_a_small_defect_that_the_whole_image_hides(model, data, tmp_path):
    whole = anyshift.train(data / "source", tmp_path / "whole", tile=0)
    assert balanced(whole, data / "field") < 0.8 and balanced(model, data / "field") >= 0.95
    assert hits(model.predict(data / "field"), data / "field") >= 0.9
    assert whole.predict(data / "field")[0].x is None
    assert any("192 x 128 px is read whole and as" in x for x in model.info["auto"]["reasons"])


def test_a_strip_keeps_its_shape(tmp_path):
    for seed, name in enumerate(("source", "field")):
        write_frames(tmp_path / name, {"good": 20, "pit": 20}, seed, size=(512, 32))
    model = anyshift.train(tmp_path / "source", tmp_path / "model")
    assert model.decoding.tile == 32 and balanced(model, tmp_path / "field") >= 0.95
    assert hits(model.predict(tmp_path / "field"), tmp_path / "field") >= 0.9


def test_small_images_get_no_tiles(tmp_path, caplog):
    assert anyshift.train(tints(), tmp_path).active_site.patches is None
    assert "tile" not in caplog.text.replace(str(tmp_path), "")


def test_large_images_keep_no_tiles_that_do_not_help_and_failure_names_the_resolution(
    tmp_path, caplog
):
    rng = np.random.default_rng(0)
    pictures = [frame("ok", rng)[0] for _ in range(40)]
    model = anyshift.train((pictures, ["a", "b"] * 20), tmp_path / "default")
    assert model.decoding.tile is None and "Tiles did not clearly beat" in caplog.text
    assert "192 x 128 pixels and are read at 1/6" in caplog.text
    scores, images = {"balanced_accuracy": 0.5, "loss": 0.7}, load_images(pictures, model.decoding)
    labelled = images.replace(classes=("a", "b"), labels=np.arange(40) % 2)
    advice = at_chance(scores, labelled, 10, parse_settings({}))
    assert "192 x 128 pixels and are read at 1/6" in advice and "--epochs" not in advice


def test_marks_on_some_images_teach_several_kinds(tmp_path):
    write_frames(tmp_path / "source", {"ok": 16, "pit": 16, "stain": 16})
    write_frames(tmp_path / "field", {"ok": 10, "pit": 10, "stain": 10}, seed=1)
    rows = (marks := tmp_path / "source.csv").read_text().splitlines()
    marks.write_text("\n".join(rows[::3]))
    model = anyshift.train(tmp_path / "source", tmp_path / "model", marks=marks)
    assert model.active_site.patches.kinds.tolist() == [1, 2]
    assert balanced(model, tmp_path / "field") >= 0.9
    assert hits(model.predict(tmp_path / "field"), tmp_path / "field") >= 0.9
    marks.write_text("\n".join(rows))
    with pytest.raises(UserError, match="marks"):
        anyshift.train(tmp_path / "source", tmp_path / "model", marks=marks)


def test_the_place_counts_from_the_corner_of_the_original_and_not_of_the_region(data, tmp_path):
    model = anyshift.train(data / "source", tmp_path, region="64,32,192,128", tile=32)
    picture = np.array(frame("ok", np.random.default_rng(5))[0])
    picture[80:85, 150:155] = picture[10:15, 10:15] = 0
    (found,) = model.predict(picture)
    assert abs(found.x - 152) <= 8 and abs(found.y - 82) <= 8


def test_an_image_has_one_answer_alone_in_a_folder_and_from_the_server(model, data):
    among = model.predict(data / "field", details=True)[-1]
    (alone,) = anyshift.load(data / "model").predict(among.path, details=True)
    with TestClient(create_app(Streams(model))) as client:
        content = Path(among.path).read_bytes()
        served = [client.post(f"/predict{x}", content=content).json() for x in ("", "?stream=a")]
    for answer in (vars_of(alone), *(x["predictions"][0] for x in served)):
        assert (answer["label"], answer["x"], answer["y"]) == ("pit", among.x, among.y)
        assert answer["confidence"] == pytest.approx(among.confidence, abs=1e-4)


def vars_of(prediction):
    return {key: getattr(prediction, key) for key in ("label", "confidence", "x", "y")}


def test_details_and_maps_show_the_place(model, data, tmp_path):
    for _ in range(2):  # earlier predictions may be replaced
        found = anyshift.predict(
            model, data / "field/pit", out=tmp_path / "p.csv", details=True, maps=tmp_path / "maps"
        )
    row = next(csv.DictReader((tmp_path / "p.csv").open()))
    assert (int(row["x"]), int(row["y"])) == (found[0].x, found[0].y)
    heat = np.array(Image.open(found[0].map))[..., 0]
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    assert heat.shape == FRAME[::-1] and max(abs(x - found[0].x), abs(y - found[0].y)) <= 12


def test_an_image_of_too_many_tiles_is_refused_with_the_limit(model):
    found = model.predict([Image.new("RGB", (3000, 3000)), Image.new("RGB", (20, 9))])
    assert "the limit is 256" in found[0].error and found[1].label


@pytest.mark.parametrize("region", [None, "8,0,190,100"])
def test_the_exported_file_takes_any_size_and_gives_the_place(region, data, tmp_path, monkeypatch):
    source = data / ("source/ok" if region else "source")
    images = ([*map(Image.open, sorted(source.iterdir()))], ["ok"] * 20) if region else source
    model = anyshift.train(images, tmp_path / "m", tile=32, region=region, precision="float32")
    monkeypatch.chdir(tmp_path)
    assert anyshift.export(model, "model.onnx", data=data / "field").agreement >= 0.95
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    for size in [FRAME, (333, 101)] + [(30, 20), (40, 400)] * (not region):
        frame("pit", np.random.default_rng(3), size)[0].save(picture := "frame.png")
        exec(example, found := {})
        probabilities, place = found["probabilities"], found["place"]
        (expected,) = model.predict(picture, details=True)
        assert probabilities[0, 0] == pytest.approx(expected.probabilities["ok"], abs=0.03)
        assert place[0] == pytest.approx([expected.x, expected.y], abs=1)


def test_update_learns_a_new_kind_and_keeps_the_old_one_without_the_source(data, tmp_path):
    model = anyshift.train(data / "source", tmp_path / "model", tile=32)
    later, marks, run = data / "later", data / "later.csv", tmp_path / "model"
    updated = anyshift.update(run, later, labels=later, marks=marks, out=tmp_path / "a")
    write_frames(tmp_path / "test", {"ok": 10, "pit": 10, "stain": 10}, seed=7)
    assert balanced(anyshift.load(tmp_path / "a"), tmp_path / "test") >= 0.9
    assert hits(updated.predict(tmp_path / "test"), tmp_path / "test") >= 0.9
    assert updated.at_site("source").fingerprint == model.fingerprint
    field = data / "field"
    again = anyshift.update(tmp_path / "a", field, labels=field, out=tmp_path / "b")
    assert balanced(again, tmp_path / "test") >= 0.9
    (tmp_path / "a" / "patches.safetensors").unlink()
    assert anyshift.load(tmp_path / "a").fingerprint == updated.fingerprint
    with pytest.raises(UserError, match="would forget the defects"):
        anyshift.update(tmp_path / "a", field, labels=field, out=tmp_path / "c")


def test_good_parts_alone_flag_defects_and_grow_into_a_classifier(data, tmp_path, caplog):
    write_frames(tmp_path / "good", {"ok": 24})
    write_frames(tmp_path / "many", {"ok": 100, "pit": 10}, seed=4)
    model = anyshift.train(tmp_path / "good", tmp_path / "m", max_false_alarms=0.1)
    assert model.classes == ("ok", "anomaly") and "about 10% of new good parts" in caplog.text
    recall = anyshift.evaluate(model, tmp_path / "many").targets[0].recall
    assert 0.75 <= recall["ok"] < 1 and recall["anomaly"] >= 0.9
    assert anyshift.estimate(model, data / "field").accuracy is None
    sample = tmp_path / "sample.csv"
    anyshift.estimate(model, tmp_path / "many", sample=sample, sample_size=110)
    fill(sample, lambda path: Path(path).parent.name)
    found = anyshift.estimate(model, tmp_path / "many", labels=sample)
    assert found.accuracy == pytest.approx((100 * recall["ok"] + 10 * recall["anomaly"]) / 110)

    good = shutil.copytree(data / "field/ok", tmp_path / "passed/ok").parent
    moved = anyshift.update(model, data / "field", labels=good, out=tmp_path / "moved")
    assert moved.classes == ("ok", "anomaly") and balanced(moved, tmp_path / "many") >= 0.85
    grown = anyshift.update(model, data / "later", labels=data / "later", out=tmp_path / "grown")
    assert grown.info["updates"][-1]["max_false_alarms"] == 0.1
    grown = anyshift.update(moved, data / "later", labels=data / "later", out=tmp_path / "again")
    assert grown.classes == ("ok", "pit", "stain") and balanced(grown, tmp_path / "many") >= 0.9


def test_the_rest_of_the_loop_takes_a_tiled_model(model, data, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, field = data / "model", data / "field"
    sample = write_frames(tmp_path / "sample", {"ok": 30, "pit": 30}, seed=9)
    anyshift.estimate(run, sample, sample="sample-labels.csv", sample_size=60)
    fill("sample-labels.csv", lambda path: Path(path).parent.name)
    for line in (
        f"estimate {run} {field}",
        f"label {run} {field} --labels labels.csv --count 6 --no-page",
        f"adapt {run} {field} --shares even --site north --out adapted",
        "calibrate adapted sample --labels sample-labels.csv --min-recall pit=0.8 --out proven",
        f"compare {run} proven --data {field}",
        f"report proven --data {field} --out report.html",
    ):
        code, _, said = command(*line.split())
        assert code == 0, said
    assert balanced(anyshift.load("proven"), field) >= 0.9
    untrained = "--backbone test_resnet --set weights=none"
    for line, cause in {
        f"predict {run} {field} --adapt tent --out p.csv": "reads each image as tiles",
        f"distill {run} {field} --out small --size 32 {untrained}": "small defects",
        f"evaluate {run} {field} --corrupt fog:1": "tiles",
    }.items():
        code, _, said = command(*line.split())
        assert code == 2 and cause in said, said


def test_a_whole_image_model_takes_photographs_and_says_when_it_meets_a_strip(stripes_run, caplog):
    model = anyshift.load(stripes_run)
    model.predict([Image.new("RGB", size) for size in [(1920, 1080), (600, 1300)]])
    assert "shape" not in caplog.text
    model.predict(Image.new("RGB", (1200, 100)))
    assert "quite another shape" in caplog.text and "1200 x 100" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tile": 3}, "--tile is a tile's side"),
        ({"tile": 0, "marks": "m.csv"}, "needs tiles"),
        ({"max_false_alarms": 0.1}, "for good parts alone"),
        ({"tile": 32, "method": "erm"}, "--tile is for --method auto"),
        ({"tile": 32, "min_speed": 50}, "leave out --min-speed"),
    ],
)
def test_settings_that_cannot_hold_together_are_refused(settings, cause, data, tmp_path):
    with pytest.raises(UserError, match=cause):
        anyshift.train(data / "source", tmp_path, **settings)
