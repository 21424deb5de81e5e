# ruff: noqa: F811
import io
import shlex
import shutil
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from fastapi.testclient import TestClient
from PIL import Image

import anyshift
from anyshift import UserError
from anyshift.data import duplicates
from anyshift.field.sheet import Sheet
from anyshift.labelling.app import Goal, create_app
from anyshift.labelling.keys import assign_keys
from anyshift.labelling.next_command import next_command
from anyshift.labelling.session import Answer, Session
from tests.sites import fill, read_rows, site, tint_run, truth  # noqa: F401


def add(run, field, file, count, **options):
    return anyshift.label(run, field, labels=file, count=count, page=False, **options)


def opened(run, field, file, count=50):
    session = Session(anyshift.load(run), [field], Sheet(file), {}, 0, "cpu", strict=False)
    return TestClient(create_app(session, Goal(session, count, False), str), "http://127.0.0.1:1")


def test_each_call_adds_blank_rows_and_keeps_the_others(command, tint_run, site, tmp_path):
    file = tmp_path / "labels.csv"
    assert command("label", tint_run, site, "--labels", file, "--no-page", "--count", 12)[0] == 0
    assert {(row["label"], row["sampling"]) for row in read_rows(file)} == {("", "chosen")}
    first = read_rows(fill(file))
    assert {row["label"] for row in first[:3]} == {"c0", "c1", "c2"}
    add(tint_run, site, file, 10)
    add(tint_run, site, file, 5, random=True)
    rows = read_rows(file)
    assert (rows[:12], len({row["path"] for row in rows}), rows[-1]["sampling"]) == (
        [row | {"draw_order": ""} for row in first],
        27,
        "random",
    )
    assert add(tint_run, site, tmp_path / "again.csv", 12) == [row["path"] for row in first]


def test_a_random_round_of_known_copies_is_followed_by_another(tint_run, site, tmp_path):
    (field := tmp_path / "field").mkdir()
    first, second, *_ = sorted(site.iterdir())
    for index, picture in enumerate([first] * 200 + [second]):
        (field / f"{index}.png").write_bytes(picture.read_bytes())
    sheet = Sheet(tmp_path / "sample.csv")
    session = Session(anyshift.load(tint_run), [field], sheet, {}, 0, "cpu", strict=False)
    (goal := Goal(session, 2, random=True)).top_up()
    session.answer([Answer(id=session.rows()[0]["id"], label="c0")])
    goal.top_up()
    assert [row["label"] for row in session.rows()] == ["c0", ""]


def test_near_copies_are_never_asked_for(tint_run, tmp_path, caplog):
    (field := tmp_path / "field").mkdir()
    for index in range(5):
        coarse = np.random.default_rng(index).integers(0, 256, (8, 8, 3), np.uint8)
        picture = Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC)
        for name in ("a.png", "b.png", "c.jpg"):
            picture.save(field / f"{index}-{name}", quality=90)
        picture.resize((48, 48)).save(field / f"{index}-d.png")
    files = add(tint_run, field, tmp_path / "l.csv", 3) + add(
        tint_run, field, tmp_path / "l.csv", 9
    )
    assert sorted(map(truth, files)) == list("01234")
    assert "Found only 2 of 9" in caplog.text


def test_a_file_from_a_spreadsheet_keeps_its_own_columns_and_rows(tint_run, site, tmp_path):
    shutil.copy(next(site.glob("c0*")), tmp_path / "é.png")
    lines = ["note;File name;Class", "=1+1;é.png;C0", "-1,5;gone.png;c1"]
    (file := tmp_path / "labels.csv").write_bytes("\n".join(lines).encode("cp1252"))
    added = add(tint_run, site, file, 2)
    header, first, second, *new = file.read_bytes().decode("cp1252").split("\n")[:-1]
    assert header == f"{lines[0]};sampling;anyshift_id"
    assert [first, second] == [f"{line};given;" for line in lines[1:]]
    assert [line.split(";")[:4] for line in new] == [["", path, "", "chosen"] for path in added]


def write_video(file, frames):
    with av.open(str(file), "w") as container:
        stream = container.add_stream("ffv1", rate=1)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file


@pytest.mark.parametrize("kind", ["archive", "array", "video", "bytes"])
def test_copies_keep_their_size_and_name_and_count_as_the_fields_images(kind, tint_run, tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)
    pixels, folder = coarse.repeat(180, 1).repeat(180, 2), tmp_path / "field"
    folder.mkdir()
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"lot17_{index}.jpg")
    if kind == "archive":
        field, name = shutil.make_archive(folder, "zip", folder), "lot17_"
    elif kind == "video":
        field, name = write_video(tmp_path / "lot17.mkv", pixels), "lot17.mkv_t="
    elif kind == "array":
        field, name = pixels, "arrays["
    else:
        field, name = [x.read_bytes() for x in folder.iterdir()], "images["
    files = list(map(Path, add(tint_run, field, file := tmp_path / "l.csv", 3, random=True)))
    assert [(x.name.startswith(name), Image.open(x).size) for x in files] == [
        (True, (1440, 1080))
    ] * 3
    assert anyshift.estimate(tint_run, field, labels=fill(file, lambda _: "c0")).labelled == 3


def test_a_copy_never_replaces_another_picture_of_its_name(tint_run, site, tmp_path):
    pictures, files = sorted(site.iterdir())[:2], []
    for picture in pictures:
        with zipfile.ZipFile(tmp_path / "day.zip", "w") as archive:
            archive.write(picture, "IMG_1.png")
        files += map(Path, add(tint_run, tmp_path / "day.zip", tmp_path / "l.csv", 1))
    assert [(x.name, x.read_bytes()) for x in files] == [
        ("IMG_1.png", x.read_bytes()) for x in pictures
    ]


def test_each_choice_is_compared_in_detail_with_a_bounded_number(
    tint_run, site, tmp_path, monkeypatch
):
    sizes, compare = [], duplicates._same_picture
    monkeypatch.setattr(
        duplicates, "_same_picture", lambda a, b: sizes.append(len(a)) or compare(a, b)
    )
    assert len(add(tint_run, site, tmp_path / "l.csv", 60)) == 60
    assert 0 < max(sizes) <= 16


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "path,label,confidence\na.png,c0,0.900000\n"),
        ("l.csv", "path,label\na.png,c0,more\n"),
        ("l.csv", "a.png,c0\n"),
        ("l.csv", "year,sales\n2020,3\n"),
        ("l.json", "[]"),
    ],
)
def test_a_file_that_would_be_damaged_is_refused(name, text, tint_run, site, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=name):
        add(tint_run, site, tmp_path / name, 2)
    assert (tmp_path / name).read_text() == text


def test_pictures_come_at_their_own_size_from_any_format(tint_run, tmp_path):
    (field := tmp_path / "field").mkdir()
    tifffile.imwrite(field / "deep.tif", np.arange(300 * 200, dtype=np.uint16).reshape(200, 300))
    for source in (field, shutil.make_archive(tmp_path / "field", "zip", field)):
        file = tmp_path / f"{len(str(source))}.csv"
        for _ in range(2):  # the second sitting finds the image again
            client = opened(tint_run, source, file)
            (row,) = client.post("/state", json={}).json()["rows"]
            assert Image.open(io.BytesIO(client.get(f"/picture/{row['id']}").content)).size == (
                300,
                200,
            )


def test_answers_are_on_disk_at_once_beside_edits_from_elsewhere(tint_run, site, tmp_path):
    file = tmp_path / "labels.csv"
    client = opened(tint_run, site, file, count=25)
    rows = client.post("/state", json={}).json()["rows"]
    fields = {"id", "name", "size", "label", "skipped", "mark"}  # and no guess
    assert [set(row) for row in rows] == [fields] * 20
    client.post("/answer", json={"id": rows[0]["id"], "label": " C1"})
    client.post("/answer", json={"id": rows[1]["id"], "skipped": True})
    assert client.post("/answer", json={"id": rows[2]["id"], "label": "#N/A"}).status_code == 400
    assert [(row["label"], row["skipped"]) for row in read_rows(file)[:3]] == [
        ("c1", ""),
        ("", "yes"),
        ("", ""),
    ]
    fill(file, lambda _: "c2")
    client.post("/answer", json={"id": rows[2]["id"], "label": "=new"})
    state = client.post("/state", json={}).json()
    assert [row["label"] for row in state["rows"]] == ["c1", "c2", "=new", *["c2"] * 17, *[""] * 5]
    assert read_rows(file)[2]["label"] == "'=new"


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example:1"},
        {"origin": "http://127.0.0.1:2"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_another_site_can_neither_read_nor_post(headers, tint_run, site, tmp_path):
    client = opened(tint_run, site, tmp_path / "labels.csv")
    image = client.post("/state", json={}).json()["rows"][0]["id"]
    assert client.get(f"/picture/{image}", headers=headers).status_code == 403
    assert (
        client.post("/answer", json={"id": image, "label": "c0"}, headers=headers).status_code
        == 403
    )
    assert client.post("/answer", content=f'{{"id": {image}, "label": "c0"}}').status_code == 403
    assert not any(row["label"] for row in read_rows(tmp_path / "labels.csv"))


@pytest.mark.parametrize("own_file", [False, True])
def test_the_next_command_runs_round_after_round_with_the_flags(
    own_file, command, tint_run, site, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    lines = (f"{path},x.png,lot {path.name}\n" for path in site.iterdir())
    Path("field.csv").write_text("shot,path,batch\n" + "".join(lines))
    if own_file:
        Path("l.csv").write_text("shot,path,batch,verdict\n")
    flags = {"path_column": "shot", "group_column": "batch"}
    field, run = anyshift.Manifest("field.csv", **flags), tint_run
    for out, total in (("updated", 5), ("updated-2", 10)):
        sheet = Sheet(anyshift.Manifest("l.csv", label_column="verdict", **flags))
        session = Session(anyshift.load(run), [field], sheet, {"old c0": "c0"}, 0, "cpu", False)
        (goal := Goal(session, 5, random=False)).top_up()
        session.answer([Answer(id=x["id"], label=truth(x["name"])) for x in session.rows()])
        Path("l.csv").write_text(Path("l.csv").read_text().replace(",c0,", ",old c0,"))
        words = shlex.split(next_command(run, [field], session, None, random=False))
        assert (goal.labels, words[-1], command(*words[1:])[0]) == (total, out, 0)
        model, run = anyshift.load(out), out
        assert (model.classes, model.info["updates"][-1]["labelled"]) == (("c0", "c1", "c2"), total)


def test_a_class_named_like_a_key_has_it_and_moves_no_other_class():
    keys = assign_keys(["good", "bad", "ugly"], {})
    assert keys == {"good": "1", "bad": "2", "ugly": "3"}
    keys = assign_keys([*keys, "12", "A"], keys)
    assert keys == {"good": "4", "bad": "2", "ugly": "3", "12": "12", "A": "a"}


def test_a_picture_that_is_replaced_during_a_sitting_is_not_shown(tint_run, site, tmp_path):
    client = opened(tint_run, field := shutil.copytree(site, tmp_path / "f"), tmp_path / "l.csv", 1)
    (row,) = client.post("/state", json={}).json()["rows"]
    Image.new("RGB", (32, 32)).save(field / row["name"])
    assert "has taken its name" in client.get(f"/picture/{row['id']}").json()["detail"]
