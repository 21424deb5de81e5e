"""Every kind of model, unfinished run and study that the last release of format 1 stored."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import anyshift
from tests.planning import set_planner
from tests.stored.writing_field import ENCODERS, STOP_AFTER, answers, stream_answers, study, train

INT8 = ["default", "default-split", "default-field", "default-max-error"]
INT8 += ["updated", "updated-max-error", "updated-min-recall"]
MODELS = [*INT8, "l2gp", "l2gp-ttbn", "l2gp-updated", "wrapped"]
# How far a probability may move. A processor without 8-bit arithmetic moves one by up to 0.036.
ROUNDING, INT8_ROUNDING = 1e-3, 0.05


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1-field")
    shutil.unpack_archive(Path(__file__).with_name("format-1-field.zip"), folder)
    return folder


@pytest.fixture
def expected(archive, monkeypatch, caplog):
    """What the release said of the files in the current folder. Tests share that folder."""
    monkeypatch.chdir(archive)
    caplog.set_level(logging.INFO, "anyshift")
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def tiny_planner(monkeypatch):
    set_planner(monkeypatch, encoders=tuple(name for name, _ in ENCODERS))


def probabilities(rows):
    return np.array([list(row["probabilities"].values()) for row in rows])


def near_a_boundary(row, rule, tolerance):
    """Return whether rounding could change this image's label, or whether it is withheld."""
    *_, second, first = sorted(row["probabilities"].values())
    gaps = [(first - second) / 2]
    if rule:
        gaps += [first - rule["min_confidence"]]
        gaps += [row["probabilities"][name] - x for name, x in rule["class_thresholds"].items()]
    return min(map(abs, gaps)) <= tolerance


def assert_answers(found, stored, tolerance):
    known = stored["answers"]
    assert probabilities(found) == pytest.approx(probabilities(known), abs=tolerance)
    # Novelty ranks a distance among those of a few dozen images, which magnifies rounding.
    novelty = [row["novelty"] for row in known]
    assert [row["novelty"] for row in found] == pytest.approx(novelty, abs=0.01 + 3 * tolerance)
    clear = [
        (new, old)
        for new, old in zip(found, known, strict=True)
        if not near_a_boundary(old, stored.get("rule"), tolerance)
    ]
    assert len(clear) > len(known) / 2
    for new, old in clear:
        assert (new["label"], new["guess"]) == (old["label"], old["guess"])
        assert new["confidence"] == pytest.approx(old["confidence"], abs=tolerance)


def assert_keeps(found, stored):
    """Assert that `found` holds all of `stored`. A later release may add keys at any depth."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_keeps(found[key], value)
    elif isinstance(stored, list):
        for new, old in zip(found, stored, strict=True):
            assert_keeps(new, old)
    else:
        assert found == stored


def assert_whole(model, run, stored):
    assert (list(model.classes), model.temperature) == (stored["classes"], stored["temperature"])
    assert_keeps(model.rule and model.rule.model_dump(mode="json"), stored["rule"])
    for kind, record in stored["history"].items():
        assert_keeps(model.info.get(kind) or None, record)
    assert_answers(answers(model), stored, INT8_ROUNDING if run in INT8 else ROUNDING)


def written_at(folder):
    """Return when each file of weights under `folder` was last written."""
    times = {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.safetensors")}
    assert times
    return times


@pytest.mark.parametrize("run", MODELS)
def test_a_stored_model_opens_whole_and_stays_so_when_it_is_saved_again(expected, run, tmp_path):
    model = anyshift.load(run)
    assert_whole(model, run, expected["models"][run])
    model.save(tmp_path)
    again = anyshift.load(tmp_path)
    assert_whole(again, run, expected["models"][run])
    assert again.fingerprint == model.fingerprint


def test_stored_models_that_differ_keep_different_fingerprints(expected):
    assert len({anyshift.load(run).fingerprint for run in expected["models"]}) == len(MODELS)


@pytest.mark.parametrize("run", ["default", "l2gp", "wrapped"])
def test_a_stored_model_still_knows_its_source(expected, run):
    found = anyshift.estimate(run, "field", adapt="none", device="cpu").to_dict()
    for key in ("source_accuracy", "shift", "unfamiliar"):
        assert found[key] == pytest.approx(expected["models"][run]["estimate"][key], abs=0.05)


@pytest.mark.parametrize("run", ["updated", "l2gp-updated"])
def test_a_stored_updated_model_is_updated_again_with_its_old_labels(expected, run, tmp_path):
    (before,) = expected["models"][run]["history"]["updates"]
    model = anyshift.update(run, "field", labels="sample.csv", out=tmp_path, device="cpu")
    first, second = model.info["updates"]
    assert_keeps(first, before)
    assert (first["labelled"], first["new_classes"]) == (32, ["white"])
    assert (second["labelled"], second["new_classes"]) == (32 + 80, [])


@pytest.mark.parametrize("run", ["updated", "updated-max-error", "l2gp-updated"])
def test_a_stored_updated_model_refuses_the_labels_it_learnt_as_a_sample(expected, run, tmp_path):
    with pytest.raises(anyshift.UserError, match="32 labels that the model has learnt from"):
        anyshift.calibrate(run, "field", labels="labels.csv", out=tmp_path, device="cpu")


def test_a_stored_default_model_refuses_its_training_images_as_a_sample(expected, tmp_path):
    rows = [f"{file.absolute()},red" for file in Path("images", "red").iterdir()]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]), "utf-8")
    with pytest.raises(anyshift.UserError, match="32 labels that the model has learnt from"):
        anyshift.calibrate("default", "images", labels=labels, out=tmp_path / "out", device="cpu")


def test_a_stored_sample_gives_the_rule_that_it_gave(expected, tmp_path):
    options = {"labels": "sample.csv", "min_recall": {"red": 0.85}, "device": "cpu"}
    rule = anyshift.calibrate("updated", "field", out=tmp_path, **options).rule
    stored = expected["models"]["updated-min-recall"]["rule"]["class_thresholds"]
    assert rule.class_thresholds == pytest.approx(stored, abs=INT8_ROUNDING)


@pytest.mark.parametrize("run", ["default", "default-split", "l2gp"])
def test_a_stored_finished_run_is_not_trained_again(expected, tiny_planner, run, caplog):
    before = written_at(run)
    train(run)
    assert "already holds this run" in caplog.text
    assert written_at(run) == before


def test_a_run_that_was_stopped_while_embedding_finishes(expected, tiny_planner, tmp_path):
    model = train("stopped-embedding", shutil.copytree("stopped-embedding", tmp_path / "run"))
    # It is trained today, with texture features that change its novelty and not its answers.
    stored = probabilities(expected["models"]["default"]["answers"])
    assert probabilities(answers(model)) == pytest.approx(stored, abs=INT8_ROUNDING)


def test_a_run_that_was_stopped_while_fine_tuning_ends_where_its_release_did(
    expected, tiny_planner, tmp_path, caplog
):
    train("stopped-tuning", out := shutil.copytree("stopped-tuning", tmp_path / "run"))
    assert f"Resuming from step {STOP_AFTER}" in caplog.text
    assert_answers(answers(out, "stripes-field"), expected["stopped-tuning"], 5 * ROUNDING)


@pytest.mark.parametrize("tables_only", [True, False])
def test_a_stored_study_rebuilds_its_tables_and_is_not_run_again(expected, tables_only):
    before, results = written_at("study"), sorted(Path("study/results").rglob("*"))
    shutil.rmtree("study/tables")
    found = study(tables_only=tables_only).to_dict()
    assert not found["failed"]
    for table, stored in zip(found["tables"], expected["study"]["tables"], strict=True):
        assert (table["header"], table["rows"]) == (stored["header"], stored["rows"])
    assert list(Path("study/tables").glob("*.md"))
    assert (written_at("study"), sorted(Path("study/results").rglob("*"))) == (before, results)


def test_a_stored_stream_goes_on_where_its_server_stopped(expected, tmp_path):
    found = stream_answers(shutil.copytree("state", tmp_path / "state"), "blue")
    assert found["images"] == expected["stream"]["images"] == 60
    known = probabilities(expected["stream"]["predictions"])
    assert probabilities(found["predictions"]) == pytest.approx(known, abs=ROUNDING)


def test_an_updated_model_that_has_lost_its_memory_proves_nothing(expected, tmp_path):
    model = shutil.copytree(Path("updated"), tmp_path / "updated")
    (model / "memory.safetensors").unlink()
    with pytest.raises(anyshift.UserError, match=r"has lost its memory\.safetensors"):
        anyshift.calibrate(model, "field", labels="sample.csv", out=tmp_path / "safe")


def test_a_guarantee_that_was_proven_in_int8_is_not_exported_until_it_is_proven_again(expected):
    with pytest.raises(anyshift.UserError, match="Run `anyshift calibrate` again"):
        anyshift.export("updated-max-error", "model.onnx")
    assert not Path("model.onnx").exists()
