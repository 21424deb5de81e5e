import json
import re
import subprocess
import sys

import pytest

import anyshift
from anyshift.demos import comparison
from anyshift.demos.digits import digits


def test_help_imports_nothing_heavy():
    script = (
        "import sys\nfrom anyshift.cli import main\n"
        "try:\n    main(['--help'])\nexcept SystemExit:\n"
        "    print({'torch', 'numpy', 'pydantic'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "evaluate" in output and output.endswith("set()\n")


def test_every_public_name_exists():
    assert all(callable(getattr(anyshift, name)) for name in anyshift.__all__)


def test_train_evaluate_predict(command, stripes_folder, tmp_path):
    config, run = tmp_path / "config.toml", tmp_path / "run"
    config.write_text('backbone = "test_resnet"\nepochs = 9\n[l2gp]\nalpha = 0.5\nlr_plus = 0.1\n')
    flags = ["--method=l2gp", "--weights=none", "--size=32", "--epochs=1", "--set", "l2gp.alpha=2"]
    code, output, messages = command(
        "train", stripes_folder, "--out", run, "--config", config, *flags
    )
    assert (code, output) == (0, "")
    assert "Epoch 1/1: ce1" in messages and "\x1b" not in messages
    settings = anyshift.load(run).info["settings"]
    assert (settings["epochs"], settings["l2gp"]["alpha"], settings["l2gp"]["lr_plus"]) == (
        1,
        2,
        0.1,
    )

    result = json.loads(command("evaluate", run, stripes_folder, "--json")[1])
    (target,) = result["targets"]
    assert (result["adapter"], target["name"], target["images"]) == ("none", "stripes", 48)
    assert result["with_published_adapter"]["adapter"] == "ttbn"
    assert "adapter ttbn" in command("evaluate", run, stripes_folder, "--adapt=ttbn")[1]

    assert command("predict", run, stripes_folder, "--out", tmp_path / "p.csv")[0] == 0
    rows = [line.split(",") for line in (tmp_path / "p.csv").read_text().splitlines()[1:]]
    assert (
        sum(f"/{label}/" in path.replace("\\", "/") for path, label, _ in rows) / 48
        == result["accuracy"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train DATA --out NEW --method l2pg", "Did you mean 'l2gp'"),
        ("train DATA --out NEW --set lr", "KEY=VALUE"),
        ("train DATA --out NEW --epochs 0", "epochs = 0"),
        ("train DATA --out NEW --config missing.toml", "missing.toml: No such file"),
        ("train missing --out NEW --weights none --size 32", "missing"),
        ("train DATA", "--out"),
        ("evaluate NEW DATA", "not a trained model"),
        ("evaluate RUN DATA --adapt tbn", "Did you mean"),
        ("evaluate RUN DATA --order sortd", "Did you mean 'sorted'"),
        ("predict RUN DATA --out DATA", "is a folder"),
        ("list method", "Did you mean 'methods'"),
    ],
)
def test_a_mistake_exits_with_2(command, stripes_folder, stripes_run, tmp_path, arguments, message):
    paths = {"DATA": stripes_folder, "RUN": stripes_run, "NEW": tmp_path / "new"}
    code, output, messages = command(*(paths.get(word, word) for word in arguments.split()))
    assert (code, output) == (2, "")
    assert message in messages
    assert not paths["NEW"].exists()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("methods", "l2gp"),
        ("adapters", "ttbn"),
        ("benchmarks", "pacs"),
        ("recipes", "iai-pacs"),
        ("settings", "iai.branches"),
    ],
)
def test_list(command, kind, name):
    entries = json.loads(command("list", kind, "--json")[1])
    assert name in [entry["name"] for entry in entries]
    assert name in command("list", kind)[1]


def test_the_demo_mends_a_model_and_compares_the_methods(command, monkeypatch, tmp_path):
    monkeypatch.setitem(comparison.SETTINGS, "epochs", 1)
    monkeypatch.setattr(comparison, "digits", lambda seed: [x[:150] for x in digits(seed)])
    monkeypatch.setattr(comparison, "TRAINING_IMAGES", 100)
    code, output, _ = command("demo", "--out", tmp_path)
    table, line, tour = re.split("A rare defect|Mending a model", output)
    missed, rejected, still_missed, still_rejected = map(int, re.findall(r"(\d+) of \d", line))
    assert "scores 95%" in line and int(re.search(r"(\d+) were scratched", line)[1]) > 5
    assert still_missed / 30 + still_rejected / 570 < min(missed / 30 + rejected / 570, 0.3)
    source, before, expected, *_, after = map(int, re.findall(r"(\d+)%", tour))
    assert max(before, expected) + 15 < min(source, after)
    assert (tmp_path / "report.html").is_file() and command("demo", "--out", tmp_path)[0] == 2
    rows = [line.split() for line in table.splitlines() if "%" in line]
    assert code == 0 and "broken shortcut" in output
    assert [row[:2] for row in rows] == [
        [m, a] for m in ("erm", "l2gp", "iai") for a in ("none", "ttbn")
    ]
    assert {len(row) for row in rows} == {6}
