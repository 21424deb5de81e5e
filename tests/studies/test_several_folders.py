"""`study compare` with one `--data` for each domain."""

import json
import shutil
from pathlib import Path

import pytest

import anyshift
from anyshift import UserError
from anyshift.datasets import BENCHMARKS
from tests.data.pictures import picture
from tests.datasets.miniatures import write_domains
from tests.studies.small import TINY, run_keys


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root, domains in ("north", ("day", "night")), ("south", ("day", "fog")), ("sea", "xy"):
        write_domains(Path(root), domains, ("cat", "dog"))
    write_domains(Path("farm"), ["barn"], ("cow", "hen"))


def domains(*folders):
    return list(BENCHMARKS["folders"](".", {"folders": folders}).read_domains())


def test_each_folder_is_a_domain_and_shares_its_runs_with_the_folder_of_both(command):
    line = ["study", "compare", "--out", "out", "--method", "erm", "--seed", 0, "--workers", 1]
    line += [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
    code, output, _ = command(*line, "--data", "north/night", "--data", "north/day", "--json")
    assert code == 0 and len(keys := run_keys(Path("out"))) == 2
    assert json.loads(command(*line, "--data", "north", "--json")[1]) == json.loads(output)
    assert run_keys(Path("out")) == keys


def test_folders_of_domains_are_joined_and_namesakes_are_told_apart():
    assert domains("sea", "north") == ["day", "night", "x", "y"]
    assert domains("sea", "south/fog") == ["x", "y", "fog"]
    assert domains("north", "south") == ["north-day", "north-night", "south-day", "south-fog"]
    assert domains("south/day", "north/day") == ["north-day", "south-day"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("compare", ["north", "north/day"], "given twice"),
        ("compare", ["north/day", "north/day"], "given twice"),
        ("compare", ["north/day", "farm/barn"], "no class folder that another"),
        ("compare", ["north/day", "west"], "west: no such folder"),
        ("compare", ["north/day", "."], "would be taken for a domain"),
        ("iai-pacs", ["north", "south"], "give --data only once"),
    ],
)
def test_folders_that_cannot_all_be_used_are_refused(name, data, cause):
    with pytest.raises(UserError, match=cause):
        anyshift.study(name, "out", data=data, methods=["erm"], settings=TINY)


def test_a_copy_of_a_training_image_is_not_validated_on():
    write_domains(Path("own/day"), ("train", "val"), ("cat", "dog"))
    write_domains(Path("own"), ["night"], ("cat", "dog"))
    for number, file in enumerate(held := sorted(Path("own/day/val").glob("*/*"))):
        picture(100 + number, 32).save(file)
    shutil.copy(next(Path("own/day/train/cat").iterdir()), "own/day/val/cat/copy.png")
    options = {"methods": ["erm"], "seeds": [0], "sources": ["day"], "workers": 1}
    anyshift.study("compare", "out", data="own", settings=TINY, **options)
    (run,) = Path("out").rglob("model.json")
    assert anyshift.load(run.parent).info["data"]["validation_images"] == len(held)
