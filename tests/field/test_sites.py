"""One model with a site for each place, and comparing them."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import binomtest

import anyshift
from anyshift import UserError
from anyshift.model.shares import parse_shares
from anyshift.testing import stripes
from tests.planning import tints
from tests.sites import accuracy, site, tint_run, truth, write_site  # noqa: F401
from tests.tiny import write_folders


def label_file(path, files):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "label"), *((x, truth(x)) for x in files)])
    return path


def by_number(folder):
    return sorted(folder.iterdir(), key=lambda file: file.stem[-3:])


@pytest.fixture(scope="module")
def two_sites(tint_run, site, tmp_path_factory):  # noqa: F811
    """`plant a` has the tints swapped and is updated. `b` is adapted, and was written last."""
    root = tmp_path_factory.mktemp("two-sites")
    labels = label_file(root / "labels.csv", by_number(site)[:30])
    anyshift.update(tint_run, site, labels=labels, out=root / "one", site="plant a")
    mostly_c0 = tints(150, seed=2).subset([*range(0, 150, 3), 1, 2])
    anyshift.adapt(root / "one", mostly_c0, out=root / "two", site="b", shares="c0=0.95")
    return root


def test_writing_a_site_leaves_the_others_as_they_are(two_sites, tint_run, site):  # noqa: F811
    trained, one, two = map(anyshift.load, (tint_run, two_sites / "one", two_sites / "two"))
    assert (list(two.sites), two.site) == (["source", "plant a", "b"], "b")
    for before, name in (trained, "source"), (one, "plant a"):
        after = two.at_site(name)
        assert (after.fingerprint, after.info) == (before.fingerprint, before.info)
        assert (two.predict_proba(site, site=name) == before.predict_proba(site)).all()
    assert accuracy(anyshift.predict(two, site, site="plant a")) == 1
    assert accuracy(anyshift.predict(two, site, site="source")) < 0.4
    assert "updates" not in two.info  # a new site starts from the model as it was trained


def test_the_encoders_are_stored_once(two_sites, tint_run):  # noqa: F811
    before, after = (
        (x / "model.safetensors").stat().st_size for x in (tint_run, two_sites / "two")
    )
    assert before < after < 1.03 * before


def test_a_calibrated_site_keeps_its_rule_while_another_is_written(two_sites, site, tmp_path):  # noqa: F811
    sample = label_file(tmp_path / "sample.csv", by_number(site)[30:])
    safe = anyshift.calibrate(
        two_sites / "two", site, labels=sample, out=tmp_path / "safe", site="plant a"
    )
    assert (safe.site, safe.at_site("b").rule) == ("plant a", None)
    later = anyshift.adapt(safe, tints(45), out=tmp_path / "later", site="c", shares="even")
    assert anyshift.load(tmp_path / "later", site="plant a").rule == safe.rule is not None
    changed = anyshift.adapt(later, site, out=tmp_path / "changed", site="plant a", shares="even")
    assert changed.rule is None and "calibration" not in changed.info


def test_a_score_never_outlives_the_head_that_it_was_measured_on(two_sites, site):  # noqa: F811
    updated = anyshift.load(two_sites / "one")
    assert anyshift.evaluate(updated, tints(30, seed=5)).accuracy < 0.4
    assert updated.info["validation"] is None
    assert anyshift.estimate(updated, site).source_accuracy is None
    assert anyshift.estimate(updated, site, site="source").source_accuracy == 1
    card = (two_sites / "one" / "README.md").read_text()
    source, changed = card.split("## The site plant a")
    assert "it scored 100.0%" in source and "source images, it scored" not in changed


def test_a_site_keeps_its_own_batch_norms(stripes_run, tmp_path):
    bright = stripes(64, seed=1).pixels(slice(None)) // 2 + 128
    adapted = anyshift.adapt(stripes_run, bright, out=tmp_path, adapt="ttbn", site="bright")
    opened, trained = anyshift.load(tmp_path), anyshift.load(stripes_run)
    assert (opened.predict_proba(bright) == adapted.predict_proba(bright)).all()
    assert (opened.predict_proba(bright, site="source") == trained.predict_proba(bright)).all()
    assert not np.allclose(opened.predict_proba(bright), trained.predict_proba(bright), atol=0.01)
    weights = [next(x.parameters()) for x in (opened.classifier, opened.network)]
    assert weights[0] is weights[1]


def test_without_a_name_the_site_field_is_written_and_then_continued(tint_run, tmp_path):  # noqa: F811
    first = anyshift.adapt(tint_run, tints(45), out=tmp_path / "a", shares="even")
    second = anyshift.adapt(first, tints(45, seed=1), out=tmp_path / "b", shares="even")
    assert (list(second.sites), len(second.info["adaptations"])) == (["source", "field"], 2)
    with pytest.raises(UserError, match="Say which to write with --site"):
        anyshift.adapt(second.at_site("source"), tints(), out=tmp_path / "c", shares="even")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["predict", "--site", "plant"], "no site 'plant'. Did you mean 'plant a'?"),
        (["adapt", "--shares", "even", "--site", "source"], "the model as it was trained"),
        (["adapt", "--shares", "even", "--site", "a/b"], "cannot name a site"),
        (["adapt"], "Add --shares even"),
        (["predict", "--adapt", "auto"], "Add --shares even"),
        (["predict", "--shares", "even"], "Add --adapt auto"),
        (["predict", "--set", "momentum=0.5"], "name the adapter with --adapt"),
    ],
)
def test_mistakes_are_refused_with_the_way_out(words, cause, two_sites, site, command, tmp_path):  # noqa: F811
    code, _, said = command(words[0], two_sites / "two", site, *words[1:], "--out", tmp_path / "x")
    assert (code, cause in said) == (2, True)
    assert not (tmp_path / "x").exists()


CLASSES = ("good", "scratch", "dent, deep")


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ("even", (1 / 3, 1 / 3, 1 / 3)),
        (" Source ", (0.75, 0.25, 0)),
        ("good=0.9", (0.9, 0.05, 0.05)),
        ("Good = 95%, scratch=5%", (0.95, 0.05, 0)),
        ("dent, deep=0.2,good=0.7,", (0.7, 0.1, 0.2)),
        ("good=0.35,scratch=0.35,dent, deep=0.35", (1 / 3, 1 / 3, 1 / 3)),
        ({"scratch": 1}, (0, 1, 0)),
    ],
)
def test_shares_are_read(shares, expected):
    assert parse_shares(shares, CLASSES, {"good": 30, "scratch": 10}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ("source", "does not record"),
        ("", "cannot be read"),
        ("good=0,95", "cannot be read"),
        ("good=95", "between 0 and 1"),
        ("good=nan", "between 0 and 1"),
        ("god=0.9", "Did you mean 'good'"),
        ("good=0.5,GOOD=0.5", "twice"),
        ("good=0.9,scratch=0.5", "add up to 1.4"),
        ("good=0.2,scratch=0.2,dent, deep=0.2", "add up to 0.6"),
        ([0.5, 0.5], "as a mapping"),
    ],
)
def test_unclear_shares_are_refused(shares, cause):
    with pytest.raises(UserError, match=cause):
        parse_shares(shares, CLASSES, None)


@pytest.fixture(scope="module")
def domains(site, tmp_path_factory):  # noqa: F811
    """The source's tints, and the swapped ones with a class that no model has."""
    root = tmp_path_factory.mktemp("domains")
    for file in write_site(root / "all", 40, ("c0", "c1", "c2", "white"), seed=7).iterdir():
        (root / "swapped" / truth(file)).mkdir(parents=True, exist_ok=True)
        file.rename(root / "swapped" / truth(file) / file.name)
    return write_folders(tints(12, seed=9), root / "usual"), root / "swapped"


def test_compare_pairs_models_by_image(two_sites, tint_run, domains, command):  # noqa: F811
    flags = [word for folder in domains for word in ("--data", folder)]
    code, printed, _ = command("compare", tint_run, two_sites / "one", *flags, "--json")
    result = json.loads(printed)
    assert (code, result["models"]) == (0, [str(tint_run), str(two_sites / "one")])
    overall = result["overall"]
    assert (overall["images"], overall["gained"], overall["lost"]) == (52, [0, 20], [0, 8])
    assert overall["accuracy"] == pytest.approx([22 / 52, 34 / 52])
    assert overall["p_value"] == pytest.approx([1, binomtest(20, 28).pvalue])
    assert result["domains"]["swapped"]["accuracy"] == [0.25, 0.75]
    assert {name: x["accuracy"] for name, x in result["classes"].items() if name > "c1"} == {
        "c2": [1, 1],
        "white": [0, 0],
    }
    assert "65.4% (+20 -8) *" in command("compare", tint_run, two_sites / "one", *flags)[1]


def test_compare_takes_the_sites_of_one_model(two_sites, tint_run, domains):  # noqa: F811
    run, data = two_sites / "two", domains[1]
    assert anyshift.compare(run, data=data).models == ["source", "plant a", "b"]
    table = anyshift.compare(run, data=data, site=["b", "plant a"]).to_pandas()
    assert table[table.by == "all"].model.tolist() == ["b", "plant a"]
    with pytest.raises(UserError, match="No model has the site 'c'"):
        anyshift.compare(run, tint_run, data=data, site="c")
    with pytest.raises(UserError, match="at least two models"):
        anyshift.compare(tint_run, data=data)
