import shutil
import unicodedata

import pytest

from anyshift.core.errors import UserError
from anyshift.data import load_images, match_classes
from tests.data.pictures import SMALL, encoded, everything, names, picture, stack, write


def load(root, *files, **options):
    return load_images(write(root, *(f"{file}.png" for file in files)), SMALL, **options)


def test_class_folders_in_natural_order(tmp_path):
    images = load(tmp_path, "1/a", "2/a2", "2/a10", "10/a", "cat, tabby/a", "猫/a")
    assert images.classes == ("1", "2", "10", "cat, tabby", "猫")
    assert images.labels.tolist() == [0, 1, 1, 2, 3, 4]
    assert images.paths[2] == str(tmp_path / "2" / "a10.png")
    assert (everything(images) == stack(6)).all()


def test_images_are_found_under_any_name(tmp_path):
    write(tmp_path, "cat/a.JPG", "cat/b.jpeg", "cat/no suffix", "cat/c.jpg_large")
    (tmp_path / "cat" / "README").write_text("notes")
    images = load_images(tmp_path, SMALL)
    assert (len(images), images.skipped) == (4, ())


def test_unreadable_files_are_named_and_keep_their_place(tmp_path, caplog):
    write(tmp_path, "cat/a.png", "dog/e.png")
    (tmp_path / "cat/b.jpg").write_bytes(encoded(picture(0, 128), "JPEG")[:1500])
    (tmp_path / "cat/c.jpg").touch()
    (tmp_path / "dog/d.jpg").symlink_to("gone.jpg")
    for _ in ("decoded", "cached"):
        images = load_images(tmp_path, SMALL, role="train")
        assert [(skip.cause, skip.position) for skip in images.skipped] == [
            ("truncated file", 1),
            ("empty file", 2),
            ("broken link", 3),
        ]
        assert images.positions.tolist() == [0, 4]
    assert all(skip.path in caplog.text for skip in images.skipped)
    with pytest.raises(UserError, match=r"3 of the images.*b\.jpg \(truncated"):
        load_images(tmp_path, SMALL, strict=True)


def test_junk_is_never_a_class_or_an_image(tmp_path, caplog):
    junk = [".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"]
    junk += ["cat/._a.jpg", "cat/Thumbs.db", "@eaDir/a.jpg", "cat/.thumbnails/a.png"]
    junk += ["cat/@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg", "runs/first/curve.png"]
    write(tmp_path, "cat/a.png", "dog/a.png", *junk)
    (tmp_path / "runs/first/run.json").write_text("{}")
    (tmp_path / "cat/up").symlink_to("..")
    (tmp_path / "outside").symlink_to(tmp_path.parent)
    (tmp_path / "dog/here").symlink_to(".")
    images = load_images(tmp_path, SMALL, strict=True)
    assert names(images) == ["cat", "dog"]
    assert "WARNING" not in caplog.text
    (tmp_path / "self").symlink_to("self")
    assert names(load_images(tmp_path, SMALL)) == ["cat", "dog"]


def test_a_linked_class_folder_is_followed(tmp_path):
    write(tmp_path, "data/cat/a.png", "elsewhere/a.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    assert names(load_images(tmp_path / "data", SMALL)) == ["cat", "dog"]


def test_empty_classes_are_dropped_with_a_warning(tmp_path, caplog):
    (tmp_path / "bird").mkdir()
    (tmp_path / "fish").mkdir()
    (tmp_path / "fish/a.jpg").touch()
    assert load(tmp_path, "cat/a", "dog/a").classes == ("cat", "dog")
    assert "no readable image: bird, fish" in caplog.text


def test_classes_match_by_name(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    assert load(tmp_path, f"{decomposed}/a").classes == ("café",)
    found = match_classes(["Dog", decomposed, "new", "cat"], ["café", "cat", "dog", "emu"])
    assert found.tolist() == [2, 0, -1, 1]
    assert match_classes(["A", "a", "ab"], ["a", "A", "AB", "Ab"]).tolist() == [1, 0, -1]


@pytest.mark.parametrize("role", ["train", "test"])
@pytest.mark.parametrize("folder", ["", "images/"])
def test_a_flat_folder_is_unlabelled_and_never_scored(tmp_path, role, folder):
    assert names(load(tmp_path, f"{folder}a", f"{folder}b")) == [None, None]
    with pytest.raises(UserError, match="unlabelled"):
        load_images(tmp_path, SMALL, role=role)


def test_a_stray_image_beside_the_classes_is_left_out_of_training(tmp_path, caplog):
    write(tmp_path, "preview.png", "cat/a.png", "dog/b.png")
    (tmp_path / "dog/a.png").touch()
    images = load_images(tmp_path, SMALL, role="train")
    assert (images.positions.tolist(), images.skipped[0].position) == ([0, 2], 1)
    assert "no label" in caplog.text and "preview.png" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "splits"),
    [
        ("{split}/{label}/a", ("train", "val", "test")),
        ("{split}/{label}/a", ("Training", "valid", "Testing")),
        ("pets/{split}/images/{label}/a", ("train", "validation", "test")),
        ("{label}/{split}/a", ("train", "val", "test")),
        ("{split}/{split}/{label}/a", ("seg_train", "seg_val", "seg_test")),
    ],
)
def test_split_folders(tmp_path, pattern, splits):
    files = [pattern.format(split=s, label=label) for s in splits for label in ("cat", "dog")]
    train = load(tmp_path, *files, role="train")
    assert train.classes == ("cat", "dog")
    assert sorted(train.columns["split"]) == ["train", "train", "val", "val"]
    test = load_images(tmp_path, SMALL, role="test")
    assert (everything(test) == stack(6)[4:]).all()


def test_scoring_falls_back_to_validation_but_not_to_training(tmp_path, caplog):
    images = load(tmp_path, "train/dog/a", "train/cat/a", "val/Dog/a", "test/a", role="test")
    assert (names(images), images.columns["split"].tolist()) == (["dog"], ["val"])
    assert "using its validation split" in caplog.text
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(UserError, match="test split has no labels"):
        load_images(tmp_path, SMALL, role="test")


def test_test_rows_are_never_trained_on(tmp_path):
    with pytest.raises(UserError, match="no training split"):
        load(tmp_path, "test/cat/a", "test/dog/a", role="train")


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("test_tube", "train_station")])
def test_a_class_may_be_called_train(tmp_path, classes):
    images = load(tmp_path, *(f"{name}/a" for name in classes), role="train")
    assert (images.classes, images.columns) == (classes, {})


def test_recurring_sub_folders_are_classes_within_domains(tmp_path, caplog):
    images = load(tmp_path, "art/cat/a", "art/dog/a", "art/emu/a", "photo/cat/a", "photo/Dog/a")
    assert names(images) == ["cat", "dog", "emu", "cat", "dog"]
    assert len(images.where("domain", "photo")) == 2
    assert "read as domains (art, photo)" in caplog.text


@pytest.mark.parametrize(
    "inner",
    [
        ("tabby", "manx", "pug", "collie"),
        ("images",) * 4,
        ("day1", "day2") * 2,
        ("2023", "2024") * 2,
    ],
)
def test_other_sub_folders_belong_to_their_class(tmp_path, inner, caplog):
    outer = ["cat", "cat", "dog", "dog"]
    images = load(tmp_path, *(f"{outer[i]}/{inner[i]}/{i}" for i in range(4)))
    assert names(images) == outer
    assert "read as classes (cat, dog)" in caplog.text


def test_the_models_classes_settle_a_layout(tmp_path):
    files = ["cat/indoor/a", "cat/outdoor/a", "dog/indoor/a", "dog/outdoor/a"]
    assert load(tmp_path, *files, classes=["cat", "dog"]).classes == ("cat", "dog")
    assert load(tmp_path, classes=["indoor", "outdoor"]).classes == ("indoor", "outdoor")


def test_manifests_label_a_flat_folder_but_predictions_do_not(tmp_path):
    write(tmp_path, "train/a.png", "train/b.png", "test/c.png")
    (tmp_path / "guesses.csv").write_text("path,label,confidence\ntest/c.png,cat,0.9\n")
    assert load_images(tmp_path, SMALL).classes == ()
    (tmp_path / "train.csv").write_text("file,class\na.png,cat\nb.png,dog\nlost.png,dog\n")
    (tmp_path / "test.csv").write_text("file,class\nc.png,dog\n")
    train = load_images(tmp_path, SMALL, role="train")
    assert (names(train), [skip.cause for skip in train.skipped]) == (
        ["cat", "dog"],
        ["no such file"],
    )
    assert names(load_images(tmp_path, SMALL, role="test")) == ["dog"]


def test_missing_and_empty_folders_are_named(tmp_path):
    with pytest.raises(UserError, match="nowhere: no such file or folder"):
        load_images(tmp_path / "nowhere", SMALL)
    with pytest.raises(UserError, match="contains no images"):
        load_images(tmp_path, SMALL)
