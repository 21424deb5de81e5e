import dataclasses
import json
import shutil

import numpy as np
import pytest

import anyshift
from anyshift.core.files import read_json
from anyshift.field.label_free import (
    CONSTANTS,
    Constants,
    Evidence,
    Signals,
    Verdict,
    assess,
    judge,
    share_bounds,
    signals,
)
from anyshift.heads import neighbours as module
from anyshift.heads.neighbours import SourceNeighbours
from anyshift.model.storage import CARD, REFERENCE
from anyshift.testing import stripes
from anyshift.training.calibrating import calibrated
from experiments import estimates

CENTRES = 5 * np.eye(4, 16)


def world(*, drift=0.0, labels=None, spread=1.0, source=200, classes=np.eye(4)):  # noqa: B008
    """Four clouds under their best head, and its accuracy once they drift towards the first."""
    rng = np.random.default_rng(0)
    source_labels, labels = np.arange(source) % 4, np.arange(400) % 4 if labels is None else labels
    known, features = (
        CENTRES[y] + rng.normal(0, spread, (len(y), 16)) for y in (source_labels, labels)
    )
    features += drift * (np.eye(16)[0] + 2 * np.eye(16)[-1])

    def head(rows):
        odds = np.exp(rows @ CENTRES.T / spread**2)
        return odds / odds.sum(1, keepdims=True) @ classes

    truth, answers = classes.argmax(1), head(features)
    seen = Evidence(known, truth[source_labels], head(known), features, answers, answers.argmax(1))
    return seen, np.mean(answers.argmax(1) == truth[labels])


@pytest.mark.parametrize("spread", [1, 2, 3])
def test_without_a_shift_the_estimate_is_the_true_accuracy(spread):
    seen, truth = world(spread=spread, source=2000, labels=np.arange(2000) % 4)
    verdict = assess(seen)
    assert verdict.accuracy == pytest.approx(truth, abs=0.05)
    assert verdict.low <= truth <= verdict.high
    assert signals(seen).shift < 0.1


def test_errors_that_confidence_misses_are_found_by_the_clusters():
    seen, truth = world(drift=4.5)
    assert signals(seen).atc > truth + 0.05
    assert assess(seen).accuracy == pytest.approx(truth, abs=0.05)


def test_classes_made_of_several_clusters_are_not_taken_for_errors():
    seen, truth = world(drift=2, classes=np.eye(2)[[0, 1, 1, 1]])
    assert assess(seen).accuracy == pytest.approx(truth, abs=0.03)


def test_a_field_of_one_familiar_class_is_no_collapse():
    seen, truth = world(labels=np.zeros(200, int))
    assert assess(seen).accuracy == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"drift": 9}, "collapsed"),
        ({"labels": np.arange(19) % 4}, "at least 20 images"),
        ({"source": 9}, "fewer than 10 source images"),
    ],
)
def test_it_cannot_tell(changes, reason):
    verdict = assess(world(**changes)[0])
    assert (verdict.accuracy, verdict.low, verdict.high) == (None, 0, 1)
    assert reason in verdict.reason


def test_stated_shares_tell_a_collapse_from_a_field_of_one_class():
    collapsed, truth = world(drift=9)
    verdict = assess(dataclasses.replace(collapsed, shares=np.full(4, 0.25)))
    assert verdict.low <= truth <= verdict.high < 0.4
    verdict = assess(dataclasses.replace(collapsed, shares=np.array([0.97, 0.01, 0.01, 0.01])))
    assert verdict.low > 0.9


def test_the_bounds_from_shares_hold_for_any_answers():
    rng = np.random.default_rng(0)
    for _ in range(200):
        truth, answers = (rng.choice(3, 400, p=rng.dirichlet([0.3] * 3)) for _ in range(2))
        answers = np.where(rng.random(400) < rng.random(), truth, answers)
        least, most = share_bounds(answers, np.bincount(truth, minlength=3) / 400)
        assert least <= np.mean(truth == answers) <= most
    answers = np.repeat([0, 1], [6000, 4000])
    assert share_bounds(answers, np.array([0.95, 0.05])) == pytest.approx((0.525, 0.675))


def test_signals_that_see_no_error_under_a_shift_leave_room_for_some():
    verdict = judge(Signals(1000, 1000, 1.0, shift=0.6, atc=1.0, agreement=1.0, surge=0))
    assert (verdict.accuracy, verdict.low < 0.88) == (1, True)


def test_the_estimate_is_of_the_answers_that_a_rule_gives():
    seen, truth = world()
    ruled = np.where(np.arange(400) % 8 == 1, 0, seen.answers)
    verdict = assess(dataclasses.replace(seen, answers=ruled))
    assert verdict.accuracy == pytest.approx(truth - 1 / 8, abs=0.04)


def test_the_formula_and_its_interval():
    many = Signals(10**9, 10**9, 0.9, shift=0.25, atc=0.8, agreement=0.6, surge=0)
    verdict = judge(many, Constants(slope=1.5, spread=1))
    assert dataclasses.astuple(verdict)[:3] == pytest.approx((0.7, 0.426, 0.974), abs=1e-3)
    few = judge(dataclasses.replace(many, images=20), Constants(1.5, 1))
    assert few.low == pytest.approx(0.426 - 1.645 * np.sqrt(15 * 7 / 22**2 / 20), abs=1e-3)
    hidden = judge(dataclasses.replace(many, shift=0))
    assert (hidden.accuracy, hidden.low) == pytest.approx((0.8, 0.6), abs=1e-3)


def test_the_shipped_constants_and_the_tables_follow_from_the_recorded_signals():
    recorded = read_json(estimates.RESULTS)
    assert estimates.fit(recorded["rows"]) == CONSTANTS
    assert estimates.tables(recorded["rows"]) == recorded["tables"]


def test_a_stranger_is_furthest_and_chunks_change_nothing(monkeypatch):
    seen = world()[0]
    seen.features[7] = -CENTRES.sum(0)
    neighbours = SourceNeighbours(seen.source_features)
    whole = neighbours.distances(seen.features)
    assert whole.argmax() == 7
    assert neighbours.unfamiliar(whole) == pytest.approx(0.05, abs=0.03)
    monkeypatch.setattr(module, "CHUNK", 33)
    chunked = SourceNeighbours(seen.source_features)
    assert chunked.ranks(chunked.distances(seen.features)) == pytest.approx(neighbours.ranks(whole))


@pytest.fixture(scope="module")
def run(stripes_run, tmp_path_factory):
    """The stripes model, with enough held-out images for an estimate."""
    folder = tmp_path_factory.mktemp("estimate")
    calibrated(anyshift.load(stripes_run), stripes(60, seed=1)).save(folder)
    return folder


@pytest.mark.parametrize("adapt", ["none", "ttbn"])
def test_json_holds_the_accuracy_of_familiar_images(run, stripes_folder, command, adapt):
    code, out, _ = command("estimate", run, stripes_folder, "--json", "--adapt", adapt)
    result, truth = json.loads(out), anyshift.evaluate(run, stripes_folder, adapt=adapt).accuracy
    assert (code, result["images"], result["adapter"]) == (0, 48, adapt)
    assert result["low"] <= truth <= result["high"] < result["low"] + 0.3
    assert "shortcut" in result["caveat"]


def test_shares_need_no_adapter_and_cap_the_accuracy(run, stripes_folder, command):
    words = "estimate", run, stripes_folder, "--shares", "across=0.9"
    result = json.loads(command(*words, "--json")[1])
    assert result["adapter"] == "none"
    assert result["least_error"] == pytest.approx(0.9 - 1 / 3, abs=0.08)
    assert result["high"] == pytest.approx(1 - result["least_error"])
    few = anyshift.estimate(run, sorted(stripes_folder.glob("down/*")), shares="across=1")
    assert (few.accuracy, few.needs_labels, few.high) == (None, True, 0.025)
    printed = command(*words)[1]
    assert f"at least {result['least_error']:.0%} are wrong" in printed
    assert "Always answering 'across' would score 90%" in printed


def test_a_wide_interval_is_called_useless_after_the_way_to_a_better_one(
    run, stripes_folder, command, monkeypatch
):
    assert command("estimate", run, stripes_folder)[1].startswith("Accuracy: about")
    monkeypatch.setattr("anyshift.field.estimate.assess", lambda _: Verdict(0.6, 0.37, 0.83))
    first, second, *_ = command("estimate", run, stripes_folder)[1].splitlines()
    assert f"anyshift estimate {run} " in first and "--sample sample.csv" in first
    assert "too uncertain to be useful without labels (90% interval 37% to 83%)" in second
    assert anyshift.estimate(run, stripes_folder).needs_labels


def test_it_cannot_tell_when_the_outputs_are_not_finite(run):
    result = anyshift.estimate(
        run, stripes(30), adapt="tent", adapter_settings={"lr": 1e30}, batch_size=4
    )
    assert (result.accuracy, result.low, result.high, result.shift) == (None, 0, 1, None)
    assert "not finite" in result.reason


def test_labels_that_come_with_the_images_are_not_used(run):
    images = stripes(30)
    wrong = images.replace(labels=(images.labels + 1) % 3)
    assert anyshift.estimate(run, images, adapt="ttbn") == anyshift.estimate(
        run, wrong, adapt="ttbn"
    )


def test_the_text_names_the_stranger_and_says_when_it_cannot_tell(
    run, stripes_folder, tmp_path, command
):
    from PIL import Image

    stranger = tmp_path / "[red]blank.png"
    Image.new("RGB", (32, 32), "red").save(stranger)
    code, out, _ = command("estimate", run, *sorted(stripes_folder.glob("down/*"))[:5], stranger)
    lines = out.splitlines()
    assert (code, lines[1]) == (0, "Accuracy: cannot tell, because it takes at least 20 images.")
    assert next(line for line in lines if ".png" in line).startswith(str(stranger))
    assert "broken shortcut" in out


def test_an_older_model_needs_its_source_or_labels(stripes_run, stripes_folder, tmp_path):
    old = shutil.copytree(stripes_run, tmp_path / "old")
    (old / REFERENCE).unlink()
    shift = pytest.approx(anyshift.estimate(stripes_run, stripes(30)).shift, abs=0.02)
    assert anyshift.estimate(old, stripes(30)).shift == shift

    card = json.loads((old / CARD).read_text())
    card["info"]["data"]["sources"] = [str(tmp_path / "moved")]
    (old / CARD).write_text(json.dumps(card))
    with pytest.raises(anyshift.UserError, match="Name that data with --source"):
        anyshift.estimate(old, stripes(30))
    with pytest.raises(anyshift.UserError, match="not the images and labels"):
        anyshift.estimate(old, stripes(30), source=stripes(12))
    assert anyshift.estimate(old, stripes(30), source=[stripes_folder]).shift == shift
    assert anyshift.estimate(old, stripes_folder, sample=tmp_path / "s.csv").accuracy is None


def test_an_adapted_site_is_estimated_as_its_adapter_is(run, tmp_path):
    images = stripes(60, seed=4)
    adapted = anyshift.adapt(run, images, out=tmp_path / "new", adapt="ttbn")
    built_in = anyshift.estimate(adapted, images)
    named = anyshift.estimate(run, images, adapt="ttbn")
    assert built_in.shift == pytest.approx(named.shift)
    assert built_in.accuracy == pytest.approx(named.accuracy, abs=0.05)
    assert (built_in.source_accuracy, named.source_accuracy) == (None, 1)


def test_images_that_cannot_be_read_are_refused(run, tmp_path):
    (tmp_path / "a.png").write_bytes(b"no image")
    with pytest.raises(anyshift.UserError, match="none of its images can be read"):
        anyshift.estimate(run, tmp_path)
