import logging

import pytest

from anyshift import UserError
from anyshift.core.errors import import_extra
from anyshift.core.files import atomic, decode_text, read_json
from anyshift.core.progress import duration
from anyshift.core.settings import flatten, merge, parse_pairs, read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    text = '# réglages\nweights = "café.safetensors"\n[l2gp]\nalpha = 0.5\n'
    (tmp_path / "c.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_toml(tmp_path / "c.toml") == {"weights": "café.safetensors", "l2gp": {"alpha": 0.5}}


@pytest.mark.parametrize("raw", [b"path,label\na.png,cat\0\n", bytes(range(256)), b"a,\x81\n"])
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_binary_data_is_not_text(raw, encoding):
    with pytest.raises(UserError, match=r"x\.csv: not text.*--encoding"):
        decode_text(raw, "x.csv", encoding)


@pytest.mark.parametrize("text", ["", "a", "é", "½", "a,€", "a,良品", "a,+AGE-", "a,\x1b[32mb"])
def test_short_utf8_is_never_taken_for_another_encoding(caplog, monkeypatch, text):
    monkeypatch.setattr(logging.getLogger("anyshift"), "propagate", True)
    assert decode_text(text.encode(), "x.csv") == text
    assert not caplog.messages


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_stand_at_the_end_of_a_long_file(encoding):
    text = "image.png,good\n" * 100_000 + "last.png,rayé"
    assert decode_text(text.encode(encoding), "x.csv") == text


@pytest.mark.parametrize(
    ("encoding", "named"),
    [("utf-8", ""), ("utf-8-sig", ""), ("utf-16", "UTF-16"), ("cp1252", "Windows-1252")],
)
def test_a_warning_names_any_encoding_but_utf8(caplog, monkeypatch, encoding, named):
    monkeypatch.setattr(logging.getLogger("anyshift"), "propagate", True)
    assert decode_text("a,€".encode(encoding), "x.csv") == "a,€"
    assert decode_text("a,€".encode(encoding), "x.csv", encoding) == "a,€"
    assert [f"read as {named}" in message for message in caplog.messages] == [True] * bool(named)


@pytest.mark.parametrize("depth", [65, 5000])
def test_nesting_has_a_limit(tmp_path, depth):
    nested, dotted = "[" * depth + "]" * depth, "a." * depth + "a"
    for read, text in [(read_json, nested), (read_toml, f"a={nested}"), (read_toml, f"{dotted}=1")]:
        (tmp_path / "deep").write_text(text)
        with pytest.raises(UserError, match=r"deep: .*limit of 64 levels"):
            read(tmp_path / "deep")
    for pair in (f"a={nested}", f"{dotted}=1"):
        with pytest.raises(UserError, match="limit of 64 levels"):
            parse_pairs([pair])
    (tmp_path / "deep").write_text("[" * 64 + "]" * 64)
    assert str(read_json(tmp_path / "deep")) == "[" * 64 + "]" * 64


def test_an_endless_number_is_a_message(tmp_path):
    for read, start in [(read_json, ""), (read_toml, "a = ")]:
        (tmp_path / "long").write_text(start + "9" * 5000)
        with pytest.raises(UserError, match="long: not valid"):
            read(tmp_path / "long")


def test_pairs_are_typed_and_nest():
    pairs = ["lr=1e-3", "a.b=true", "a.c=[1, 2]", "name=l2gp+ema", "size=null"]
    expected = {"lr": 0.001, "a": {"b": True, "c": [1, 2]}, "name": "l2gp+ema", "size": None}
    assert parse_pairs(pairs) == expected
    assert merge(flatten(expected)) == expected


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "f") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(UserError, match=r'pip install "\.\[ray\]"\n.*pip install "ray>='):
        import_extra("no_such_module", "ray", "This")


def test_durations():
    assert [duration(s) for s in (4.4, 95, 7500)] == ["4s", "1m35s", "2h05m"]
