import shutil

import numpy as np
import pytest
import torch

import anyshift
from anyshift.report import mistakes, write_report
from anyshift.report.misses import miss_curves
from anyshift.report.mistakes import by_confusion, doubted
from tests.planning import small_world, tints  # noqa: F401
from tests.report.answers import answered
from tests.report.pages import read, sections, text, texts
from tests.tiny import write_folders


def test_every_mistake_is_listed_and_a_rare_confusion_keeps_its_pictures(monkeypatch):
    monkeypatch.setattr(mistakes, "MOST_PICTURES", 5)
    found = answered("abc", [2] * 2 + [0] * 20 + [1], [0] * 2 + [1] * 21)
    groups = by_confusion(found, found.mistakes)
    assert [(*key, len(x)) for key, x in groups.items()] == [("a", "b", 20), ("c", "a", 2)]
    assert [sum(bool(card.picture) for card in x) for x in groups.values()] == [3, 2]
    assert {card.path for x in groups.values() for card in x} == set(found.images.paths[:22])


def test_a_label_is_doubted_only_against_an_answer_that_is_sure_for_its_class():
    first = torch.tensor([0.9, 0.9, 0.3, 0.05, 0.1, 0.1, 0.45])
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 1])
    found = doubted(torch.stack([first, 1 - first], 1), labels)
    assert found.nonzero()[:, 0].tolist() == [3]  # the second class's own mean is 0.78


@pytest.mark.usefixtures("small_world")
def test_the_sources_wrong_labels_are_shown_with_their_paths(tmp_path):
    source = write_folders(tints(45), tmp_path / "source")
    wrong = (source / "c0" / "000.png").rename(source / "c1" / "000.png")
    anyshift.train(source, tmp_path / "run")
    section = sections(read(write_report(tmp_path / "run", tmp_path / "a.html")))["labels"]
    assert texts(section, "summary") == ["c1 taken for c0 (1)"]
    assert texts(section, "small") == [str(wrong)]

    shutil.rmtree(source)
    section = sections(read(write_report(tmp_path / "run", tmp_path / "a.html")))["labels"]
    assert "For 1 of them" in text(section) and "cannot be shown" in text(section)


def test_the_curve_of_misses_is_that_of_every_threshold():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [200, 20])
    scores = rng.normal(2 * labels - 1.5)
    (curve,) = miss_curves(answered(["good", "bad"], labels, np.stack([0 * scores, scores], 1)))
    good, bad = scores[:200], scores[200:]
    assert curve.name == "bad"
    assert curve.now == pytest.approx(((good > 0).mean(), (bad < 0).mean()))
    assert curve.auroc == pytest.approx((bad[:, None] > good).mean())
    assert curve.misses_at(0.05) == pytest.approx((bad <= np.sort(good)[-11]).mean())


def test_several_kinds_of_defect_also_get_one_curve_together():
    labels, answers = [0] * 16 + [1, 1, 2, 2], [0] * 15 + [1, 1, 2, 0, 0]
    curves = miss_curves(answered(["good", "dent", "crack"], labels, answers))
    assert [curve.name for curve in curves] == ["anything but good", "crack", "dent"]
    assert curves[0].now == (1 / 16, 2 / 4)
    assert not miss_curves(answered("ab", [0, 0], [0, 1]))
