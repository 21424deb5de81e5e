import json
import shutil

import numpy as np
import pytest
import torch

import anyshift
from anyshift.encoders.tensors import write_tensors
from anyshift.model.storage import CARD, REFERENCE
from anyshift.testing import stripes
from anyshift.training import calibrating
from anyshift.training.calibrating import calibrated, fit_temperature
from anyshift.training.source import training_split


@pytest.mark.parametrize("true", [0.05, 1.0, 4.0])
def test_the_temperature_that_made_the_labels_is_found(true):
    torch.manual_seed(0)
    honest = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(honest.softmax(1), 1)[:, 0]
    assert fit_temperature(honest * true, labels) == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize("count", [10, 30, 300])
def test_a_perfect_score_earns_the_confidence_of_laplaces_rule(count):
    labels = torch.arange(count) % 3
    logits = 20 * torch.eye(3)[labels]
    confidence = (logits / fit_temperature(logits, labels)).softmax(1).max().item()
    assert confidence == pytest.approx((count + 1) / (count + 2), abs=0.2 / count)


def test_few_or_broken_scores_leave_a_sane_temperature():
    assert fit_temperature(torch.empty(0, 3), torch.empty(0, dtype=torch.long)) == 1
    assert fit_temperature(torch.tensor([[torch.nan, 0]]), torch.tensor([0])) == 1
    for label in (0, 1):
        assert 1 < fit_temperature(torch.tensor([[3.0, 0]]), torch.tensor([label])) < 10


def test_a_run_remembers_its_validation_images(stripes_run):
    model = anyshift.load(stripes_run)
    held_out, classifier = training_split(model)[1], model.classifier
    with torch.no_grad():
        features = classifier.features(classifier.prepare(held_out.pixels(slice(None))))
        assert model.temperature == pytest.approx(
            fit_temperature(classifier.head(features), torch.tensor(held_out.labels)), rel=1e-2
        )
    torch.testing.assert_close(classifier.reference.features, features, atol=1e-4, rtol=1e-4)
    assert classifier.reference.labels.tolist() == held_out.labels.tolist()


def test_calibrating_caps_the_reference_and_changes_nothing_else(stripes_run, monkeypatch):
    monkeypatch.setattr(calibrating, "MAX_IMAGES", 7)
    model = anyshift.load(stripes_run)
    reference, stored = model.classifier.reference, anyshift.load(stripes_run).classifier
    new = calibrated(model, stripes(30))
    assert len(new.classifier.reference) == 7
    assert model.classifier.reference is reference
    torch.testing.assert_close(new.classifier.state_dict(), stored.state_dict(), atol=0, rtol=0)


def test_saving_without_a_reference_drops_an_earlier_one(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    calibrated(anyshift.load(run), stripes(3).subset(np.arange(0))).save(run)
    model = anyshift.load(run)
    assert (model.temperature, model.classifier.reference) == (1, None)


def test_a_model_from_before_calibration_opens(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    card = json.loads((run / CARD).read_text())
    del card["temperature"]
    (run / CARD).write_text(json.dumps(card))
    (run / REFERENCE).unlink()
    model = anyshift.load(run)
    assert (card["format"], model.temperature, model.classifier.reference) == (1, 1, None)


def test_a_foreign_or_damaged_reference_is_named(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    write_tensors(run / REFERENCE, {"features": torch.ones(2, 5), "labels": torch.zeros(2)})
    with pytest.raises(anyshift.UserError, match=r"reference\.safetensors: does not belong"):
        anyshift.load(run)
    (run / REFERENCE).write_bytes(b"cut")
    with pytest.raises(anyshift.UserError, match=r"damaged.*delete it"):
        anyshift.load(run)
