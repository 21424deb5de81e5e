import csv
import dataclasses
import logging

import numpy as np
import pytest
import torch

import anyshift
from anyshift.adapters import ADAPTERS
from tests.serving.models import edited, tiny_model


def test_the_temperature_changes_confidences_and_no_label(stripes_run, stripes_folder):
    model = anyshift.load(stripes_run)
    cold, hot = (anyshift.predict(edited(model, temperature=t), stripes_folder) for t in (1, 5))
    assert [p.label for p in cold] == [p.label for p in hot]
    assert all(c.confidence > h.confidence > 1 / 3 for c, h in zip(cold, hot, strict=True))


def test_rounding_at_a_high_temperature_keeps_the_winner():
    site = tiny_model().active_site

    def probabilities(logits, temperature):
        hot = dataclasses.replace(site, classes=("a", "b"), temperature=temperature)
        return hot.answer(None, torch.tensor([logits])).probabilities[0]

    assert probabilities([1.0, 1.000001], 1000).argmax() == 1
    assert probabilities([0, 2 * np.log(3)], 2).tolist() == pytest.approx([0.25, 0.75])


def test_predict_surveys_every_input_first_and_logs_the_decision(
    stripes_run, stripes_folder, monkeypatch, caplog
):
    seen = []

    def survey(self, batches):
        seen.extend(sum(map(len, batches())) for _ in range(2))

    monkeypatch.setattr(ADAPTERS["ttbn"], "survey", survey)
    monkeypatch.setattr(ADAPTERS["ttbn"], "decision", lambda self: f"Saw {seen}")
    with caplog.at_level(logging.INFO, "anyshift"):
        anyshift.predict(stripes_run, stripes_folder, adapt="ttbn")
    assert "Saw [48, 48]" in caplog.messages


def test_an_abstention_keeps_its_row_and_differs_from_an_unreadable_file(
    stripes_run, stripes_folder, tmp_path, command
):
    broken, out = tmp_path / "broken.png", tmp_path / "out.csv"
    broken.write_bytes(b"no image")
    plain = anyshift.predict(stripes_run, stripes_folder)
    least = sorted(p.confidence for p in plain)[10]
    code, _, messages = command(
        "predict", stripes_run, stripes_folder, broken, "--out", out, "--min-confidence", least
    )
    assert code == 0
    assert "1 of them for unreadable files; abstained on 10" in messages
    *rows, unread = csv.DictReader(out.read_text().splitlines())
    assert [(r["label"], r["abstained"], r["guess"], r["error"]) for r in rows] == [
        ("", "yes", p.label, "") if p.confidence < least else (p.label, "no", "", "") for p in plain
    ]
    assert (unread["label"], unread["abstained"], bool(unread["error"])) == ("", "no", True)


@pytest.mark.parametrize("least", [90, -0.1, float("nan")])
def test_a_threshold_that_is_no_fraction_is_refused(stripes_run, stripes_folder, least):
    with pytest.raises(anyshift.UserError, match="between 0 and 1"):
        anyshift.predict(stripes_run, stripes_folder, min_confidence=least)
