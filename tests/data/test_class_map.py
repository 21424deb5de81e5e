import json

import pytest

from anyshift import UserError
from anyshift.data.class_map import read_class_map, rename_classes
from anyshift.testing import stripes
from tests.tiny import write_folders

PAIRS = {"kitten": "cat", "chat, é": "cat"}


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("m.txt", "kitten = cat\n\nchat, é=cat\n", "utf-8"),
        ("m.csv", 'old,new\r\nkitten,cat\r\n"chat, é",cat', "utf-8-sig"),
        ("m.csv", "kitten;cat\nchat, é;cat\n;\n", "cp1252"),
        ("m.txt", "kitten\tcat\nchat, é\tcat", "utf-16"),
        ("m.csv", 'new,old\ncat,kitten\ncat,"chat, é"\nnew,old\n', "utf-8"),
        ("m.csv", "Pets\n\n;Note;To;From\n1;young;cat;kitten;\n2;;cat;chat, é", "utf-8"),
        ("m.csv", "sep=;\nNew label;Label\ncat;kitten\ncat;chat, é", "utf-8"),
        ("m.json", json.dumps(PAIRS), "utf-8"),
    ],
)
def test_a_file_gives_the_same_map_however_it_was_saved(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_class_map([str(tmp_path / name), "pup=dog"]) == PAIRS | {"pup": "dog"}


@pytest.mark.parametrize(
    ("given", "cause"), [(["a=b", "a=c"], "two names"), ("a=", "lacks a name"), ("a", "neither")]
)
def test_an_unclear_map_is_refused(given, cause):
    with pytest.raises(UserError, match=cause):
        read_class_map(given)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.csv", "source,target\na,b", "line 1: cannot tell which of 'source' and 'target'"),
        ("m.txt", "a=b\nnew=old\nc=d", "line 2: cannot tell which"),
        ("m.csv", "a,b\nc,d,e", "line 2: write one pair"),
        ("m.csv", "old,new\na,\n", "line 2: write one pair"),
        ("m.csv", "old,new\na,b\nc,#N/A", "line 3: write one pair"),
        ("m.csv", "old,new\n", "no pairs"),
        ("m.json", '{"a": ["b", "c"]}', "one object"),
    ],
)
def test_a_file_that_leaves_the_direction_or_a_name_open_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read_class_map(tmp_path / name)


def test_numbers_in_a_map_are_read_as_in_a_label_file(tmp_path):
    (tmp_path / "m.csv").write_text("old;new\ncat;1,0\ndog;2E+00")
    assert read_class_map(tmp_path / "m.csv") == {"cat": "1", "dog": "2"}


def test_classes_are_merged_and_swapped_and_a_typo_is_named(caplog):
    images = rename_classes(stripes(3), {"ACROSS": "down", "down": "across", "gird": "x"})
    assert [images.classes[label] for label in images.labels] == ["down", "across", "grid"]
    assert "Did you mean 'grid'?" in caplog.text
    assert rename_classes(stripes(3), {"across": "grid"}).classes == ("down", "grid")


def test_commands_take_a_map_and_lead_with_the_accuracy_over_all_images(
    command, stripes_run, tmp_path
):
    data = write_folders(stripes(30, seed=1).replace(classes=("x", "y", "z")), tmp_path / "data")
    assert "--map OLD=NEW" in command("evaluate", stripes_run, data)[2]
    flags = ["--map", "x=across", "--map", "y=down"]
    result = json.loads(command("evaluate", stripes_run, data, *flags, "--json")[1])
    assert result["accuracy"] == pytest.approx(result["known_class_accuracy"] * 2 / 3)
    assert "on known classes" in command("evaluate", stripes_run, data, *flags)[1]
    page = tmp_path / "report.html"
    assert command("report", stripes_run, "--data", data, "--out", page, *flags)[0] == 0
    for part in ("On known classes", "Precision", "90% interval", 'id="coverage"', 'class="novel"'):
        assert part in page.read_text("utf-8")
