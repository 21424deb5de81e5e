import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
from PIL import Image
from pydantic import create_model
from safetensors.torch import save_file

import anyshift
from anyshift import UserError
from anyshift.adapters import ADAPTERS
from anyshift.data import split_validation
from anyshift.datasets import BENCHMARKS
from anyshift.encoders.embed import Embedder
from anyshift.methods import METHODS
from anyshift.studies import dry_run, jobs, running, scoring, study
from anyshift.studies.aggregate import read_runs
from anyshift.studies.results import VALIDATION, read_results
from anyshift.studies.tables import study_tables
from anyshift.training import loop
from tests.datasets.miniatures import write_domains
from tests.studies.small import TINY, column, outcome, run_keys, write_study

HUGE_GRID = {f"axis{number}": list(range(100)) for number in range(10)}


@pytest.fixture
def work(monkeypatch):
    """The trainings and the scorings that were started."""
    calls = []

    def counted(name, function):
        def call(*arguments, **keywords):
            calls.append(name)
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(jobs, "train", counted("train", jobs.train))
    monkeypatch.setattr(scoring, "score", counted("evaluate", scoring.score))
    return calls


@pytest.fixture
def run(root, tmp_path):
    def run(out="out", file=None, **options):
        path = write_study(tmp_path / "mine.toml", **(file or {}))
        return study(path, tmp_path / out, **({"data": root} | options))

    return run


def test_a_result_is_what_train_and_evaluate_give(run, root, tmp_path):
    settings = TINY | {"epochs": 3, "batch_size": 4, "validation": 0.4, "select": "augmented"}
    stream = {"order": "sorted", "test_batch_size": 5, "adapters": ["none", "ttbn"]}
    run(file={"settings": settings | {"ttbn.momentum": 0.5}, "seeds": [3], **stream})
    [result] = read_runs(tmp_path / "out")

    images = root / "pacs/images"
    model = anyshift.train(
        images / "photo", tmp_path / "alone", settings=settings, method="erm", seed=3
    )
    ours, theirs = (f / "model.safetensors" for f in (result.folder, tmp_path / "alone"))
    assert ours.read_bytes() == theirs.read_bytes()
    assert result.accuracy["none"][VALIDATION] == model.info["validation"]["accuracy"]
    source = BENCHMARKS["pacs"](root).task("photo").source(model.decoding)
    targets = split_validation(source, 0.4, 3)[1], images / "cartoon", images / "sketch"
    options = {"adapter_settings": {"momentum": 0.5}, "order": "sorted", "batch_size": 5, "seed": 3}
    scores = anyshift.evaluate(model, *targets, adapt="ttbn", **options).targets
    assert list(result.accuracy["ttbn"].values()) == [score.accuracy for score in scores]


def test_adapters_of_the_head_share_one_pass_through_the_network(run, root, tmp_path, monkeypatch):
    def counted(self, pixels, of_pixels=Embedder.of_pixels):
        passed.append(len(pixels))
        return of_pixels(self, pixels)

    passed, adapters = [], ["t3a", "tent-head", "none"]
    run(file={"adapters": ["ttbn"]})
    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "of_pixels", counted)
        run(file={"adapters": adapters})
    scores = read_results(tmp_path / "out").scores.values()
    assert sum(passed) == sum(x.images for x in scores if x.protocol["adapter"] == "none")
    [result], sketches = read_runs(tmp_path / "out"), root / "pacs/images/sketch"
    for adapter in adapters:
        alone = anyshift.evaluate(result.folder, sketches, adapt=adapter, order="shuffled")
        assert result.accuracy[adapter]["sketch"] == alone.accuracy


def test_a_skewed_order_scores_the_images_that_evaluate_does(run, root, tmp_path):
    file = {"benchmarks": [{"name": "cifar10"}], "order": "skewed", "adapters": ["none", "ttbn"]}
    assert run(file=file, settings={"validation": 0}).failed == {}
    model = anyshift.load(read_runs(tmp_path / "out")[0].folder)
    [task] = BENCHMARKS["cifar10"](root).tasks()
    target = task.target(task.targets[0], model.decoding)
    for score in read_results(tmp_path / "out").scores.values():
        [theirs] = anyshift.evaluate(
            model, target, adapt=score.protocol["adapter"], order="skewed"
        ).targets
        assert (score.images, score.accuracy) == (10, theirs.accuracy)
    [cause] = run(file={"order": "skewed"}).failed.values()
    assert cause.startswith("none on source validation: a skewed stream needs")


def test_benchmarks_that_share_a_run_keep_their_own_adapter_settings(run, monkeypatch):
    def forward(self, x):
        momenta.append(self.settings.momentum)
        return self.classifier(x)

    momenta, usual = [], {"name": "pacs", "sources": ["photo"], "targets": ["sketch"]}
    monkeypatch.setattr(ADAPTERS["ttbn"], "forward", forward)
    benchmarks = [usual | {"label": str(m), "settings": {"ttbn.momentum": m}} for m in (0.2, 0.5)]
    run(file={"benchmarks": benchmarks, "adapters": ["ttbn"]})
    assert momenta == [0.2, 0.2, 0.5, 0.5]


def test_a_limited_run_is_what_train_gives(run, root, tmp_path):
    settings = TINY | {"validation": 0.4, "limit": 9, "validation_limit": 3}
    assert run(file={"settings": settings}).failed == {}
    [result] = read_runs(tmp_path / "out")
    anyshift.train(root / "pacs/images/photo", tmp_path / "alone", settings=settings, method="erm")
    ours, theirs = (f / "model.safetensors" for f in (result.folder, tmp_path / "alone"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_nothing_is_repeated(run, work):
    first = run()
    assert work == ["train", *["evaluate"] * 3]
    work.clear()
    assert run() == first
    assert work == []
    assert column(run(adapters=["ttbn"]).tables[0], "runs") == ["1/1", "1/1"]
    assert work == ["evaluate"] * 3
    work.clear()
    whole = run(file={"benchmarks": [{"name": "pacs", "sources": ["photo"]}]})
    assert work == ["evaluate"] * 2  # the new target, under both adapters
    assert "art_painting" in whole.tables[1].header


def test_slices_made_apart_merge_by_copying(run, tmp_path, work):
    file = {"rows": ["erm", "ema"], "seeds": [0, 1]}
    whole = run("whole", file)
    part = run("a", file, methods=["erm"], seeds=[1])
    assert column(part.tables[0], "runs") == ["1/2", "0/2"]
    assert column(part.tables[0], "test")[1] == "not run"
    run("a", file, rows=["ema"])
    run("b", file, methods="erm", seeds=0)
    for name in "ab":
        shutil.copytree(tmp_path / name / "results", tmp_path / "c/results", dirs_exist_ok=True)
    work.clear()
    assert run("c", file, data=tmp_path / "nowhere", tables_only=True) == whole
    assert run("c", file) == whole
    assert work == []


@pytest.mark.parametrize("step", ["make_plan", "_work_through"])
def test_a_command_keeps_what_another_adds_meanwhile(run, tmp_path, monkeypatch, step):
    def overtaken(*arguments):
        monkeypatch.setattr(running, step, original)
        run(seeds=[2])
        return original(*arguments)

    original = getattr(running, step)
    monkeypatch.setattr(running, step, overtaken)
    assert column(run(seeds=[1]).tables[0], "runs") == ["2/3"]
    assert "2/3" in (tmp_path / "out/tables/mine.md").read_text(encoding="utf-8")
    assert column(run(tables_only=True).tables[0], "runs") == ["2/3"]


def test_results_name_their_origin_and_no_folder(run, root, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_COMMIT", "abc123")
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    run(settings={"weights": str(weights)})
    [training] = read_results(tmp_path / "out").trainings.values()
    assert (training.provenance["commit"], training.provenance["threads"]) == ("abc123", 1)
    assert training.protocol["settings"]["weights"].startswith("sha256:")
    assert training.protocol["settings"]["lr"] > 0  # as resolved, not as asked
    for path in [*tmp_path.glob("out/results/**/*.json"), *tmp_path.glob("out/tables/*")]:
        assert tmp_path.parent.name not in path.read_text(encoding="utf-8")


def test_changed_settings_get_their_own_runs_and_tables(run, tmp_path):
    run()
    run(settings={"lr": 0.5})
    assert len(run_keys(tmp_path / "out")) == 2
    titles = [table.title for table in study_tables(tmp_path / "out")][::2]
    assert sorted(titles) == ["mine (lr=0.5): pacs", "mine: pacs"]


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ({"order": "sorted"}, ["evaluate"] * 3),
        ({"test_batch_size": 7}, ["evaluate"] * 3),
        ({"target_limit": 9}, ["evaluate"] * 2),
        ({"source_limit": 12}, ["train", *["evaluate"] * 3]),
    ],
)
def test_another_protocol_is_another_result(run, work, change, redone):
    run()
    work.clear()
    run(file=change)
    assert work == redone


def test_a_new_revision_is_another_result(run, work, monkeypatch):
    run()
    work.clear()
    monkeypatch.setattr(ADAPTERS["none"], "revision", 99)
    run()
    assert work == ["evaluate"] * 3
    monkeypatch.setattr(METHODS["erm"], "revision", 99)
    run()
    assert "train" in work


def test_a_later_release_may_add_a_setting_but_not_change_a_default(run, work, monkeypatch):
    def release(kind, default):
        later = create_model("Later", __base__=kind.Settings, novelty=(float, default))
        monkeypatch.setattr(kind, "Settings", later)

    run()
    work.clear()
    release(METHODS["erm"], 1.0)
    release(ADAPTERS["none"], 1.0)
    run()
    assert work == []
    run(settings={"erm.novelty": 2.0})
    assert work.count("train") == 1
    run("fresh")
    release(METHODS["erm"], 3.0)
    run("fresh")
    assert work.count("train") == 3


def test_an_edited_image_of_the_same_size_is_noticed(run, tmp_path, work):
    write_domains(tmp_path / "own", ("day", "night"), ("cat", "dog"))
    options = {"data": tmp_path / "own", "file": {"benchmarks": ["folders"]}}
    for shade in 0, 255:
        Image.fromarray(np.full((16, 16, 3), shade, np.uint8)).save(tmp_path / "own/day/cat/a.bmp")
        work.clear()
        run(**options)
    # The model of `day` is new; that of `night` is only scored on `day` again.
    assert work == ["train", "evaluate", "evaluate", "evaluate"]


def test_a_study_folder_among_the_domains_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="would be taken for a domain"):
        run(file={"benchmarks": ["folders"]}, data=tmp_path)


def test_a_failed_run_stops_no_other_and_is_tried_again(run, tmp_path, monkeypatch):
    def fault(*_):
        raise OSError(f"cannot read {tmp_path}/secret/file.bin")

    wild = {"label": "wild", "method": "erm", "settings": {"lr": 1e30, "clip": 0, "epochs": 3}}
    file = {"rows": [wild, "erm"], "adapters": ["ttbn", "none"]}
    with monkeypatch.context() as patch:
        patch.setattr(ADAPTERS["ttbn"], "forward", fault)
        result = run(file=file)
    assert column(result.tables[0], "runs") == ["0/1, 1 failed"] * 3 + ["1/1"]
    assert result.failed["erm on pacs (photo), seed 0"] == "OSError: cannot read …/file.bin"
    assert list(run(file=file).failed) == ["wild on pacs (photo), seed 0"]
    assert len(list(tmp_path.glob("out/results/*.failed.json"))) == 1


def test_an_interrupted_study_resumes_to_the_same_outcome(run, tmp_path, monkeypatch):
    file = {"settings": TINY | {"epochs": 3}, "seeds": [0, 1]}
    run("calm", file)
    write_metrics = jobs.RunFolder.write_metrics

    def interrupted(self, lines):
        if len(lines) == 2 and run_keys(tmp_path / "out"):
            raise KeyboardInterrupt
        write_metrics(self, lines)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs.RunFolder, "write_metrics", interrupted)
        run("out", file)
    assert "1/2" in (tmp_path / "out/tables/mine.md").read_text(encoding="utf-8")
    run("out", file)
    assert outcome(tmp_path / "out") == outcome(tmp_path / "calm")


def test_a_run_without_validation_images_finishes(run, work):
    for _ in range(2):
        assert run(settings={"validation": 0}).failed == {}
    assert work == ["train", "evaluate", "evaluate"]


def test_an_absent_data_set_is_left_out(run, root, tmp_path):
    shutil.copytree(root / "pacs", tmp_path / "few/pacs")
    options = {"file": {"benchmarks": ["imdb", "pacs"]}, "data": tmp_path / "few"}
    assert run(sources=["photo"], **options).tables[0].rows == [["imdb", "not run"]]
    with pytest.raises(UserError, match="imdb"):
        run(benchmarks=["imdb"], **options)


def test_a_dry_run_measures_and_writes_nothing(run, tmp_path):
    file = {"rows": [{"method": "erm", "grid": {"epochs": [1, 10]}}]}
    short, long = run(file=file, dry_run=True).estimates
    assert not (tmp_path / "out").exists()
    assert 0 < short.seconds < long.seconds
    run(file=file, settings={"epochs": 1})
    size = sum(path.stat().st_size for path in (tmp_path / "out/runs" / short.key).iterdir())
    assert short.bytes == pytest.approx(size, rel=0.05)
    assert [one.left for one in run(file=file, dry_run=True).estimates] == ["nothing", "training"]


def test_a_dry_run_counts_a_checkpoint_once_an_epoch(run, monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic = clock.perf_counter = lambda: clock.now

    def taking(seconds, method):
        def timed(*arguments):
            clock.now += seconds
            method(*arguments)

        return timed

    for module in (loop, dry_run):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(loop.Loop, "checkpoint", taking(100, loop.Loop.checkpoint))
    file = {"rows": [{"method": "erm", "settings": {"batch_size": 2}}]}
    options = {"file": file, "settings": {"epochs": 3, "validation": 0}, "dry_run": True}
    assert run(**options).estimates[0].seconds == 300
    monkeypatch.setattr(loop.Loop, "step", taking(1, loop.Loop.step))
    assert run(**options).estimates[0].seconds == 300 + 3 * 9  # 18 photos make 9 steps


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ({"seds": [1]}, {}, "mine.toml: Unknown setting 'seds'. Did you mean 'seeds'?"),
        ({"paper": {"seds": [1]}}, {}, "Did you mean 'seeds'?"),
        ({"rows": [{"method": "erm", "lable": "x"}]}, {}, "Did you mean 'label'?"),
        ({"rows": ["erm", "l2pg"]}, {}, "Did you mean 'l2gp'?"),
        ({"rows": ["erm", "erm"]}, {}, "2 rows are called 'erm'"),
        ({"rows": []}, {}, "at least 1"),
        ({"rows": [{"method": "erm", "grid": {"lr": [0.1, -1]}}]}, {}, "row 'erm lr=-1'"),
        ({"rows": [{"method": "erm", "only": ["pcas"]}]}, {}, "Did you mean 'pacs'?"),
        ({"benchmarks": ["pcas"]}, {}, "Did you mean 'pacs'?"),
        ({"benchmarks": [{"name": "pacs", "targets": ["skech"]}]}, {}, "Did you mean 'sketch'?"),
        ({"adapters": ["tbn"]}, {}, "Did you mean 'ttbn'?"),
        ({"baseline": "emr"}, {}, "no row 'emr'"),
        ({"order": "mixed"}, {}, "order = 'mixed'"),
        ({"extends": "mine.toml"}, {}, "extends itself"),
        ({"extends": "l2gp-mian"}, {}, "Did you mean 'l2gp-main'?"),
        ({}, {"settings": {"epoch": 1}}, "Did you mean 'epochs'?"),
        ({}, {"settings": {"seed": 1}}, "`seeds` or --seed"),
        ({}, {"settings": {"l2gp.alpha": 1}}, "no row uses it"),
        ({}, {"settings": {"ttbn.momentun": 1}, "adapters": ["ttbn"]}, "Did you mean 'momentum'?"),
        ({}, {"settings": {"backbone": "test_vit"}, "adapters": ["ttbn"]}, "needs batch norm"),
        ({"rows": [{"method": "erm", "grid": {"lr": [1]}}]}, {"settings": {"lr": 2}}, "no lr = 2"),
        ({"benchmarks": ["folders"]}, {"data": None}, "with --data"),
        ({}, {"sources": ["foto"]}, "Did you mean 'photo'?"),
        ({}, {"seeds": [-1]}, "whole numbers"),
        (
            {"rows": [{"method": "erm", "grid": HUGE_GRID}]},
            {},
            "mine.toml: A study may have at most",
        ),
        ({"seeds": list(range(5001)), "rows": ["erm", "ema"]}, {}, "at most 10,000 runs"),
        ({}, {"seeds": range(10**12)}, "at most 10,000 runs"),
        ({"streams": ["sorted"], "stream_seeds": list(range(101))}, {}, "100 stream seeds"),
        ({}, {"scale": "gpu"}, "Did you mean 'cpu'?"),
        ({}, {"executor": "rey"}, "Did you mean 'ray'?"),
        ({}, {"executor_options": {"address": "x"}}, "has no options"),
        ({}, {"tables_only": True}, "not a study folder"),
    ],
)
def test_a_mistake_is_refused_before_any_work(run, tmp_path, file, options, message):
    with pytest.raises(UserError) as refusal:
        run(file=file, **options)
    assert message in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("<<<<<<< HEAD", "not valid JSON"), ("[" * 10**5, "damaged"), ('{"format": 2}', "Upgrade")],
    ids=["conflict", "nested", "newer"],
)
def test_a_damaged_result_is_named(run, tmp_path, text, message):
    (tmp_path / "out/results").mkdir(parents=True)
    (tmp_path / "out/results/abc.json").write_text(text)
    with pytest.raises(UserError, match=rf"abc\.json.*{message}"):
        run()


def test_the_command_compares_methods_on_folders(command, tmp_path):
    write_domains(tmp_path / "own", ("[bold]day", "night"), ("cat", "dog"))
    arguments = ["study", "compare", "--data", tmp_path / "own", "--out", tmp_path / "out"]
    arguments += ["--method", "erm", "--seed", 0, "--workers", 1]
    arguments += [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
    code, output, _ = command(*arguments)
    assert code == 0
    assert "trained on [bold]day" in output
    code, output, _ = command(*arguments, "--tables-only", "--json")
    assert json.loads(output)["tables"][0]["rows"][0][-1] == "2/6"
    code, _, messages = command(*arguments, "--set", "lr=1e30", "--set", "epochs=3")
    assert (code, messages.splitlines()[-1]) == (1, "Error: 2 of the runs failed.")
