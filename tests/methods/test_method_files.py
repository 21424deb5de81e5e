"""A method in the user's own file, named as `module:Class`."""

import json
import sys
from pathlib import Path

import pytest

import anyshift
from anyshift import UserError
from anyshift.methods import METHODS
from anyshift.training.settings import parse_settings
from tests.datasets.miniatures import write_domains
from tests.studies.small import TINY, column, run_keys

CODE = """
from anyshift.methods import Part, Settings
from anyshift.methods.erm import ERM

class Plain(ERM):
    class Settings(ERM.Settings):
        beta: float = 0.1

class Flip(Part):
    name = "my-flip"

class Taken(ERM):
    name = "l2gp"

class Other:
    pass
"""


@pytest.fixture(autouse=True)
def restart(tmp_path, monkeypatch):
    """Work beside `mine.py`. Calling the fixture forgets that file, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(CODE)
    installed = {name: METHODS[name] for name in METHODS}

    def forget():
        sys.modules.pop("mine", None)
        monkeypatch.setattr(METHODS, "_entries", dict(installed))
        monkeypatch.setattr(METHODS, "references", {})

    forget()
    yield forget
    sys.modules.pop("mine", None)


def test_a_file_is_trained_and_its_model_opens_without_it(command, stripes_folder, restart):
    line = ["train", stripes_folder, "--out", "run", "--method", "mine:Plain+mine.py:Flip"]
    line += [x for key, value in TINY.items() for x in ("--set", f"{key}={value}")]
    assert command(*line, "--set", "plain.beta=0.5")[0] == 0
    restart()
    assert "already holds this run" in command(*line, "--set", "plain.beta=0.5")[2]
    restart()
    Path("mine.py").write_text(CODE + "\nEDITED = True\n")
    assert "the method's file was different" in command(*line, "--set", "plain.beta=0.5")[2]
    restart()
    settings = anyshift.load("run").info["settings"]
    assert (settings["method"], settings["plain"]["beta"]) == ("mine:Plain+mine.py:Flip", 0.5)
    assert "mine" not in sys.modules


def test_a_study_keeps_the_row_but_imports_only_what_the_command_names(restart):
    write_domains(Path("own"), ("day", "night"), ("cat", "dog"))
    options = {"data": "own", "seeds": [0], "sources": ["day"], "adapters": ["none"]}
    options["settings"] = TINY
    assert not anyshift.study("compare", "out", methods=["mine:Plain"], **options).failed
    restart()
    tables = anyshift.study("compare", "out", methods=["erm"], **options).tables
    assert "mine:Plain" in column(tables[0], "method") and "mine" not in sys.modules
    assert len(run_keys(Path("out"))) == 2
    restart()
    Path("mine.py").write_text(CODE + "\nEDITED = True\n")
    anyshift.study("compare", "out", methods=["mine:Plain"], **options)
    assert len(run_keys(Path("out"))) == 3


def test_a_workers_settings_name_the_file(restart):
    sent = json.dumps(parse_settings({"method": "mine:Plain", "plain.beta": 2}).to_dict())
    restart()
    assert parse_settings(json.loads(sent)).components["plain"]["beta"] == 2
    assert parse_settings({"method": "anyshift.methods.l2gp:L2GP"}).method == "l2gp"


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("mine:Plane", "Did you mean 'Plain'"),
        ("mine:Other", "not a subclass"),
        ("mine:Taken", "'l2gp' is already taken"),
        ("mine:", "not written as module:Class"),
        ("absent:Plain", "No module named 'absent'"),
        ("absent.py:Plain", "no such file"),
        ("broken:Plain", r"NameError.*broken.py, line 2"),
        ("json.py:Plain", "another module is already called json"),
    ],
)
def test_mistakes_are_named(method, cause):
    Path("broken.py").write_text("\nmissing\n")
    Path("json.py").write_text(CODE)
    with pytest.raises(UserError, match=cause):
        parse_settings({"method": method})
