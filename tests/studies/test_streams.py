import csv
import json
import shutil
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import ttest_rel

import anyshift
from anyshift import UserError
from anyshift.adapters import ADAPTERS
from anyshift.data import split_validation
from anyshift.datasets import BENCHMARKS
from anyshift.model.predictor import Predictor
from anyshift.studies import study
from anyshift.studies.aggregate import read_runs
from anyshift.studies.results import UNSCORED, pack, read_results, unpack
from anyshift.studies.spec import read_study
from anyshift.studies.statistics import mean_gain, paired_gain
from anyshift.testing import stripes
from tests.studies.small import TINY, column, write_study
from tests.tiny import write_folders

STREAMS = read_study("streams").spec.streams
SETTINGS = TINY | {"epochs": 4, "batch_size": 8, "validation": 0.3, "ttbn.momentum": 0.5}


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    """Three domains of 30 images: stripes, dim stripes and pale stripes."""
    root, images = tmp_path_factory.mktemp("domains"), stripes(30)
    pixels = images.pixels(slice(None))
    for name, values in {"clear": pixels, "dim": pixels // 4, "pale": 160 + pixels // 3}.items():
        write_folders(images.from_arrays(values, images.labels, images.classes), root / name)
    return root


@pytest.fixture(scope="module")
def trained(domains, tmp_path_factory):
    """A study folder with the model and no scores."""
    folder = tmp_path_factory.mktemp("trained")
    study(
        write(folder, streams=["no-shift"], adapters=["none"], settings=_training()),
        folder,
        data=domains,
    )
    shutil.rmtree(folder / "results/streams")
    return folder


def _training():
    return {key: value for key, value in SETTINGS.items() if not key.startswith("ttbn")}


def write(folder, targets=("dim", "pale"), **keys):
    usual = {
        "benchmarks": [{"name": "folders", "sources": ["clear"], "targets": list(targets)}],
        "settings": SETTINGS,
        "adapters": ["ttbn"],
        "streams": STREAMS,
        "stream_seeds": [0, 1],
        "test_batch_size": 8,
    }
    return write_study(folder / "mine.toml", **(usual | keys))


@pytest.fixture
def run(domains, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "out")

    def run(file=None, **options):
        return study(
            write(tmp_path, **(file or {})), tmp_path / "out", **{"data": domains} | options
        )

    return run


@pytest.fixture
def fed(monkeypatch):
    """The adapter, the number of images and the survey of each pass that was made."""
    calls, predict = [], Predictor.predict

    def counted(predictor, images, order, batch_size, survey):
        calls.append((predictor.adapter.name, len(order), survey))
        return predict(predictor, images, order, batch_size, survey=survey)

    monkeypatch.setattr(Predictor, "predict", counted)
    return calls


def figures(tmp_path):
    with (tmp_path / "out/tables/mine.csv").open(encoding="utf-8-sig") as file:
        return {(row["stream"], row["adapter"]): row for row in csv.DictReader(file)}


def test_every_figure_is_what_evaluate_gives(run, domains, tmp_path):
    result = run()
    model = anyshift.load(read_runs(tmp_path / "out")[0].folder)
    source = BENCHMARKS["folders"](domains).task("clear").source(model.decoding)
    special = {"single": {"batch_size": 1}, "no-shift": {}, "folder": {"order": None}}

    def evaluated(stream, adapter, seed):
        targets = [domains / "dim", domains / "pale"]
        if stream == "no-shift":
            targets = split_validation(source, 0.3, 0)[1:]
        options = {"order": "shuffled", "batch_size": 8} | special.get(stream, {"order": stream})
        options["adapter_settings"] = {"momentum": 0.5} if adapter == "ttbn" else {}
        return anyshift.evaluate(model, *targets, adapt=adapter, seed=seed, **options).accuracy

    ours, gains = figures(tmp_path), {}
    for stream in STREAMS:
        none, ttbn = (fmean(evaluated(stream, a, s) for s in (0, 1)) for a in ("none", "ttbn"))
        assert float(ours[stream, "none"]["accuracy"]) == pytest.approx(none)
        assert float(ours[stream, "ttbn"]["accuracy"]) == pytest.approx(ttbn)
        gains[stream] = float(ours[stream, "ttbn"]["gain"])
        assert gains[stream] == pytest.approx(ttbn - none)
    assert gains["shuffled"] > max(0, gains["sorted"])
    share = float(ours["sorted", "ttbn"]["share_of_ttbn_gain"])
    assert share == pytest.approx(gains["sorted"] / gains["shuffled"])
    [table] = result.tables
    assert table.header == ["stream", "none", "ttbn"]
    assert f"({100 * gains['shuffled']:+.1f} [" in table.rows[0][2]
    assert ["share of ttbn's gain: shuffled", "", "100%"] in table.rows

    shutil.rmtree(tmp_path / "out/runs")
    assert run(tables_only=True, data=None) == result
    assert len(list(tmp_path.glob("out/results/streams/*"))) == 2
    page = anyshift.write_report(tmp_path / "out", tmp_path / "page.html")
    assert table.rows[0][2] in page.read_text(encoding="utf-8")


def test_nothing_is_computed_twice(run, fed):
    file = {"targets": ["dim"], "stream_seeds": [0]}
    run(file, streams=["shuffled"])
    assert fed == [("none", 30, False), ("ttbn", 30, False)]
    fed.clear()
    table = run(file, streams=["mixed", "continual", "folder"]).tables[0]
    assert fed == []
    assert column(table, "ttbn")[STREAMS.index("sorted")] == "not run"
    run(file | {"stream_seeds": [0, 1]}, streams=["sorted", "single"])
    assert fed == [("ttbn", 30, False)] * 4
    fed.clear()
    run(file, streams=["shuffled"], settings={"ttbn.momentum": 0.2})
    run(file | {"test_batch_size": 5}, streams=["sorted"])
    assert [name for name, *_ in fed] == ["ttbn", "none", "ttbn"]


def test_only_a_whole_folder_is_surveyed(run, fed, monkeypatch):
    monkeypatch.setattr(ADAPTERS["ttbn"], "survey", lambda self, batches: None)
    run({"targets": ["dim"], "streams": ["shuffled", "folder"]})
    assert fed[1:] == [("ttbn", 30, False), ("ttbn", 30, False), ("ttbn", 30, True)]


def test_a_skewed_stream_is_drawn_from_more_than_the_limit(run, fed):
    run({"targets": ["dim"], "streams": ["skewed"], "stream_seeds": [0], "target_limit": 8})
    assert fed == [("none", 8, False), ("ttbn", 8, False)]


def test_an_interrupted_study_keeps_each_pass(run, fed, monkeypatch, tmp_path):
    counted, file = Predictor.predict, {"streams": ["sorted"]}

    def interrupted(*arguments, **keywords):
        if len(fed) == 5:
            raise KeyboardInterrupt
        return counted(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Predictor, "predict", interrupted)
        run(file)
    assert figures(tmp_path)["sorted", "ttbn"]["absent"] == "incomplete"
    run(file)
    assert len(fed) == len(read_results(tmp_path / "out").outcomes) == 2 + 4


def test_a_refusal_is_a_result_and_a_fault_is_tried_again(run, monkeypatch):
    def forward(self, x):
        if len(x) == 1:
            raise error
        return self.classifier(x)

    monkeypatch.setattr(ADAPTERS["ttbn"], "forward", forward)
    file, error = {"streams": ["single", "shuffled"]}, RuntimeError("broken")
    result = run(file)
    assert list(result.failed.values()) == ["RuntimeError: broken"]
    assert column(result.tables[0], "ttbn")[0] == "failed"
    error = MemoryError()
    assert column(run(file).tables[0], "ttbn")[0] == "failed"
    error = UserError("needs two images")
    result = run(file)
    assert result.failed == {}
    refused, shuffled, *_ = column(result.tables[0], "ttbn")
    assert refused == "refused"
    assert shuffled.endswith("])")
    assert "Refused, single: needs two images" in result.tables[0].notes


def test_a_group_of_benchmarks_gets_its_mean(run, tmp_path):
    benchmarks = [
        {"name": "folders", "label": name, "group": "mine", "sources": ["clear"], "targets": [name]}
        for name in ("dim", "pale")
    ]
    *_, mean = run({"benchmarks": benchmarks, "streams": ["shuffled"]}).tables
    assert mean.title == "mine: mean (mine)"
    pooled = run({"streams": ["shuffled"]}).tables[0]
    assert mean.rows[0][2].partition("[")[0] == pooled.rows[0][2].partition("[")[0]


def test_a_dry_run_counts_the_passes(run):
    [left] = run({"streams": ["sorted"]}, dry_run=True).estimates
    assert left.left == "scoring"
    assert left.seconds > 0


def test_damaged_outcomes_are_named(run, tmp_path):
    run({"streams": ["no-shift"]})
    [path] = tmp_path.glob("out/results/streams/*.ttbn.*")
    content = json.loads(path.read_text())

    def refusal(text):
        path.write_text(
            json.dumps(content | {"outcomes": dict.fromkeys(content["outcomes"], text)})
        )
        with pytest.raises(UserError) as error:
            run(tables_only=True)
        return str(error.value)

    for text in "AAAA", "", pack([np.array([0, 7])]), pack([np.array([UNSCORED])]):
        assert f"{path.name} is damaged" in refusal(text)
    assert f"files of the runs {path.name[:16]}" in refusal(pack([np.array([0, 1])]))


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ({"streams": ["sortd"]}, {}, "'sorted'"),
        ({"order": "sorted"}, {}, "no use for `order`"),
        ({"streams": []}, {}, "`stream_seeds` needs `streams`"),
        ({}, {"streams": ["skewd"]}, "Did you mean 'skewed'?"),
        ({"rows": ["auto"]}, {}, "cannot use the method auto"),
        ({}, {"methods": ["Auto+ema"]}, "cannot use the method auto"),
    ],
)
def test_a_mistake_is_refused(run, file, options, message):
    with pytest.raises(UserError) as refusal:
        run(file, **options)
    assert message in str(refusal.value)


def test_the_interval_is_the_paired_t_tests_and_repeats_do_not_narrow_it():
    ours, baseline = np.random.default_rng(0).integers(0, 2, (2, 50))
    expected = ttest_rel(ours, baseline).confidence_interval()
    differences = (ours - baseline).astype(float)
    assert paired_gain([differences]).interval == pytest.approx(expected)
    thrice = paired_gain([differences] * 3)
    assert thrice.interval == pytest.approx(expected)
    assert mean_gain([thrice] * 2).variance == pytest.approx(thrice.variance / 2)
    assert mean_gain([paired_gain([differences])]).interval == pytest.approx(expected)
    padded = np.append(differences, [np.nan] * 9)
    for repeats in 1, 2:
        assert paired_gain([padded] * repeats).interval == pytest.approx(expected)


def test_outcomes_survive_packing():
    outcomes = [[0, 1, UNSCORED], [1]]
    assert [one.tolist() for one in unpack(pack(list(map(np.array, outcomes))))] == outcomes
