import json
import shutil

import numpy as np
import pytest
import torch

import anyshift
from anyshift.data import Decoding
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.tensors import write_tensors
from anyshift.heads.temperature import fit_temperature
from anyshift.model.model import new_model
from anyshift.model.storage import CARD, REFERENCE
from anyshift.testing import stripes
from anyshift.training import calibrating
from anyshift.training.calibrating import calibrated
from anyshift.training.source import training_split
from tests.serving.models import without_source
from tests.tiny import tiny_backbone


def test_a_run_remembers_its_validation_images(stripes_run):
    model = anyshift.load(stripes_run)
    held_out, classifier = training_split(model)[1], model.classifier
    with torch.no_grad():
        features = classifier.features(classifier.prepare(held_out.pixels(slice(None))))
        assert model.temperature == pytest.approx(
            fit_temperature(classifier.head(features), torch.tensor(held_out.labels)), rel=1e-2
        )
    torch.testing.assert_close(model.active_site.source.features, features, atol=1e-4, rtol=1e-4)
    assert model.active_site.source.labels.tolist() == held_out.labels.tolist()


def test_calibrating_caps_the_reference_and_changes_nothing_else(stripes_run, monkeypatch):
    monkeypatch.setattr(calibrating, "MOST_SOURCE_ROWS", 7)
    model = anyshift.load(stripes_run)
    reference, stored = model.active_site.source, anyshift.load(stripes_run).classifier
    new = calibrated(model, stripes(30))
    assert len(new.active_site.source) == 7
    assert model.active_site.source is reference
    torch.testing.assert_close(new.classifier.state_dict(), stored.state_dict(), atol=0, rtol=0)


def test_without_held_out_images_nothing_is_calibrated():
    model = new_model(Classifier(tiny_backbone(), 3), stripes(3).classes, Decoding(size=32))
    model = calibrated(model, stripes(3).subset(np.arange(0)))
    assert (model.temperature, len(model.active_site.source)) == (1, 0)


def test_saving_without_a_reference_drops_an_earlier_one(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    without_source(anyshift.load(run)).save(run)
    assert len(anyshift.load(run).active_site.source) == 0


def test_a_model_from_before_calibration_opens(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    card = json.loads((run / CARD).read_text())
    site = card.pop("sites")[card.pop("site")]
    del card["outputs"]
    (run / CARD).write_text(json.dumps(card | {"format": 1, "classes": site["classes"]}))
    (run / REFERENCE).unlink()
    model = anyshift.load(run)
    assert (model.temperature, len(model.active_site.source)) == (1, 0)


def test_a_foreign_or_damaged_reference_is_named(stripes_run, tmp_path):
    run = shutil.copytree(stripes_run, tmp_path / "run")
    write_tensors(run / REFERENCE, {"features": torch.ones(2, 5), "labels": torch.zeros(2)})
    with pytest.raises(anyshift.UserError, match=r"reference\.safetensors: does not belong"):
        anyshift.load(run)
    (run / REFERENCE).write_bytes(b"cut")
    with pytest.raises(anyshift.UserError, match=r"damaged.*delete it"):
        anyshift.load(run)
