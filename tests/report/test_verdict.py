import dataclasses
import re
import shlex

import numpy as np
import pytest

import anyshift
from anyshift.data import ImageSet, Manifest
from anyshift.model.history import Score
from anyshift.report import write_report
from anyshift.report.answered import Scoring
from anyshift.report.scoring import score_labelled
from anyshift.report.verdict import Steps, on_target, without_target
from anyshift.testing import stripes
from tests.report.answers import answered
from tests.report.pages import read, sections, tables, text, texts
from tests.serving.models import noise, tiny_model, with_more_sites
from tests.tiny import write_folders

PLAIN = Scoring(None, None, 32, 0, "cpu")


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def judge(model, matrix, **marks):
    """The verdict on answers that have this confusion matrix."""
    cells = np.repeat(np.arange(np.size(matrix)), np.ravel(matrix))
    found = answered("abcd"[: len(matrix)], *np.divmod(cells, len(matrix)), **marks)
    fair = next((part for part in score_labelled(found) if part.fair), None)
    return on_target(found, fair, None, Steps("run", model, PLAIN, "data"))


def opening(page):
    verdict = page.find("body/header/div")
    return text(verdict.find("h2")), text(verdict.find("p")), text(verdict.find("code"))


@pytest.mark.parametrize(
    ("matrix", "headline", "command"),
    [
        ([[20, 60, 0, 0], [0, 19, 61, 0], [0, 0, 19, 61], [62, 0, 0, 18]], "guessing", "update"),
        ([[20, 0, 180], [0, 10, 40], [0, 0, 20]], "guessing", "update"),
        ([[52, 48], [48, 52]], "guessing", "update"),
        ([[190, 0], [10, 0]], "guessing", "update"),
        ([[190, 0], [5, 5]], "too many mistakes", "update"),
        ([[75, 25], [25, 75]], "too many mistakes", "update"),
        ([[100, 0, 0], [0, 100, 0], [30, 0, 70]], "too many mistakes", "update"),
        ([[3, 0], [0, 3]], "too few labels", "report"),
        ([[200, 0], [0, 0]], "too few images of 'b'", "report"),
        ([[200, 0], [0, 2]], "too few images of 'b'", "report"),
        ([[188, 2], [1, 19]], "does well", "label"),
        ([[97, 3], [4, 96]], "does well", "label"),
    ],
)
def test_the_verdict_and_the_next_command_follow_from_the_answers(model, matrix, headline, command):
    verdict = judge(model, matrix)
    assert headline in verdict.headline
    assert verdict.step.command.startswith(f"anyshift {command} run ")
    assert ("calibrate" in verdict.step.advice) == (headline == "does well")


def test_a_rare_class_comes_before_the_accuracy(model):
    assert judge(model, [[190, 0], [7, 3]]).reasons.startswith("Of 10 labelled 'b', it finds 3.")


def test_a_rare_class_that_the_model_lacks_is_the_verdict(model):
    labels = np.repeat([0, 1, 2], [100, 100, 2])
    found = answered("ab", labels % 2, labels % 2)
    found = dataclasses.replace(found, images=found.images.replace(labels=labels, classes="abz"))
    verdict = on_target(found, *score_labelled(found), None, Steps("run", model, PLAIN, "data"))
    assert "lacks" in verdict.headline and "never answer 'z' (2)" in verdict.reasons


def test_learnt_and_chosen_images_never_enter_the_verdict(model):
    right = np.repeat([True, False, True], [150, 60, 150])
    verdict = judge(model, [[150, 30], [30, 150]], learnt=right)
    assert "0.0% of 60 labelled" in verdict.reasons and "leaves out 300" in verdict.reasons
    for marks in {"learnt": True}, {"drawn": False}:
        verdict = judge(model, [[100, 0], [0, 100]], **marks)
        assert "cannot judge" in verdict.headline and "%" not in verdict.reasons


def test_without_a_target_the_source_only_says_whether_training_worked(model):
    def verdict(accuracy):
        score = Score(accuracy=accuracy, balanced_accuracy=accuracy, basis="held-out", images=90)
        sites = {"source": model.active_site.with_history(validation=score)}
        scored = dataclasses.replace(model, sites=sites)
        return without_target(scored, Steps("run", scored, PLAIN))

    assert "not known" in verdict(1).headline and "--data" in verdict(1).step.command
    assert "not learnt" in verdict(0.3).headline and "inspect" in verdict(0.3).step.command


def test_the_next_command_keeps_the_flags_and_replaces_nothing(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "updated").mkdir()
    data, scoring = Manifest("a b.csv", label_column="dx"), PLAIN._replace(names={"x": "y"})
    steps = Steps("run", with_more_sites(model, "north"), scoring, data)
    assert steps.update().command == (
        "anyshift update run 'a b.csv' --labels 'a b.csv' --out updated-2 --site north "
        "--label-column dx --map x=y"
    )
    adapted = Steps("run", model, PLAIN._replace(adapt="auto", shares="even"), "data").deploy()
    assert adapted.command == "anyshift adapt run data --adapt auto --out adapted --shares even"


def test_the_advised_update_runs_and_its_own_images_then_give_no_headline(
    command, stripes_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_folders(stripes(30, seed=1).replace(classes=("down", "grid", "across")), tmp_path / "a b")
    headline, _, advised = opening(read(write_report(stripes_run, "1.html", "a b")))
    assert "no better than guessing" in headline
    assert "anyshift calibrate" not in (tmp_path / "1.html").read_text("utf-8")
    assert command(*shlex.split(advised)[1:])[0] == 0

    page = read(write_report("updated", "2.html", "a b"))
    assert "cannot judge" in opening(page)[0]
    assert "%" not in text(page.find("body/header"))
    assert tables(sections(page)["accuracy"])[0][1][0] == "a b, learnt from"


def test_unlabelled_images_get_the_estimate_and_the_pictures_to_look_at(model, tmp_path):
    field = ImageSet.from_arrays(noise(60, high=200))
    page = read(write_report(model, tmp_path / "a.html", field, shares="dög=0.5"))
    found, answers = sections(page), anyshift.predict(model, field)
    assert list(found)[:5] == ["estimate", "answers", "unsure", "novel", "maps"]
    assert opening(page)[2].startswith("anyshift label RUN IMAGES --labels")

    expected = anyshift.estimate(model, field, shares="dög=0.5")
    interval = f"{expected.low:.0%} to {expected.high:.0%}"
    assert texts(found["estimate"], "b")[:2] == [interval, f"{expected.shift:.2f}"]
    count = sum(answer.label == "dög" for answer in answers)
    assert ["dög", f"{count / 60:.1%} ({count})", "50.0%"] in tables(found["answers"])[0]
    least_sure = sorted(answers, key=lambda answer: answer.confidence)[:12]
    assert texts(found["unsure"], "small") == [answer.path for answer in least_sure]


def test_a_partly_labelled_set_is_scored_on_its_labels_and_estimated_whole(stripes_run, tmp_path):
    field = stripes(60, seed=1)
    field = field.replace(labels=np.where(np.arange(60) < 21, field.labels, -1))
    page = read(write_report(stripes_run, tmp_path / "a.html", field))
    assert re.search("of 21 labelled images.*The other 39 have no label", opening(page)[1])
    assert tables(sections(page)["accuracy"])[0][1][1] == "21"
    assert "60 images" in text(sections(page)["estimate"])


def test_a_test_split_without_labels_is_reported_on(stripes_run, tmp_path):
    splits = np.repeat(["train", "test"], [6, 24])
    data = stripes(30, seed=1).replace(columns={"split": splits})
    data = data.replace(labels=np.where(splits == "train", data.labels, -1))
    page = read(write_report(stripes_run, tmp_path / "a.html", data))
    assert "24 images" in text(sections(page)["estimate"])


def test_folders_that_are_no_classes_are_read_as_unlabelled(stripes_run, tmp_path):
    days = stripes(21, seed=1).replace(classes=("mon", "tue", "wed"))
    page = read(write_report(stripes_run, tmp_path / "a.html", days))
    assert "--map OLD=NEW" in opening(page)[1] and "estimate" in sections(page)
