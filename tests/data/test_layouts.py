"""Folders that look like classes and are not, and label files that lie among the images."""

import os

import numpy as np
import pytest
from PIL import Image

from anyshift import Manifest, UserError
from anyshift.data import load_images
from tests.data.pictures import SMALL, names, warnings, write


def load(root, *files, **options):
    return load_images(write(root, *(f"{file}.png" for file in files)), SMALL, **options)


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{label}/images/{n}.png", "{label}/masks/{n}.png"),
        ("{label}/{n}.png", "{label}/mask/{n}.png"),
        ("{label}/{label}/{n}.png", "{label}/{label} GT/{n}.png"),
        ("images/{label}/{n}.png", "masks/{label}/{n}.png"),
        ("test/{label}/{n}.png", "ground_truth/{label}/{n}_mask.png"),
        ("{label}/scan ({n}).png", "{label}/scan ({n})_mask_1.png"),
        ("{label}/image_{n}.png", "{label}/mask_{n}.png"),
        ("{label}/{n}.jpg", "{label}/{n}.png"),
    ],
)
def test_masks_are_left_out(tmp_path, caplog, picture, mask):
    cases = [{"label": label, "n": n} for label in ("cat", "dog") for n in (1, 2)]
    pictures = [picture.format(**case) for case in cases]
    write(tmp_path, *pictures, *(mask.format(**case) for case in cases))
    for case in cases:
        Image.fromarray(np.tri(16, dtype=np.uint8) * 255).save(tmp_path / mask.format(**case))
    images = load_images(tmp_path, SMALL)
    assert names(images) == ["cat", "cat", "dog", "dog"]
    assert images.paths == tuple(str(tmp_path / file) for file in pictures)
    assert "left out 4 masks" in warnings(caplog)


@pytest.mark.parametrize(
    "classes",
    [
        ("face", "mask"),
        ("with_mask", "without_mask"),
        ("no_label", "with_label"),
        ("class1", "class2"),
        ("000", "001"),
        ("paintings", "photos"),
        ("test_tube", "train_station"),
    ],
)
def test_real_classes_are_read_without_a_warning(tmp_path, caplog, classes):
    assert load(tmp_path, *(f"{name}/{n}" for name in classes for n in (1, 2))).classes == classes
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test1"),
        ("train/train", "test1/test1"),
        ("TrainSet", "testset"),
        ("train", "test_images_v2"),
        ("jpeg/train2017", "jpeg/test2017"),
    ],
)
def test_splits_under_other_names_are_not_classes(tmp_path, folders):
    images = load(tmp_path, *(f"{folder}/a" for folder in folders))
    assert (images.classes, sorted(images.columns["split"])) == ((), ["test", "train"])
    with pytest.raises(UserError, match="unlabelled"):
        load_images(tmp_path, SMALL, role="train")


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (["images_001/images/a", "images_002/images/b"], [None, None]),
        (["skin_images_part_1/cat/a", "skin_images_part_2/dog/b"], ["cat", "dog"]),
        (["cat/a", "dog/b", "no_label/c"], ["cat", "dog", None]),
        (["labelled/cat/a", "labelled/dog/b", "unlabelled/c"], ["cat", "dog", None]),
        (["train/_unlabeled/a", "train/cat/b", "train/dog/c"], [None, "cat", "dog"]),
        (["x/cat/a", "x/unsorted/b", "y/cat/c", "y/unsorted/d"], ["cat", None, "cat", None]),
    ],
)
def test_parts_and_unlabelled_folders_are_not_classes(tmp_path, caplog, files, labels):
    assert names(load(tmp_path, *files)) == labels
    assert warnings(caplog)


@pytest.mark.parametrize(
    ("classes", "said"),
    [
        (("part_1", "part_2"), "parts of a download"),
        (("2024-05-01", "2024-05-02"), "batches"),
        (("testA", "trainB"), "look like splits"),
        (("cat", "unknown"), "name it 'unlabelled'"),
        (("gloves", "masks"), "If it holds masks"),
    ],
)
def test_doubtful_classes_are_kept_with_a_warning(tmp_path, caplog, classes, said):
    assert load(tmp_path, *(f"{name}/a" for name in classes), role="train").classes == classes
    assert said in warnings(caplog)


def test_a_photo_named_like_a_mask_is_kept_with_a_warning(tmp_path, caplog):
    assert len(load(tmp_path, "jar", "jar_label")) == 2
    assert "jar_label.png: read as pictures" in warnings(caplog)


def test_a_models_class_is_never_read_as_unlabelled(tmp_path):
    classes = ("cat", "no_label")
    assert load(tmp_path, "cat/a", "no_label/a", classes=classes).classes == classes


@pytest.mark.parametrize(
    ("folders", "name", "text"),
    [
        (("part_1", "part_2"), "all.csv", "id,label\na,x\nb,y"),
        (("scans", "scans"), "all.csv", "id,label\na,x\nb,y"),
        (
            ("000", "001"),
            "metadata.jsonl",
            '{"file": "a", "label": "x"}\n{"file": "b", "label": "y"}',
        ),
    ],
)
def test_a_label_file_wins_over_folders_that_are_no_classes(tmp_path, folders, name, text):
    (tmp_path / name).write_text(text)
    assert names(load(tmp_path, f"{folders[0]}/a", f"{folders[1]}/b")) == ["x", "y"]


def test_class_folders_win_unless_a_label_column_is_named(tmp_path, caplog):
    (tmp_path / "breeds.csv").write_text("id,label\na,manx\nb,pug")
    assert names(load(tmp_path, "cat/a", "dog/b")) == ["cat", "dog"]
    assert "breeds.csv" in warnings(caplog)
    assert names(load_images(Manifest(tmp_path, label_column="label"), SMALL)) == ["manx", "pug"]


UNUSED = {
    "sheet.csv": "id,age,dx\na,40,x\nb,41,y",
    "bare.csv": "a.png,x\nb.png,y",
    "elsewhere.csv": "path,label\nz.png,x",
    "open quote.csv": 'path,label\na.png,"x',
    "all.txt": "a.png 0\nb.png 1",
    "coco.json": '{"images": [{"file_name": "a.png"}], "annotations": []}',
    "export.xml": '<image name="a.png"><tag label="x"/></image>',
    "imagelabels.mat": "",
    "damaged.xlsx": "",
}


@pytest.mark.parametrize("files", [("a", "b"), ("cat/a", "dog/b")])
def test_each_unused_label_file_is_named_and_nothing_else(tmp_path, caplog, files):
    unrelated = {"README.txt": "A set of pets.", "prices.csv": "item,price\nfood,3", "x.json": "{}"}
    for name, text in (UNUSED | unrelated | {"a.json": "{}", "b.json": "{}"}).items():
        (tmp_path / name).write_text(text)
    assert len(load(tmp_path, *files)) == 2
    assert {name for name in UNUSED | unrelated if name in warnings(caplog)} == set(UNUSED)
    assert "2 files that each describe one image" in warnings(caplog)


def test_inferred_labels_that_disagree_are_not_used(tmp_path, caplog):
    (tmp_path / "breed.csv").write_text("id,breed\na,manx\nb,pug")
    (tmp_path / "colour.csv").write_text("id,colour\na,red\nb,tan")
    assert names(load(tmp_path, "a", "b")) == [None, None]
    assert "breed.csv" in warnings(caplog) and "colour.csv" in warnings(caplog)
    (tmp_path / "pets.csv").write_text("id,label\na,cat\nb,dog")
    assert names(load(tmp_path)) == ["cat", "dog"]


def test_folders_have_a_depth_limit(tmp_path):
    assert len(load(tmp_path, "a/" * 64 + "x")) == 1
    with pytest.raises(UserError, match="limit of 64 levels"):
        load(tmp_path, "a/" * 65 + "x")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_in_a_folder_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "labels.csv")
    assert len(load(tmp_path, "a")) == 1


def test_masks_under_other_names_than_their_pictures_are_no_class(tmp_path):
    write(tmp_path, "cat/a.png", "dog/b.png", "masks/0001.png")
    Image.fromarray(np.tri(16, dtype=np.uint8) * 255).save(tmp_path / "masks/0001.png")
    assert load_images(tmp_path, SMALL).classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("labels", "known", "expected"),
    [
        ("Cat cat cat CAT", None, "cat cat cat cat"),
        ("Cat cat cat", ["Cat", "cat"], "Cat cat cat"),
        ("a A aa AA AaBb AABB", None, "a A aa AA AaBb AABB"),
    ],
)
def test_capitals_make_no_second_class_of_a_word(labels, known, expected):
    labels = labels.split()
    pixels = np.zeros((len(labels), 8, 8, 3), np.uint8)
    assert names(load_images((pixels, labels), SMALL, classes=known)) == expected.split()
