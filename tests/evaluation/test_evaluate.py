import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import anyshift
from anyshift import UserError
from anyshift.adapters import ADAPTERS
from anyshift.data import ImageSet
from anyshift.evaluation import evaluate as evaluating
from anyshift.evaluation.metrics import score
from anyshift.model.model import new_model
from anyshift.testing import stripes
from tests.tiny import write_folders

TARGET = stripes(40, seed=3)


def test_scores_by_class_and_group():
    columns = {"subgroup": list("aaabbbb"), "split": list("xxxxxxx")}
    pixels = np.zeros((7, 16, 16, 3), np.uint8)
    images = ImageSet.from_arrays(
        pixels, [0, 0, 0, 0, 1, 1, 2], ["Dog", "cat", "emu"], columns=columns
    )
    result = score(images, ["cat", "dog", "fox"], np.array([1, 1, 1, 2, 0, 2, 0]))
    assert (result.images, result.accuracy, result.known_class_accuracy) == (7, 4 / 7, 4 / 6)
    assert (result.recall, result.balanced_accuracy) == ({"cat": 0.5, "dog": 0.75}, 0.625)
    assert (result.by, result.worst_group_accuracy) == ({"subgroup": {"a": 1, "b": 1 / 4}}, 1 / 4)
    assert result.unknown_classes == {"emu": 1}
    dog, fox = (result.by_class.recall[name] for name in ("dog", "fox"))
    assert (dog.low, dog.high) == pytest.approx(stats.binomtest(3, 4).proportion_ci(0.9))
    assert (fox.images, fox.recall, fox.low, fox.high) == (0, None, 0, 1)
    assert (result.by_class.commonest, result.by_class.constant_accuracy) == ("dog", 4 / 7)


@pytest.mark.parametrize("adapter", list(ADAPTERS))
def test_permuting_the_labels_changes_no_prediction(stripes_run, monkeypatch, adapter):
    predicted = []

    def spy(images, classes, predictions, *rest):
        predicted.append(predictions)
        return score(images, classes, predictions, *rest)

    monkeypatch.setattr(evaluating, "score", spy)
    sets = [TARGET, TARGET.replace(labels=np.random.default_rng(0).permutation(TARGET.labels))]
    options = {"adapt": adapter, "batch_size": 8, "shares": "even" if adapter == "auto" else None}
    accuracies = [anyshift.evaluate(stripes_run, s, **options).accuracy for s in sets]
    assert accuracies[0] != accuracies[1]
    assert predicted[0].tolist() == predicted[1].tolist()
    first, second = (anyshift.predict(stripes_run, s, **options) for s in sets)
    assert first == second
    assert [TARGET.classes.index(p.label) for p in first] == predicted[0].tolist()


def test_a_folders_class_order_does_not_spoil_ttbn(stripes_run, stripes_folder):
    options = {"adapt": "ttbn", "batch_size": 16, "adapter_settings": {"momentum": 1}}
    assert anyshift.evaluate(stripes_run, stripes_folder, **options).accuracy > 0.9
    assert anyshift.evaluate(stripes_run, stripes_folder, order="sorted", **options).accuracy < 0.7


def test_targets_count_equally_and_match_classes_by_name(stripes_run, tmp_path):
    unseen, mixed = write_folders(stripes(48, seed=7), tmp_path / "unseen"), tmp_path / "mixed"
    shutil.copytree(unseen / "grid", mixed / "Grid")
    shutil.copytree(unseen / "down", mixed / "across")  # mislabelled
    shutil.copytree(unseen / "down", mixed / "new")
    result = anyshift.evaluate(stripes_run, unseen, mixed)
    assert [(t.images, t.accuracy) for t in result.targets] == [(48, 1), (48, 1 / 3)]
    assert result.accuracy == pytest.approx(2 / 3)
    assert (result.known_class_accuracy, result.targets[1].unknown_classes) == (0.75, {"new": 16})


def test_targets_that_cannot_be_scored_are_refused(stripes_run, stripes_folder):
    with pytest.raises(UserError, match="none of its classes"):
        anyshift.evaluate(stripes_run, TARGET.replace(classes=("x", "y", "z")))
    with pytest.raises(UserError, match="unlabelled"):
        anyshift.evaluate(stripes_run, stripes_folder / "grid")


def test_corrupted_copies_are_targets(stripes_run):
    result = anyshift.evaluate(stripes_run, TARGET, corrupt=["contrast:5", "frost:1"])
    assert [t.name for t in result.targets] == [
        "stripes+contrast:5",
        "stripes+frost:1 (procedural)",
    ]
    assert result.targets[0].accuracy < anyshift.evaluate(stripes_run, TARGET).accuracy


def test_predict_keeps_a_row_for_every_input_in_order(stripes_run, stripes_folder, tmp_path):
    (tmp_path / "empty.jpg").touch()
    files = [
        stripes_folder / "grid/002.png",
        tmp_path / "empty.jpg",
        stripes_folder / "across/000.png",
    ]
    anyshift.predict(stripes_run, *files, out=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [(r["path"], r["label"], r["error"]) for r in rows] == [
        (str(files[0]), "grid", ""),
        (str(files[1]), "", "empty file"),
        (str(files[2]), "across", ""),
    ]
    assert 1 / 3 < float(rows[0]["confidence"]) <= 1


def test_predict_takes_images_in_memory(stripes_run):
    pixels = TARGET.pixels([0, 1, 2])
    for images in (pixels, [Image.fromarray(p).resize((50, 70)) for p in pixels]):
        assert [p.label for p in anyshift.predict(stripes_run, images)] == list(TARGET.classes)


def test_a_formula_as_a_label_stays_text(stripes_run, tmp_path):
    model = anyshift.load(stripes_run)
    model = new_model(model.classifier, ("=1+1", "b", "c"), model.decoding)
    anyshift.predict(model, TARGET.pixels([0]), out=tmp_path / "out.csv")
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert (header, row.split(",")[1]) == ("path,label,confidence", "'=1+1")


def test_predict_does_not_write_over_its_input(stripes_run, tmp_path):
    (tmp_path / "list.csv").write_text("path\na.png\n")
    with pytest.raises(UserError, match="also an input"):
        anyshift.predict(stripes_run, tmp_path / "list.csv", out=tmp_path / "list.csv")


def test_a_target_is_surveyed_unless_it_is_a_stream(
    command, stripes_run, stripes_folder, monkeypatch
):
    seen = []
    ttbn = ADAPTERS["ttbn"]
    monkeypatch.setattr(ttbn, "survey", lambda _, batches: seen.append(sum(map(len, batches()))))
    monkeypatch.setattr(ttbn, "decision", lambda _: f"[saw] {seen}")
    result = anyshift.evaluate(stripes_run, TARGET, stripes_folder, adapt="ttbn").to_dict()
    assert result["surveyed"]
    assert [target["decision"] for target in result["targets"]] == ["[saw] [40]", "[saw] [40, 48]"]
    seen.clear()
    arguments = "evaluate", stripes_run, stripes_folder, "--adapt", "ttbn"
    assert "stripes: [saw] []" in command(*arguments, "--order", "shuffled")[1]
    assert "seen whole" in command(*arguments)[1]
    assert not anyshift.evaluate(stripes_run, TARGET, adapt="none").surveyed
