"""Boxes and points, from a marks file or from the label file itself."""

import shutil

import pytest

from anyshift import UserError
from anyshift.data import Decoding, all_group_ids, concatenate, load_images
from anyshift.data.marks import marks_of, with_marks
from anyshift.data.preselection import preselect
from anyshift.data.sources import read_sources
from tests.data.pictures import SMALL, names, picture, warnings

FILES = ["bad/a.png", "bad/b.png", "good/a.png"]
HEADER = "path,left,top,right,bottom\n"
MARKS = HEADER + "bad/a.png,10,5,1300,20.5\nbad/b.png,7,9,7,9\nbad/a.png,0,0,30,40\n"
LABELLED = (
    "path,label,left,top,right,bottom\nbad/a.png,bad,10,5,1300,20.5\nbad/b.png,bad,7,9,7,9\n"
    "good/a.png,good,,,,\nbad/a.png,bad,0,0,30,40\n"
)
BOXES = [[[10, 5, 1300, 20.5], [0, 0, 30, 40]], [[7, 9, 7, 9]], []]


@pytest.fixture
def root(tmp_path):
    for seed, file in enumerate(FILES):
        (path := tmp_path / "set" / file).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).resize((1400, 40)).save(path)
    return tmp_path / "set"


def save(path, text):
    path.write_text(text, "utf-8")
    return path


def boxes(images):
    assert all(marks.shape[1:] == (4,) for marks in marks_of(images))
    return [marks.tolist() for marks in marks_of(images)]


def marked(root, text):
    return with_marks(load_images(root, SMALL), save(root / "marks.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        MARKS,
        MARKS.replace(",", ";").replace("20.5", "20,5").replace("1300", "1 300"),
        MARKS.replace("1300", '"1,300.0"').replace("/", "\\").replace(".png", ""),
        MARKS.replace(HEADER, "Defects\n\nFile,X_min,Y_min,X_max,Y_max\n"),
        MARKS + "bad/b.png,7,9,7,9\ngood/a.png,NA,NA,NA,NA\ngood/a.png,0,0,0,0\n",
        MARKS.replace("30,40", "30,41"),
        LABELLED,
    ],
)
def test_a_marks_file_reads_alike_however_it_was_written(root, text):
    assert boxes(marked(root, text)) == BOXES


def test_marks_of_other_images_are_passed_over_but_some_must_fit(root, caplog):
    file = save(root / "marks.csv", MARKS)
    assert boxes(with_marks(load_images(root / FILES[1], SMALL), file)) == BOXES[1:2]
    assert not warnings(caplog)
    with pytest.raises(UserError, match="marks none of the images"):
        with_marks(load_images(root / "good", SMALL), file)
    assert boxes(marked(root, MARKS + "bda/a.png,1,2,3,4")) == BOXES
    assert "1 marks of missing files: bda/a.png" in warnings(caplog)


def test_marks_reach_into_an_archive(root, tmp_path):
    save(root / "labels.csv", LABELLED)
    (far := tmp_path / "far" / "away").mkdir(parents=True)
    archive = shutil.make_archive(str(far / "parts"), "zip", root)
    images = load_images(archive, SMALL)
    assert boxes(with_marks(images, save(far / "marks.csv", MARKS))) == BOXES
    with pytest.raises(UserError, match=r"line 2: a\.png fits several images"):
        with_marks(images, save(far / "marks.csv", HEADER + "a.png,1,2,3,4"))
    (root / "bad").rename(root / "part_1"), (root / "good").rename(root / "part_2")
    save(root / "labels.csv", LABELLED.replace("bad/", "part_1/").replace("good/", "part_2/"))
    assert boxes(load_images(shutil.make_archive(str(far / "flat"), "zip", root), SMALL)) == BOXES


@pytest.mark.parametrize("sides", ["left,top,right,bottom", "xmin,ymin,xmax,ymax"])
def test_an_images_rows_in_a_label_file_are_one_image(root, sides):
    file = save(root / "labels.csv", LABELLED.replace("left,top,right,bottom", sides))
    images = load_images(file, SMALL, role="train")
    assert names(images) == ["bad", "bad", "good"] and boxes(images) == BOXES
    assert not images.columns and not all_group_ids(images).any()


def test_marks_follow_their_images(root):
    file = save(root / "labels.csv", LABELLED)
    images, plain = load_images(file, SMALL), load_images(root / "good", SMALL)
    assert boxes(plain) == [[]]
    assert boxes(concatenate([plain, images.subset([1, 0])])) == [[], BOXES[1], BOXES[0]]
    parts, _ = preselect(list(read_sources(file, None)), SMALL, 2, 0, by_class=True)
    chosen = load_images(parts, SMALL)
    assert len(chosen) == 2
    assert boxes(chosen) == [BOXES[images.paths.index(path)] for path in chosen.paths]
    resized = load_images(images, Decoding(size=8))
    _, width, height = resized.records[1]
    assert boxes(resized)[1] == [pytest.approx([width / 200, 9 * height / 40] * 2)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("10,5,wide,20", "right is 'wide'"),
        ("10,5,,", "right is empty"),
        ("10,5,inf,20", "right is 'inf'"),
        ("30,20,8,8", "ends before it starts"),
        ("10,5,20,60", "reaches outside .* 1400 pixels wide and 40 high"),
        ("-9,5,20,30", "reaches outside"),
        ("0.1,0.2,0.5,1", "fractions"),
        ('10,5,"1,300",20', "thousands separator"),
    ],
)
def test_a_wrong_mark_is_refused_with_its_line(root, row, cause):
    with pytest.raises(UserError, match=f"marks.csv, line 5: .*{cause}"):
        marked(root, f"{MARKS}bad/b.png,{row}")
    with pytest.raises(UserError, match=f"labels.csv, line 6: .*{cause}"):
        load_images(save(root / "labels.csv", f"{LABELLED}bad/b.png,bad,{row}"), SMALL)


def test_boxes_that_may_be_corners_or_centres_are_not_guessed(root, caplog):
    text = LABELLED.replace("left,top,right,bottom", "x,y,w,h")
    with pytest.raises(UserError, match="left, top, right and bottom"):
        marked(root, text)
    images = load_images(save(root / "labels.csv", text), SMALL)
    assert names(images) == ["bad", "bad", "good"] and boxes(images) == [[], [], []]
    assert "x, y are not marks" in warnings(caplog)
    assert not load_images(save(root / "a.csv", "path,x,y\nbad/a.png,3,4"), SMALL).classes


def test_one_hot_classes_may_be_named_like_sides(root):
    images = load_images(
        save(root / "a.csv", HEADER + "bad/a.png,0,1,0,0\nbad/b.png,1,0,0,0"), SMALL
    )
    assert names(images) == ["top", "left"] and boxes(images) == [[], []]


def test_a_data_frame_has_marks_and_one_label_for_an_image(root):
    frame = pytest.importorskip("pandas").read_csv(save(root / "labels.csv", LABELLED))
    frame["path"] = [str(root / file) for file in frame["path"]]
    assert boxes(load_images(frame, SMALL)) == [*BOXES, BOXES[0]]  # its rows stay as they are
    assert boxes(load_images(frame, SMALL, role="test")) == BOXES
    frame.loc[3, "label"] = "good"
    with pytest.raises(UserError, match="rows 0, 3: different labels"):
        load_images(frame, SMALL, role="train")
