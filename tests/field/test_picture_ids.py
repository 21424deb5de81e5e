# ruff: noqa: F811
"""A label belongs to its picture, whatever becomes of the file's name."""

import shutil

import numpy as np
import pytest
from PIL import Image

import anyshift
from anyshift.data import Decoding, load_images
from anyshift.data.picture_ids import picture_id
from tests.sites import accuracy, fill, read_rows, tint_run, write_site  # noqa: F401


@pytest.fixture(params=["label", "estimate"])
def job(request, tint_run, tmp_path):
    """A field of 30 pictures, and a file that labels 24 of them."""
    field, file = write_site(tmp_path / "field", 30), tmp_path / "labels.csv"
    if request.param == "label":
        anyshift.label(tint_run, field, labels=file, count=24, page=False)
    else:
        anyshift.estimate(tint_run, field, sample=file, sample_size=24)
    return field, fill(file)


def rotate_names(files):
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)


def test_new_pictures_under_old_names_never_get_the_old_labels(job, tint_run, tmp_path):
    field, file = job
    old = field.rename(tmp_path / "kept elsewhere")
    rotate_names(sorted(write_site(field, 30, seed=5).iterdir())[::-1])
    with pytest.raises(anyshift.UserError, match="other pictures have replaced"):
        anyshift.update(tint_run, field, labels=file, out=tmp_path / "new")
    with pytest.raises(anyshift.UserError, match="another picture took its name"):
        anyshift.evaluate(tint_run, file)
    model = anyshift.update(tint_run, field, old, labels=file, out=tmp_path / "new")
    assert (model.info["updates"][-1]["labelled"], accuracy(model.predict(old))) == (24, 1)


def test_labels_follow_pictures_that_were_renamed(job, tint_run, tmp_path):
    field, file = job
    before = shutil.copytree(field, tmp_path / "before")
    files = sorted(field.iterdir())
    rotate_names(files[::4])
    files[1].rename(field / "other.png")
    model = anyshift.update(tint_run, field, labels=file, out=tmp_path / "new", strict=True)
    assert (model.info["updates"][-1]["labelled"], accuracy(model.predict(before))) == (24, 1)


def test_a_name_that_is_used_again_can_be_labelled_again(job, tint_run):
    _, file = job
    first = read_rows(file)[0]
    Image.new("RGB", (32, 32), "white").save(first["path"])
    assert anyshift.label(tint_run, first["path"], labels=file, page=False) == [first["path"]]
    images = load_images(fill(file, lambda _: "white"), Decoding(size=16))
    assert (len(images), len(images.skipped)) == (24, 1)
    assert images.classes[images.labels[images.paths.index(first["path"])]] == "white"


def test_a_file_that_was_only_saved_again_keeps_its_label_at_any_size(job):
    field, file = job
    for path in field.iterdir():
        Image.open(path).copy().save(path, compress_level=0)
    assert len(load_images(file, Decoding(size=20), strict=True)) == 24


def test_the_id_of_a_picture_stays_the_same_in_every_release(tmp_path):
    pixels = np.arange(48, dtype=np.uint8)
    (file := tmp_path / "a.ppm").write_bytes(b"P6 4 4 255 " + pixels.tobytes())
    assert picture_id(str(file)) == "p003b3126f09e7f70-38376ff9fcb7"
