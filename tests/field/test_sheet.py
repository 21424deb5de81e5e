# ruff: noqa: F811
"""The label file, as `label` changes it."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

import anyshift
from anyshift import Manifest, UserError
from anyshift.field.sheet import Sheet
from tests.sites import read_rows, site, tint_run, truth  # noqa: F401


def add(sheet, *names, sampling="chosen"):
    with sheet.changing():
        sheet.add([(name, "") for name in names], sampling)


def answer(sheet, row, label):
    with sheet.changing():
        sheet.answer({row: {"label": label}}, {})


@pytest.fixture
def sheet(tmp_path):
    add(sheet := Sheet(tmp_path / "labels.csv"), "a.png", "b.png", "c.png", sampling="random")
    return sheet


def labels(sheet):
    return Sheet(sheet.path).column("label")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("start", "codec", "delimiter"),
    [
        ("", "utf-8", ","),
        ("\ufeff", "utf-8", ";"),
        ("\ufeff", "utf-16-le", "\t"),
        ("\ufeff", "utf-16-be", "|"),
        ("sep=;\nMy labels\n\n", "cp1251", ";"),
    ],
)
def test_only_its_own_cells_change(start, codec, delimiter, newline, tmp_path):
    def content(*lines):
        text = start + "\n".join(lines).replace("·", delimiter)
        return text.replace("\n", newline).encode(codec)

    note = '"царапина·\nслева ""x"""'
    before = ['"path"·label·note··', f" a.png ··{note}··", "", "# done", '"b.png"·=A1·-1.50']
    (file := tmp_path / "labels.csv").write_bytes(content(*before))
    add(sheet := Sheet(file), "new.png")
    answer(sheet, 0, f"a{delimiter}b")
    token = sheet.column("anyshift_id")[0]
    assert file.read_bytes() == content(
        '"path"·label·note·sampling·anyshift_id',
        f' a.png ·"a·b"·{note}·given·{token}',
        "",
        "# done",
        '"b.png"·=A1·-1.50·given·',
        "new.png···chosen·",
        "",
    )


def test_a_name_that_a_guessed_encoding_cannot_hold_is_refused_until_it_is_named(tmp_path):
    (file := tmp_path / "labels.csv").write_bytes(
        raw := "path,label\na.png,скол\n".encode("cp1251")
    )
    with pytest.raises(UserError, match="--encoding"):
        answer(sheet := Sheet(file), 0, "брак")
    assert (file.read_bytes(), sheet.column("anyshift_id")) == (raw, [""])
    answer(Sheet(Manifest(file, encoding="cp1251")), 0, "брак")
    assert "a.png,брак".encode("cp1251") in file.read_bytes()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_file_and_its_journal_keep_its_permissions_and_links(mode, tmp_path):
    (file := tmp_path / "labels.csv").write_text("path,label\na.png,\n")
    file.chmod(mode)
    (link := tmp_path / "link.csv").symlink_to(file)
    answer(Sheet(link), 0, "x")
    assert link.is_symlink() and read_rows(file)[0]["label"] == "x"
    assert {x.stat().st_mode & 0o777 for x in (file, tmp_path / ".labels.csv.journal")} == {mode}


def test_two_users_lose_no_answer(sheet):
    add(sheet, *(f"{number}.png" for number in range(37)))

    def work(first):
        own = Sheet(sheet.path)
        for row in range(first, 40, 2):
            answer(own, row, f"user {first}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (0, 1)))
    assert labels(sheet) == ["user 0", "user 1"] * 20


@pytest.mark.parametrize("running", [True, False])
def test_an_older_copy_keeps_its_edits_and_loses_no_answer(sheet, running):
    answer(sheet, 0, "old")
    older = sheet.path.read_text().replace("c.png,,", "c.png,typed,")
    add(sheet, "d.png", "e.png", sampling="random")
    for row, label in [(0, "changed"), (1, "one"), (1, "two"), (2, "clicked"), (4, "last")]:
        answer(sheet, row, label)
    sheet.path.write_text(older.replace(",", ";"))
    sheet.refresh() if running else Sheet(sheet.path)
    cells = [line.split(";") for line in sheet.path.read_text().splitlines()[1:]]
    assert [row[1] for row in cells] == ["changed", "two", "typed", "", "last"]
    assert Sheet(sheet.path).column("draw_order") == list("12345")


def test_answers_are_put_back_once_the_spreadsheet_lets_go_of_the_file(sheet, monkeypatch):
    older = sheet.path.read_bytes()
    answer(sheet, 0, "first")
    sheet.path.write_bytes(older)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", Mock(side_effect=PermissionError(13, "In use")))
        with pytest.raises(UserError, match="If a spreadsheet has it open"):
            answer(sheet, 1, "refused")
    answer(sheet, 2, "later")
    assert labels(sheet) == ["first", "", "later"]


def test_a_copy_from_before_the_first_sitting_loses_no_answer(tmp_path):
    (file := tmp_path / "labels.csv").write_text(older := "path,label\nmine.png,x\n")
    add(sheet := Sheet(file), "a.png")
    answer(sheet, 1, "y")
    file.write_text(older)
    assert labels(sheet) == ["x", "y"]
    assert Sheet(file).column("sampling") == ["given", "chosen"]


def test_what_a_person_clears_or_deletes_stays_so(sheet):
    for row in range(3):
        answer(sheet, row, f"class{row}")
    sheet.path.write_text(sheet.path.read_text().replace("class2", ""))
    assert labels(sheet) == ["class0", "class1", ""]
    sheet.path.write_text("".join(sheet.path.read_text().splitlines(keepends=True)[:-1]))
    assert labels(sheet) == ["class0", "class1"]


def test_a_new_file_of_the_same_name_starts_afresh(sheet):
    answer(sheet, 0, "x")
    sheet.path.write_text("path,label\nother.png,\n")
    assert labels(sheet) == [""]
    sheet.path.unlink()
    add(Sheet(sheet.path), "a.png")
    assert labels(sheet) == [""]


def test_update_learns_the_answers_that_an_older_copy_was_saved_over(tint_run, site, tmp_path):
    files = anyshift.label(tint_run, site, labels=(file := tmp_path / "l.csv"), count=9, page=False)
    older, sheet = file.read_bytes(), Sheet(file)
    for row, path in enumerate(files):
        answer(sheet, row, truth(path))
    file.write_bytes(older)
    model = anyshift.update(tint_run, site, labels=file, out=tmp_path / "new")
    assert model.info["updates"][-1]["labelled"] == 9
