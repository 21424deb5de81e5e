"""Labels as people's tools write them, and the options that say how to read them."""

import json
import shutil
import zipfile
from base64 import urlsafe_b64encode

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from anyshift import Manifest, UserError
from anyshift.data import load_images, match_classes
from anyshift.data.manifest import from_record, to_record
from tests.data.pictures import SMALL, encoded, everything, names, picture, stack, warnings, write

FILES = ["a.png", "b.png", "c.png", "d.png"]
LABELS = ["cat", "dog", "cat", "dog"]
PAIRS = list(zip(FILES, LABELS, strict=True))
RECORDS = [{"file_name": file, "label": label} for file, label in PAIRS]


def lines(header, row):
    """Fill the pattern `row` in for each image."""
    rows = (
        row.format(n=n, file=file, id=file[0], label=label, cat=1 - n % 2, dog=n % 2)
        for n, (file, label) in enumerate(PAIRS)
    )
    return "\n".join([header, *rows]).lstrip("\n")


def task(file, *choices, cancelled=False, **data):
    def work(choice):
        return {"result": [{"from_name": "pet", "type": "choices", "value": {"choices": choice}}]}

    return {
        "data": {"image": f"/data/upload/3/0a1b2c3d-{file}", **data},
        "annotations": [work(choice) | {"was_cancelled": cancelled} for choice in choices],
        "predictions": [work(["emu"])],
    }


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def save(path, content):
    if isinstance(content, openpyxl.Workbook):
        content.save(path)
    elif isinstance(content, pa.Table):
        pq.write_table(content, path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "set" / "data", *FILES)
    return tmp_path / "set"


def load(root, name, content, **options):
    return load_images(Manifest(save(root / name, content), **options), SMALL)


STUDIO = "annotation_id,annotator,pet,id,image,lead_time"
FORMATS = {
    "one-hot.csv": lines("filename, cat, dog", "{file}, {cat}, {dog}"),
    "one-hot floats.csv": lines("image,cat,dog,UNK", "{id},{cat}.0,{dog}E+00,0.0"),
    "one-hot and age.csv": lines("image,age,cat,dog", "{id},4{n},{cat},{dog}"),
    "one-hot letters.csv": lines("filename,cat,dog,Y", "{file},{cat},{dog},0"),
    "known path.csv": lines("id,breed", "{id},{label}"),
    "known label.csv": lines("label,Bild", "{label},{file}"),
    "unknown names.csv": lines("Tiere\nid_code;diagnosis", "{id};{label}"),
    "label first.csv": lines("Tier,Bild", "{label},{file}"),
    "row numbers.csv": lines(",image,breed", "{n},{file},{label}"),
    "uploads.csv": lines(STUDIO, "{n},1,{label},{n},/data/upload/3/0a1b2c3d-{file},2.5"),
    "local.csv": lines(STUDIO, "{n},1,{label},{n},/data/local-files/?d=data%2F{file},2.5"),
    "tasks.json": [task(file, [label], label="old") for file, label in PAIRS],
    "records.json": RECORDS,
    "mapping.json": dict(PAIRS),
    "fiftyone.json": {"classes": ["dog", "cat"], "labels": {"a": 1, "b": 0, "c": 1.0, "d": "0"}},
    "fiftyone names.json": {"classes": None, "labels": {f[0]: {"label": x} for f, x in PAIRS}},
    "metadata.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "metadata.parquet": pa.Table.from_pylist(RECORDS),
    "book.xlsx": workbook(
        Notes=[["By hand"]],
        Pets=[["Pets"], [], [None, "File", "Class"]] + [[None, *p] for p in PAIRS],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_alike_by_itself_and_inside_its_folder(root, name):
    file = save(root / name, FORMATS[name])
    for source in (file, root):
        images = load_images(source, SMALL, strict=True)
        assert names(images) == LABELS
        assert (everything(images) == stack(4)).all()


@pytest.mark.parametrize(
    ("text", "flag", "options"),
    [
        (lines("id,age,dx", "{id},4{n},{label}"), "--label-column", {"label_column": "DX"}),
        (
            lines("id,class,category", "{id},{label},pet"),
            "--label-column",
            {"label_column": "class"},
        ),
        (lines("ref,lot,label", "{id},7,{label}"), "--path-column", {"path_column": "ref"}),
        (lines("id,scan,label", "{n},{file},{label}"), "--path-column", {"path_column": "scan"}),
        (lines("", "{file},lab,{label}"), "--label-column", {"label_column": 3}),
        (lines("", "{label},{file}"), "--path-column", {"path_column": "2"}),
        (lines("", "{file} {label} 0.{n}"), "--label-column", {"label_column": "2"}),
        (lines("", "{file} {dog} {label}"), "--label-column", {"label_column": "3"}),
        (lines("", "{file}\t{label}\tlab"), "--label-column", {"label_column": "2"}),
        (lines("", "{file} {label} lab"), "--label-column", {"label_column": "2"}),
        (
            lines("path,label,confidence", "{file},{label},0.9"),
            "--label-column",
            {"label_column": "label"},
        ),
    ],
)
def test_the_flag_that_a_message_names_is_the_one_that_helps(root, caplog, text, flag, options):
    try:
        assert names(load(root, "list.csv", text)) != LABELS
        said = warnings(caplog)
    except UserError as error:
        said = str(error)
    assert flag in said
    caplog.clear()
    assert names(load(root, "list.csv", text, **options)) == LABELS
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.png grade 1\nb.png grade 2", ["grade 1", "grade 2"]),
        ('a.png "cat 1"\nb.png "dog 2"', ["cat 1", "dog 2"]),
        (
            "a.png tench, Tinca tinca\nb.png goldfish, Carassius",
            ["tench, Tinca tinca", "goldfish, Carassius"],
        ),
        ("path label domain\na.png cat art\nb.png dog art", ["cat", "dog"]),
    ],
)
def test_lists_keep_labels_of_several_words(root, text, labels):
    assert names(load(root, "list.txt", text)) == labels


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (lines("file,caption", "{file},a {label}"), "--label-column"),
        (lines("file,weight", "{file},1.{n}"), "--label-column"),
        (lines("file,serial", "{file},S{n}"), "--label-column"),
        (lines("file,age,blurred,dark", "{file},4{n},{cat},0"), "--label-column"),
        (lines("file,cat,indoors", "{file},{cat},1"), "line 2 marks several classes"),
    ],
)
def test_other_columns_are_not_taken_for_labels(root, caplog, text, said):
    assert names(load(root, "list.csv", text)) == [None] * 4
    assert said in warnings(caplog)


def test_one_hot_rows_without_a_class_are_unlabelled(root, caplog):
    text = "filename,cat,dog,Unlabeled\na.png,1,0,0\nb.png,0,1,0\nc.png,0,0,1\nd.png,0,0,0"
    assert names(load(root, "_classes.csv", text)) == ["cat", "dog", None, None]
    assert "1 rows mark no class" in warnings(caplog)


def test_label_studio_gives_only_what_annotators_agreed_on(root, caplog):
    tasks = [task("a.png", ["cat"], ["cat"]), task("b.png", ["cat"], ["dog"]), task("c.png")]
    tasks.append(task("d.png", ["dog"], cancelled=True))
    assert names(load(root, "export.json", tasks)) == ["cat", None, None, None]
    assert "annotators disagree on 1 images" in warnings(caplog)


def test_a_workbook_has_typed_and_merged_cells_and_more_sheets(tmp_path, caplog):
    write(tmp_path, "001.png", "002.png", "003.png")
    book = workbook(May=[["id", "label"], [1, 7], [2], [3, 8.0]], June=[["id", "label"], [4, 7]])
    book["May"].merge_cells("B2:B3")
    assert names(load(tmp_path, "book.xlsx", book)) == ["7", "7", "8"]
    assert "only its sheet 'May' is read. To use 'June'" in warnings(caplog)
    book["May"]["XFD1000000"] = "stray"
    with pytest.raises(UserError, match="row 1,000,000 and column 16,384, past the limit"):
        load(tmp_path, "book.xlsx", book)


def open_document(path, rows):
    """Write rows of cells. A cell is its text, or its attributes and its text."""

    def cell(text, attributes=""):
        kind = 'office:value-type="string"' if text else ""
        return f"<table:table-cell {kind} {attributes}><text:p>{text}</text:p></table:table-cell>"

    def row(repeats, *cells):
        cells = "".join(cell(x) if isinstance(x, str) else cell(*x) for x in cells)
        return f'<table:table-row table:number-rows-repeated="{repeats}">{cells}</table:table-row>'

    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        rows = "".join(row(*cells) for cells in rows)
        book.writestr("content.xml", f'<table:table table:name="May">{rows}</table:table>')
    return path


def test_an_open_document_workbook_has_merged_cells_and_a_limit(tmp_path):
    write(tmp_path, *FILES)
    merged = ("cat", 'table:number-rows-spanned="2"')
    rows = [(2, ""), (1, "file", "label"), (1, "a.png", merged), (1, "c.png"), (1, "b.png", "dog")]
    blank = ("", 'table:number-columns-repeated="40"')
    book = open_document(tmp_path / "a.ods", [*rows, (1_000_000, blank)])
    assert names(load_images(book, SMALL)) == ["cat", "cat", "dog"]
    for rest in ([(1_000_000, blank), (1, blank, "stray")], [(1_000_000, ("x", blank[1]))]):
        with pytest.raises(UserError, match=r"reaches to row 1,000,00. and column 4., past the"):
            load_images(open_document(book, rows + rest), SMALL)


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv"])
@pytest.mark.parametrize(
    ("upper", "lower", "options"),
    [
        (
            ["", "Verdict", "", "Size"],
            ["Image", "cat", "dog", "w", "h"],
            {"label_column": "verdict"},
        ),
        (["Image", "Label", "", "Size"], ["", "cat", "dog", "w", "h"], {}),
        (["Image", "Verdict", "", "Size"], ["", "cat", "dog", "w", "h"], {}),
    ],
)
def test_the_ticked_column_under_a_heading_is_the_label(root, name, upper, lower, options):
    body = [[file[0], "X" * (x == "cat"), "✓" * (x == "dog"), "40", "9"] for file, x in PAIRS]
    rows = [["Survey"], upper, lower, *body]
    book = workbook(May=rows)
    for cells in ("B2:C2", "D2:E2", *(["A2:A3"] if upper[0] else [])):
        book["May"].merge_cells(cells)
    content = book if name == "a.xlsx" else "\n".join(map(",".join, rows))
    assert names(load(root, name, content, **options)) == LABELS


def answered(file, *results):
    return {"data": {"image": file}, "annotations": [{"result": list(results)}]}


def answer(question="pet", region=None, **value):
    return {"id": region, "from_name": question, "value": value}


def test_label_studios_answers_about_a_region_do_not_label_the_image(root):
    box = answer("box", "r1", x=1, y=1, width=5, height=5)
    parts = [
        box,
        answer("state", "r1", choices=["ok"]),
        answer("state", "r2", x=9, choices=["bad"]),
    ]
    tasks = [answered("a.png", *parts), answered("b.png", *parts[::-1])]
    assert names(load(root, "a.json", tasks)) == [None, None]
    tasks[0]["annotations"][0]["result"].append(answer(choices=["cat"]))
    assert names(load(root, "a.json", tasks)) == ["cat", None]


def test_label_studios_taxonomies_and_ratings_are_labels(root):
    branches = [["pet", "cat"]], [["pet"], ["pet", "dog"]], [["pet", "other"]], [["wild", "other"]]
    labels = ["cat", "dog", "pet > other", "wild > other"]
    rows = list(zip(FILES, branches, strict=True))
    full = [answered(file, answer(taxonomy=x), answer("stars", rating=3)) for file, x in rows]
    flat = [
        {"image": f, "annotator": 1, "annotation_id": 1, "pet": [{"taxonomy": x}]} for f, x in rows
    ]
    assert names(load(root, "a.json", full)) == labels
    assert names(load(root, "a.json", full, label_column="stars")) == ["3"] * 4
    assert names(load(root, "a.json", flat, label_column="pet")) == labels


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/0a1b2c3d-leaf_1.png",
        "/data/upload/0a1b2c3d-leaf_1.png",
        "https://x.invalid/studio/data/local-files/?d=photos/leaf%20%281%29.png",
        "/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-leaf_1.png",
        "/tasks/7/resolve/?fileuri=" + urlsafe_b64encode(b"s3://b/leaf (1).png").decode(),
        "azure-blob://b/may/leaf (1).png",
    ],
)
def test_label_studios_addresses_lead_to_the_originals(tmp_path, address):
    write(tmp_path, "photos/leaf (1).png", "photos/leaf (2).png")
    images = load(tmp_path, "a.json", [answered(address, answer(choices=["rust"]))])
    assert images.paths == (str(tmp_path / "photos/leaf (1).png"),)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("ImageSets/Main/boat_train.txt", "a 1\nb -1\nc 0\nd -1", ["1", "-1", None, "-1"]),
        ("boat.txt", "a  1\nb -1\nc  0\nd -1", ["1", "-1", None, "-1"]),
        ("some.txt", "a 1\nb -1\nc 0\nd -1", ["1", None, "0", None]),
    ],
)
def test_a_voc_class_list_keeps_its_absent_images(tmp_path, name, text, labels):
    write(tmp_path / "JPEGImages", *FILES)
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    assert names(load(tmp_path, name, text)) == labels


def test_an_id_names_one_file_and_never_a_folder(tmp_path, caplog):
    write(tmp_path, "images/a/photo/a.png", "images/b/b.png", "images/c/1.png")
    text = "id,label\na,cat\nb,dog"
    assert (everything(load(tmp_path, "a.csv", text)) == stack(2)).all()
    assert not len(load(tmp_path, "a.csv", "id,label\nimages/c,cat"))
    assert "c names a folder" in warnings(caplog)
    for twins in (["images/b/b.jpg"], ["a.png", "b.png", "b.jpg"]):
        with pytest.raises(UserError, match=r"b fits several files \(.*b\.jpg, .*b\.png\)"):
            load(write(tmp_path, *twins), "a.csv", text)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("c.png,cat;emu\nd.png,emu|dog", "lines 4, 5: several labels in one cell"),
        ('c.png,"Dog, cat"', "line 4: several labels"),
        ("c.png,\"['cat', 'emu']\"", "line 4: several labels"),
        ("c.png,cat dog\nd.png,dog cat", "lines 4, 5: several labels"),
        ("c.png,cat\nA.PNG,dog", "lines 2, 5: different labels for one image"),
    ],
)
def test_several_labels_for_an_image_cannot_be_learnt_but_do_not_stop_predictions(
    root, rows, message
):
    file = save(root / "labels.csv", f"path,label\na.png,cat\nb.png,dog\n{rows}")
    for source in (file, root):
        with pytest.raises(UserError, match=f"labels.csv, {message}"):
            load_images(source, SMALL, role="train")
        assert len(load_images(source, SMALL)) > 2


def test_two_sources_must_agree_on_an_images_label(root):
    may = save(root / "may.csv", "path,label\na.png,cat\nb.png,dog")
    june = save(root / "june.csv", "path,label\na.png,Cat\nb.png,cat")
    with pytest.raises(UserError, match=r"b\.png is labelled 'dog' in may and 'cat' in june"):
        load_images([may, june], SMALL, role="train")


def test_names_of_several_words_are_one_label(root):
    labels = ["baseball", "bat", "baseball bat", "bat, flying fox"]
    text = "\n".join(["path,label", *(f'{f},"{x}"' for f, x in zip(FILES, labels, strict=True))])
    assert names(load_images(save(root / "a.csv", text), SMALL, role="train")) == labels


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.json", [task("a.png", ["cat", "dog"])], {}, "'pet' holds several values"),
        (
            "a.csv",
            STUDIO + '\n1,1,"{""choices"": [""a"", ""b""]}",1,a.png,2',
            {"label_column": "pet"},
            "several values",
        ),
        ("a.jsonl", '{"file": "a.png", "label": [0, 1]}', {}, "line 1: 'label' holds several"),
        ("a.jsonl", '{"file": "a.png"}\n{"file', {}, "line 2: not valid JSON"),
        ("a.json", {"images": [], "annotations": []}, {}, "not a list of records"),
        ("a.json", {"classes": ["cat"], "labels": {"a": 1}}, {}, "only 1 classes"),
        ("a.csv", "path,label\na.png,x", {"label_column": "dx"}, "no column 'dx'.* path, label"),
        ("a.csv", "path,label\na.png," + "9" * 5000, {}, "line 2: .*limit of 4,096"),
        ("a.csv", "path,label\na.png," + "x" * 200_000, {}, "line 2: .*limit of 4,096"),
        ("a.txt", "x " * 5000, {}, "line 1: .*limit of 4,096"),
        ("a.csv", "path\n" + "a/" * 1500 + "x.png", {}, "limit of 64 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_label_files_are_named(root, name, content, options, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(root, name, content, **options)


def test_the_encoding_can_be_named(root, caplog):
    (root / "a.csv").write_text("path,label\na.png,кошка\n", "cp1251")
    assert load_images(Manifest(root / "a.csv", encoding="cp1251"), SMALL).classes == ("кошка",)
    assert load_images(Manifest(root, encoding="cp1251"), SMALL).classes == ("кошка",)
    assert not warnings(caplog)
    load_images(root / "a.csv", SMALL)
    assert "Windows-1252" in warnings(caplog) and "--encoding" in warnings(caplog)
    with pytest.raises(UserError, match="'rot13' is not a text encoding"):
        Manifest(root, encoding="rot13")


@pytest.mark.parametrize(
    "path", ["{id}", "old/{file}", "C:\\old\\{file}", "https://x.invalid/{file}?v=1"]
)
def test_the_images_folder_can_be_named(root, caplog, path):
    (lists := root.parent / "far" / "away").mkdir(parents=True)
    text = lines("path,label", path + ",{label}")
    assert len(load(lists, "a.csv", text)) == 0
    assert "--images" in warnings(caplog)
    assert (everything(load(lists, "a.csv", text, images=root)) == stack(4)).all()


@pytest.mark.parametrize(
    "files",
    [
        ["jpeg/train/a", "jpeg/train/b", "jpeg/train/c", "jpeg/train/d", "jpeg/test/a"],
        ["part_1/a", "part_1/b", "part_1/c", "part_2/d"],
        [
            "train_set/a",
            "train_set/b",
            "train_set/c",
            "train_set/d",
            *(f"test_set/{x}" for x in "abcd"),
        ],
    ],
)
def test_images_are_found_by_name_below_the_manifest(tmp_path, files):
    write(tmp_path, *(f"{file}.png" for file in files))
    images = load(tmp_path, "train.csv", lines("id,label", "{id},{label}"))
    assert images.paths == tuple(str(tmp_path / f"{file}.png") for file in files[:4])


def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path):
    write(tmp_path, *(f"images/{file}" for file in FILES[:3]), "rejected/d.png")
    assert len(load(tmp_path, "a.csv", lines("path,label", "{file},{label}")).skipped) == 1
    assert len(load(tmp_path, "a.csv", lines("path,label", "{label}/{file},{label}"))) == 0


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "path,label,confidence", "{file},{label},0.9{n}"),
        ("labels.csv", "path;label;confidence;p_cat;p_dog;novelty", "{file};{label};0,9;0,9;0,1;3"),
        ("labels.csv", "confidence,label,path", "0.5,{label},{file}"),
        ("sample_submission.csv", "id,label", "{id},0"),
        ("sampleSubmission.csv", "id,breed", "{id},cat"),
    ],
)
def test_predictions_and_placeholders_are_not_labels(root, caplog, name, header, row):
    file = save(root / name, lines(header, row))
    for source in (file, root, Manifest(root, label_column="2")):
        caplog.clear()
        assert names(load_images(source, SMALL)) == [None] * 4
        assert name in warnings(caplog) and "--label-column" in warnings(caplog)


@pytest.mark.parametrize(
    ("column", "value", "warned"), [("confidence", "high", False), ("p_cat", "0.3", True)]
)
def test_other_tables_keep_their_labels(root, caplog, column, value, warned):
    text = lines(f"path,label,{column}", "{file},{label}," + value)
    assert names(load(root, "a.csv", text)) == LABELS
    assert ("predictions" in warnings(caplog)) == warned


def test_numbers_match_without_their_leading_zeros():
    assert match_classes(["1", "002", "10", "0", "3"], ["00", "01", "02", "10"]).tolist() == [
        1,
        2,
        3,
        0,
        -1,
    ]
    assert match_classes(["1", "01", "1.5"], ["01", "001", "01.5"]).tolist() == [-1, 0, -1]


def test_parquet_columns_can_be_chosen(tmp_path, caplog):
    left, right = ([encoded(picture(seed))] for seed in (1, 0))
    table = pa.table({"left": left, "right": right, "dx": ["cat"]})
    with pytest.raises(UserError, match="--path-column"):
        load(tmp_path, "a.parquet", table)
    assert names(load_images(Manifest(tmp_path / "a.parquet", path_column="left"), SMALL)) == [None]
    assert "--label-column" in warnings(caplog)
    images = load_images(
        Manifest(tmp_path / "a.parquet", path_column="right", label_column="dx"), SMALL
    )
    assert names(images) == ["cat"] and (everything(images) == stack(1)).all()


def test_options_reach_into_an_archive(root, tmp_path):
    save(root / "a.csv", lines("id,age,dx", "{id},4{n},{label}"))
    archive = shutil.make_archive(str(tmp_path / "pets"), "zip", root)
    assert names(load_images(Manifest(archive, label_column="dx"), SMALL)) == LABELS


def test_a_recorded_manifest_is_found_from_another_folder(root, monkeypatch):
    save(root / "a.csv", lines("id,age,dx", "{id},4{n},{label}"))
    monkeypatch.chdir(root)
    record = json.dumps(to_record(Manifest("a.csv", label_column="dx", images="data")))
    assert from_record(to_record("a.csv")) == str(root / "a.csv")
    monkeypatch.chdir(root.parent)
    assert names(load_images(from_record(json.loads(record)), SMALL)) == LABELS
