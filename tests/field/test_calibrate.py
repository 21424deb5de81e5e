# ruff: noqa: F811
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from fastapi.testclient import TestClient
from scipy.special import softmax

import anyshift
from anyshift import UserError
from anyshift.core.files import read_json
from anyshift.data import load_images, write_csv
from anyshift.evaluation.metrics import BLANK
from anyshift.field.guarantees import Field, fit_rule
from anyshift.field.labels import Labels
from anyshift.serving.app import create_app
from anyshift.serving.streams import Streams
from experiments import guarantees as simulation
from tests.planning import tints
from tests.sites import fill, read_rows, tint_run, write_site  # noqa: F401

CLASSES = ("a", "b", "c")


def world(unknown=0.0):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=4000)
    table = softmax(1.7 * np.eye(3)[labels] + rng.normal(size=(4000, 3)), 1).astype(np.float32)
    return table, np.where(rng.random(4000) < unknown, -1, labels)


def drawn(table, labels, size, seed=0, blank=0):
    rows = np.random.default_rng(seed).choice(len(labels), size + blank, replace=False)
    truth = np.where(np.arange(len(rows)) < blank, BLANK, labels[rows])
    known = Labels(rows, truth, groups=rows, drawn=np.ones(len(rows), bool))
    return Field(CLASSES, table, known, np.arange(len(table)))


@pytest.mark.parametrize(
    ("error", "recalls"),
    [(0.15, {}), (None, {"b": 0.9}), (None, {"a": 0.9, "b": 0.9}), (0.2, {"b": 0.9})],
)
def test_each_guarantee_holds_nine_times_in_ten(error, recalls):
    (table, labels), kept, rules = world(unknown=0.03), [], 0
    for seed in range(200):
        try:
            rule = fit_rule(drawn(table, labels, 300, seed), error, recalls)
        except UserError:
            continue
        answers, withheld = (x.numpy() for x in rule.apply(CLASSES, torch.from_numpy(table), None))
        wrong, rules = (answers != labels) & ~withheld, rules + 1
        missed = [
            wrong[labels == CLASSES.index(name)].mean() > 1 - x for name, x in recalls.items()
        ]
        kept.append([wrong.sum() > (error or 1) * (~withheld).sum(), *missed])
    assert rules > 100
    assert np.sum(kept, 0).max() <= 26  # 20, and what 200 draws add by chance


@pytest.mark.parametrize("name", simulation.SITUATIONS)
def test_guarantees_and_intervals_hold_on_new_groups_nine_times_in_ten(name):
    counts = simulation.simulate(simulation.SITUATIONS[name])
    assert counts["draws"] == 200
    assert counts["rules"] > 40  # or a refusal to promise anything would pass
    assert max(counts["broken"], counts["missed"]) <= 26  # 20, and what 200 draws add by chance
    assert counts.items() <= read_json(simulation.RESULTS)[name].items()


def test_a_small_sample_is_told_how_many_labels_it_needs():
    table, labels = world()
    with pytest.raises(UserError, match="takes at least 45"):
        fit_rule(drawn(table, labels, 44), 0.05, {})
    with pytest.raises(UserError, match=r"230 labels of 'a'.*--labels scrap.* about \d+ random"):
        fit_rule(drawn(table, labels, 90), None, {"a": 0.99})
    with pytest.raises(UserError, match=r"about \d+ labels") as refusal:
        fit_rule(drawn(table, labels, 50), 0.05, {})
    assert int(re.search(r"about (\d+)", str(refusal.value))[1]) > 50
    with pytest.raises(UserError, match="more labels would prove no rule"):
        fit_rule(drawn(table, (labels + 1) % 3, 200), 0.05, {})


def test_rows_that_were_passed_over_count_as_errors():
    table, _ = world()
    assert fit_rule(drawn(table, table.argmax(1), 50), 0.05, {}).min_confidence == 0
    with pytest.raises(UserError, match="with 2 errors"):
        fit_rule(drawn(table, table.argmax(1), 50, blank=2), 0.05, {})


def test_the_rule_travels_to_python_onnx_and_http(command, tint_run, tmp_path, caplog):
    field, sample, out = (
        write_site(tmp_path / "field", 100, ("c2",) * 4 + ("white",)),
        tmp_path / "s.csv",
        tmp_path / "safe",
    )
    anyshift.estimate(tint_run, field, sample=sample, sample_size=100)
    words = ["calibrate", tint_run, field, "--labels", fill(sample), "--out", out]
    assert "CLASS=0.95" in command(*words, "--min-recall", "0.9")[2]
    assert "no class 'c7'" in command(*words, "--min-recall", "c7=0.9")[2]
    code, printed, _ = command(*words, "--max-error", "0.1", "--json")
    record, model = json.loads(printed), anyshift.load(out)
    assert (code, model.rule.guarantees) == (0, ("At most 10% of the answers are wrong.",))

    predictions = model.predict(field)
    expected = [p.label for p in predictions]
    assert expected.count(None) == record["abstained"] >= 10
    assert "abstained" in predictions.to_pandas()
    session = onnxruntime.InferenceSession(anyshift.export(out, tmp_path / "m.onnx").path)
    pixels = load_images(field, model.decoding).pixels(slice(None))
    _, novelty, labels = session.run(["probabilities", "novelty", "label"], {"images": pixels})
    assert (
        sum(
            a != (None if b < 0 else model.classes[b])
            for a, b in zip(expected, labels, strict=True)
        )
        <= 1
    )
    assert novelty == pytest.approx([p.novelty for p in predictions], abs=1e-2)
    with TestClient(create_app(Streams(model))) as client:
        files = [("images", (path.name, path.read_bytes())) for path in sorted(field.iterdir())]
        answers = client.post("/predict?stream=a", files=files).json()["predictions"]
        assert client.get("/model").json()["rule"] == record["rule"]
    assert sum(a["label"] != b for a, b in zip(answers, expected, strict=True)) <= 1
    with TestClient(create_app(Streams(model, "auto", shares="even"))) as client:
        assert client.get("/model").json()["rule"] == record["rule"] | {"guarantees": []}
    assert all(answer["abstained"] == (answer["label"] is None) for answer in answers)

    model.predict(tints(3), adapt="auto", shares="even")
    assert "does not apply" in caplog.text
    assert anyshift.adapt(model, field, out=tmp_path / "adapted", shares="even").rule is None
    with pytest.raises(UserError, match="would not hold in int8"):
        anyshift.export(out, tmp_path / "small.onnx", int8=True, data=field)
    assert model.active_site.float32


def test_chosen_labels_give_no_guarantee(command, tint_run, tmp_path):
    field, file = write_site(tmp_path / "field", 60, ("c2",)), tmp_path / "labels.csv"
    anyshift.label(tint_run, field, labels=file, count=30, page=False)
    words = ["calibrate", tint_run, field, "--labels", fill(file), "--out", tmp_path / "safe"]
    code, _, said = command(*words, "--min-recall", "c2=0.8")
    assert (code, "not drawn at random" in said, (tmp_path / "safe").exists()) == (2, True, False)
    anyshift.label(tint_run, field, labels=file, count=15, page=False, random=True)
    fill(file)
    assert "from 15 labels" in command(*words, "--min-recall", "c2=0.8")[1]


@pytest.fixture(scope="module")
def line(tint_run, tmp_path_factory):
    """A folder with `field`, of which 95% is c2, its labelled sample, and `scrap`, with 30 of c0.

    The model takes every c0 for a c1, so a recall of c0 has to come from its threshold.
    """
    folder = tmp_path_factory.mktemp("line")
    write_site(folder / "field", 160, ("c2",) * 19 + ("c0",))
    write_site(folder / "scrap" / "c0", 30, ("c0",), seed=2)
    anyshift.estimate(tint_run, folder / "field", sample=folder / "sample.csv", sample_size=100)
    fill(folder / "sample.csv")
    return folder


@pytest.fixture
def for_recall(tint_run, line, tmp_path):
    def run(labels, *images, model=tint_run):
        options = {"out": tmp_path / "safe", "min_recall": {"c0": 0.9}, "overwrite": True}
        return anyshift.calibrate(model, line / "field", *images, labels=labels, **options)

    return run


@pytest.mark.parametrize("limit", [[], ["--max-error", "0.04"], ["--max-error", "0.2"]])
def test_an_error_that_a_constant_answer_may_meet_is_refused(command, tint_run, line, limit):
    words = tint_run, line / "field", "--labels", line / "sample.csv", "--out", line / "safe"
    code, _, said = command("calibrate", *words, *limit)
    assert (code, "Always answering 'c2'" in said, "--min-recall c0=0.9" in said) == (2, True, True)


def test_a_scrap_bin_proves_the_recall_and_the_sample_gives_the_cost(
    command, tint_run, line, tmp_path
):
    words = ["calibrate", tint_run, line / "field", "--labels", line / "sample.csv"]
    words += ["--min-recall", "c0=0.9", "--out", tmp_path / "safe"]
    assert "--labels scrap" in command(*words)[2]
    code, printed, _ = command(*words, "--labels", line / "scrap")
    model, labels = anyshift.load(tmp_path / "safe"), read_rows(line / "sample.csv")
    good = [row["path"] for row in labels if row["label"] == "c2"]
    rejected, record = sum(p.label != "c2" for p in model.predict(good)), model.info["calibration"]
    assert (code, record["labelled"], record["collected"], record["images"]) == (0, 100, 30, 160)
    assert record["by_class"]["recall"]["c0"]["images"] == 130 - len(good)
    assert record["by_class"]["constant_accuracy"] == len(good) / 100
    assert f"False alarms: {rejected} of the sample's {len(good)} images of 'c2'" in printed
    assert printed.index("recall") < printed.index("Always answering") < printed.index("At least")
    assert "Unmeasured, as no image has that label: 'c1'" in printed
    new = model.predict(write_site(tmp_path / "new", 50, ("c0",), seed=3))
    assert np.mean([p.label == "c0" for p in new]) >= 0.85


def test_every_way_of_giving_the_bin_has_the_same_result(line, for_recall, tmp_path):
    sample, scrap = line / "sample.csv", line / "scrap"

    def proven(*sources):
        return for_recall(*sources).info["calibration"] | {"files": None}

    expected, rows = proven([sample, scrap]), read_rows(sample)
    binned = [[str(path), "c0"] for path in scrap.glob("*/*")]
    write_csv(listed := tmp_path / "scrap.csv", ["path", "label"], binned)
    assert proven([listed, sample]) == expected
    assert (
        for_recall([sample, scrap / "c0", listed], scrap).rule == for_recall([sample, scrap]).rule
    )
    for mark in ("", "random"):
        pasted = [*(row.values() for row in rows), *([*row, mark, ""] for row in binned)]
        write_csv(tmp_path / "pasted.csv", list(rows[0]), map(list, pasted))
        assert proven(tmp_path / "pasted.csv", scrap) == expected


@pytest.mark.parametrize("whole_field", [False, True])
def test_a_bin_that_is_pasted_into_a_plain_file_is_refused(
    tint_run, line, for_recall, tmp_path, whole_field
):
    sampled = [Path(row["path"]) for row in read_rows(line / "sample.csv")]
    files = [*(line.glob("field/*") if whole_field else sampled), *line.glob("scrap/*/*")]
    write_csv(file := tmp_path / "s.csv", ["path", "label"], ([str(x), x.name[:2]] for x in files))
    with pytest.raises(UserError, match=r"30 of its rows are from .*c0.* second --labels"):
        for_recall(file, line / "scrap")
    with pytest.raises(UserError, match=r"30 of its images are not among .* second --labels"):
        for_recall(file)
    with pytest.raises(UserError, match="no random sample"):
        anyshift.estimate(tint_run, line / "field", line / "scrap", labels=file)


def test_collected_images_prove_nothing_else(tint_run, line, for_recall, tmp_path):
    sample, scrap = line / "sample.csv", line / "scrap"
    with pytest.raises(UserError, match="only 30 labels that were collected by class"):
        for_recall(scrap)
    write_site(tmp_path / "passed" / "c2", 20, ("white",), seed=4)
    records = (for_recall([sample, scrap, *more]) for more in ([], [tmp_path / "passed"]))
    assert len({json.dumps(x.info["calibration"]["false_alarms"]) for x in records}) == 1
    updated = anyshift.update(tint_run, line / "field", labels=scrap, out=tmp_path / "updated")
    (tmp_path / "updated" / "memory.safetensors").unlink()
    with pytest.raises(UserError, match=r"22 labels of 'c0', and there are \d\."):
        for_recall([sample, scrap], model=tmp_path / "updated")
    assert updated.learnt.includes(load_images(scrap, updated.decoding)).all()


def test_further_limits_keep_the_recall_and_drop_the_error(tint_run, line, tmp_path, caplog):
    promises = {"max_error": 0.2, "min_recall": {"c2": 0.8}, "out": tmp_path / "safe"}
    model = anyshift.calibrate(tint_run, line / "field", labels=line / "sample.csv", **promises)
    error, recall = model.rule.guarantees
    for limits, shown in [
        ({"min_confidence": 0}, [error, recall]),
        ({"min_confidence": 1}, [recall]),
        ({"max_novelty": 0.9}, [recall]),
    ]:
        caplog.clear()
        with TestClient(create_app(Streams(model, **limits))) as client:
            assert client.get("/model").json()["rule"]["guarantees"] == shown
        assert ("The guarantee on the recall still holds" in caplog.text) == (error not in shown)


def test_the_estimate_and_evaluate_follow_the_rule(command, line, for_recall, tint_run, tmp_path):
    sample = line / "sample.csv"
    model = for_recall([sample, line / "scrap"])
    before, after = (anyshift.estimate(x, line / "field", labels=sample) for x in (tint_run, model))
    assert before.by_class.recall["c0"].recall == 0 < after.by_class.recall["c0"].recall
    assert anyshift.evaluate(model, sample).targets[0].by_class == after.by_class
    share = np.mean([p.label == "c0" for p in model.predict(line / "field")])
    stated = {"c0": share, "c2": np.mean([p.label == "c2" for p in model.predict(line / "field")])}
    assert anyshift.estimate(model, line / "field", shares=stated).least_error == pytest.approx(0)
    for words in (["estimate", line / "field", "--labels", sample], ["evaluate", sample]):
        printed = command(words[0], tint_run, *words[1:])[1]
        constant = f"Always answering 'c2' would score {before.by_class.constant_accuracy:.0%}"
        assert printed.index("0.0%") < printed.index(constant) < printed.rindex("ccuracy")
