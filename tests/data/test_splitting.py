import numpy as np
import pytest
from PIL import ImageEnhance

from anyshift.data import Decoding, ImageSet, load_images, split_validation
from anyshift.data.duplicates import connect, find_duplicates
from tests.data.pictures import encoded, picture, stack

PIXELS = stack(100)


def labelled(labels, **columns):
    return ImageSet.from_arrays(PIXELS[: len(labels)], labels, columns=columns)


def test_the_split_is_stratified_and_seeded():
    images = labelled([0] * 70 + [1] * 27 + [2] * 3)
    train, validation = split_validation(images, 0.1, seed=0)
    assert np.bincount(validation.labels).tolist() == [7, 3, 1]
    assert sorted(train.paths + validation.paths) == sorted(images.paths)
    assert split_validation(images, 0.1, seed=0)[1].paths == validation.paths
    assert split_validation(images, 0.1, seed=1)[1].paths != validation.paths
    assert len(split_validation(images, 0, seed=0)[1]) == 0


def test_a_class_of_one_image_stays_in_training(caplog):
    train, validation = split_validation(labelled([0, 0, 1]), 0.9, seed=0)
    assert (train.labels.tolist(), validation.labels.tolist()) == ([0, 1], [0])
    assert "only one image, which is used for training: 1" in caplog.text
    assert len(split_validation(labelled([0, 1]), 0.1, seed=0)[1]) == 0
    assert "too few" in caplog.text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("patients", [3, 20])
def test_groups_never_straddle(seed, patients):
    images = labelled([0] * 30 + [1] * 30, group=np.arange(60) % patients)
    train, validation = split_validation(images, 0.1, seed)
    assert len(validation) in {3: [20], 20: [6, 9]}[patients]
    assert not set(train.columns["group"]) & set(validation.columns["group"])


def test_copies_never_straddle_even_under_two_labels():
    originals = [picture(seed, 96) for seed in range(20)]
    smaller = [encoded(image.resize((48, 48)), "JPEG", quality=80) for image in originals]
    darker = [ImageEnhance.Brightness(image).enhance(0.9) for image in originals]
    images = load_images(
        (originals * 2 + smaller + darker, [0, 1] * 30 + [1, 0] * 10), Decoding(size=32)
    )
    images = images.replace(columns={"original": np.arange(80) % 20})
    assert len(set(find_duplicates(images))) == 20
    train, validation = split_validation(images, 0.2, seed=0)
    assert len(validation) == 16
    assert not set(train.columns["original"]) & set(validation.columns["original"])


def test_plain_pictures_are_not_taken_for_copies():
    rng = np.random.default_rng(0)
    noisy = np.linspace(60, 200, 32)[:, None, None] + rng.normal(0, 8, (20, 32, 32, 3))
    flat = np.ones((20, 32, 32, 3)) * np.arange(100, 120)[:, None, None, None]
    strokes = np.full((20, 32, 32, 3), 255)
    for index in range(20):
        strokes[index, 2 + index % 5 : 28, 14 + index // 5] = 0
    coloured = np.zeros((3, 32, 32, 3))
    for channel in range(3):
        coloured[channel, 8:20, 8:24, channel] = 255
    pixels = np.concatenate([noisy, flat, strokes, coloured]).astype(np.uint8)
    assert len(set(find_duplicates(ImageSet.from_arrays(pixels)))) == 63


def test_a_fixed_camera_still_gets_a_validation_set(caplog):
    scene = np.asarray(picture(0, 32)) + np.random.default_rng(0).normal(0, 1, (40, 32, 32, 3))
    images = ImageSet.from_arrays(scene.clip(0, 255).astype(np.uint8), [0, 1] * 20)
    assert len(split_validation(images, 0.1, seed=0)[1]) == 4
    assert "look nearly the same" in caplog.text


def test_the_sources_own_split_is_kept_and_its_leaks_are_named(caplog):
    images = labelled([0] * 4, split=["train", "val", "test", "train"], group=[*"aabc"])
    train, validation = split_validation(images, 0.5, seed=0)
    assert (train.paths, validation.paths) == (("arrays[0]", "arrays[3]"), ("arrays[1]",))
    assert "1 of its own validation images repeat" in caplog.text


@pytest.mark.parametrize(("groups", "held"), [("abcdaef", {"e", "f"}), ("abcdabf", set())])
def test_leaked_validation_images_can_join_the_training_images(groups, held):
    images = labelled([0] * 7, split=["train"] * 4 + ["val"] * 3, group=[*groups])
    train, validation = split_validation(images, 0, seed=0, mend_leaks=True)
    assert set(validation.columns["group"]) == held and len(train) == 7 - len(held)


def test_real_digits_are_not_taken_for_copies(real_data):
    digits = load_images(real_data / "digits", Decoding(size=32))
    assert len(set(find_duplicates(digits))) == 5007


def test_joined_nodes_take_the_lowest_number_among_them():
    assert connect(np.array([[5, 3], [1, 4], [4, 6], [3, 5]]), 7).tolist() == [0, 1, 2, 3, 1, 3, 1]
    assert connect(np.empty((0, 2), int), 2).tolist() == [0, 1]
