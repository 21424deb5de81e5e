"""Files that the first release wrote must keep opening, and give the same answers."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import anyshift
from anyshift.training.source import training_split
from tests.stored.writing import STOP_AFTER, own_module, probabilities, train_own


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def expected(stored, run):
    return np.array(json.loads((stored / "probabilities.json").read_text())[run])


@pytest.mark.parametrize(
    ("run", "adapter"), [("timm", "none"), ("erm", "none"), ("l2gp", "ttbn"), ("iai", "none")]
)
def test_a_stored_model_predicts_the_same(stored, run, adapter):
    model = anyshift.load(stored / run, backbone=None if run == "timm" else own_module())
    assert (model.classes, model.adapter) == (("across", "down", "grid"), adapter)
    rows = expected(stored, run)
    # As logarithms, so that a saturated softmax hides nothing.
    assert np.log(probabilities(model, stored)) == pytest.approx(np.log(rows), abs=1e-3)
    predictions = anyshift.predict(model, stored / "field", device="cpu")
    assert [p.label for p in predictions] == [model.classes[index] for index in rows.argmax(1)]
    assert [p.confidence for p in predictions] == pytest.approx(rows.max(1), abs=1e-4)


def test_a_stored_checkpoint_resumes_to_the_model_that_its_release_reached(stored, caplog):
    with caplog.at_level(logging.INFO, "anyshift"):
        model = train_own(stored, "unfinished", "erm")
    assert f"Resuming from step {STOP_AFTER}" in caplog.text
    assert probabilities(model, stored) == pytest.approx(expected(stored, "erm"), abs=1e-3)


def test_a_stored_finished_run_is_not_trained_again(stored):
    before = (stored / "erm" / "model.safetensors").read_bytes()
    train_own(stored, "erm", "erm")
    assert (stored / "erm" / "model.safetensors").read_bytes() == before


def test_a_stored_run_keeps_its_split_where_related_images_would_now_be_grouped(stored):
    for folder in (stored / "images").iterdir():
        for number, file in enumerate(sorted(folder.iterdir())):
            patient = folder / f"patient{folder.name}{number // 4}"
            patient.mkdir(exist_ok=True)
            file.rename(patient / file.name)
    resumed = train_own(stored, "unfinished", "erm")
    assert probabilities(resumed, stored) == pytest.approx(expected(stored, "erm"), abs=1e-3)
    assert len(training_split(resumed, stored / "images").validation) == 3
    assert train_own(stored, "new", "erm").info["data"]["validation_images"] > 3
