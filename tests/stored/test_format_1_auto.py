"""Models and an unfinished run that the released planner wrote keep their answers."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import anyshift
from anyshift.exporting.graph import Runtime
from anyshift.training.source import training_split
from tests.stored.writing_auto import STOP_AFTER, train_auto

KINDS = {"probe": "probe", "fine-tuned": "linear", "ensemble": "ensemble"}


@pytest.fixture
def answers(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1-auto.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("answers.json").read_text())


def assert_answers(run, adapt, expected, tolerance=1e-4):
    predictions = anyshift.predict(run, "field", adapt=adapt, device="cpu")
    assert [p.label for p in predictions] == [label for label, _ in expected]
    confidences = [confidence for _, confidence in expected]
    assert [p.confidence for p in predictions] == pytest.approx(confidences, abs=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_model_predicts_and_measures_shift_the_same(answers, kind):
    shutil.rmtree("encoder")
    model = anyshift.load(kind)
    assert (model.classifier.name, model.adapter) == (KINDS[kind], "none")
    assert_answers(model, None, answers[kind]["none"])
    assert all(0 <= p.novelty <= 1 for p in anyshift.predict(model, "field"))
    found, expected = anyshift.estimate(model, "field").to_dict(), answers[kind]["estimate"]
    furthest, known = found["least_familiar"][0], expected["least_familiar"][0]
    for key in ("source_accuracy", "shift", "unfamiliar"):  # the estimate itself has been refitted
        assert found[key] == pytest.approx(expected[key], abs=0.03)
    assert furthest["distance"] == pytest.approx(known["distance"], rel=0.02)
    assert len(training_split(model, "images").validation) == len(model.active_site.source)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_finished_run_is_not_trained_again(answers, kind, caplog):
    train_auto(kind, kind)
    assert "already holds this run" in caplog.text


def test_a_stored_model_is_exported_with_its_novelty(answers):
    session = Runtime(anyshift.export("fine-tuned", "model.onnx").path).session
    assert [output.name for output in session.get_outputs()] == ["probabilities", "novelty"]


def test_a_stored_unfinished_run_ends_where_its_release_did(answers, caplog):
    with caplog.at_level(logging.INFO, "anyshift"):
        model = train_auto("unfinished", "fine-tuned")
    assert f"Resuming from step {STOP_AFTER}" in caplog.text
    assert_answers(model, "none", answers["fine-tuned"]["none"], tolerance=2e-3)
