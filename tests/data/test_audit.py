import json

import typer
from typer.testing import CliRunner

from anyshift.cli import cache
from anyshift.cli.inspect import inspect as inspect_command
from anyshift.data import inspect
from tests.data.pictures import picture, write


def run(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_counts_sizes_duplicates_conflicts_and_leaks(tmp_path):
    write(tmp_path, "train/cat/0.png", "train/cat/1.png", "train/cat/2.png", "train/dog/3.png")
    write(tmp_path, "train/dog/copy of 0.png")
    picture(1).resize((96, 48)).save(tmp_path / "train/cat/wide 1.jpg", quality=95)
    write(tmp_path, "test/cat/2.png", first_seed=2)
    (tmp_path / "train/dog/empty.jpg").touch()

    def found(sets):
        return sorted([path.rpartition("/")[2] for path in copies["paths"]] for copies in sets)

    result = json.loads(run(inspect_command, tmp_path, "--json"))
    assert (result["images"], result["classes"]) == (7, {"cat": 5, "dog": 2})
    assert result["skipped"] == [
        {"path": str(tmp_path / "train/dog/empty.jpg"), "cause": "empty file"}
    ]
    assert (result["imbalance"], result["splits"]) == (2.5, {"test": 1, "train": 6})
    assert result["sizes"] == {"smallest": [16, 16], "median": [16, 16], "largest": [96, 48]}
    assert found(c for c in result["duplicates"] if not c["exact"]) == [["1.png", "wide 1.jpg"]]
    assert found(result["conflicts"]) == [["0.png", "copy of 0.png"]]
    assert found(result["leaks"]) == [["2.png", "2.png"]]
    assert len(inspect([tmp_path / "train", tmp_path / "test"]).leaks) == 1


def test_groups_that_straddle_splits(tmp_path):
    write(tmp_path, "a.png", "b.png", "c.png")
    rows = "path,label,group,split\na.png,x,p1,train\nb.png,x,p1,test\nc.png,y,p2,test\n"
    (tmp_path / "all.csv").write_text(rows)
    result = inspect(tmp_path / "all.csv")
    assert (result.groups, result.leaked_groups) == (2, ["p1"])


def test_nothing_readable_is_a_result(tmp_path):
    (tmp_path / "a.jpg").touch()
    assert "0 images" in run(inspect_command, tmp_path)


def test_names_are_printed_as_they_are(tmp_path):
    assert "[bold]cat" in run(inspect_command, write(tmp_path, "[bold]cat/a.png", "dog/a.png"))


def test_cache_commands(tmp_path, own_cache):
    def listed():
        return json.loads(CliRunner().invoke(cache.app, ["list", "--json"]).stdout)

    inspect(write(tmp_path / "pets", "cat/a.png"))
    assert [entry["source"] for entry in listed()] == [str((tmp_path / "pets").resolve())]
    assert "64 px" in CliRunner().invoke(cache.app, ["list"]).stdout
    assert CliRunner().invoke(cache.app, ["clear"]).exit_code == 0
    assert listed() == []
