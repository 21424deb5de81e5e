import pickle

import numpy as np
import pytest
from PIL import Image

from anyshift import UserError
from anyshift.core.settings import validate
from anyshift.data import Decoding, concatenate, load_images
from anyshift.data.duplicates import CopyFilter
from anyshift.data.tiles import MOST_TILES, Axis, cut_tiles, spans, tile_count


@pytest.fixture
def frames(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (4, 40, 90, 3), np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    return tmp_path, pictures


def test_originals_come_back_whole_and_in_the_order_asked(frames):
    folder, pictures = frames
    files, arrays = (load_images(x, Decoding(size=8)) for x in (folder, pictures))
    mixed = concatenate([files, arrays]).subset([6, 3, 0, 0, 5])
    assert np.array_equal(list(mixed.originals(slice(None))), pictures[[2, 3, 0, 0, 1]])
    larger = load_images(mixed, Decoding(size=16))
    assert np.array_equal(larger.original(1), pictures[3])
    assert np.array_equal(pickle.loads(pickle.dumps(files)).pixels([1]), files.pixels([1]))


def test_an_original_that_has_gone_is_named(frames):
    images = load_images(frames[0], Decoding(size=8))
    (frames[0] / "2.png").unlink()
    with pytest.raises(UserError, match=r"2\.png: could be read a moment ago"):
        images.original(2)


def test_only_the_region_is_read_and_a_smaller_image_is_skipped(frames):
    folder, pictures = frames
    Image.new("RGB", (50, 40)).save(folder / "small.png")
    decoding = Decoding(size=20, region="60,10,80,30")
    images = load_images(folder, decoding)
    assert np.array_equal(images.pixels(slice(None)), pictures[:, 10:30, 60:80])
    assert images.skipped[0].cause == "its 50 x 40 pixels do not hold the region 60,10,80,30"
    assert images.original(0).size == (90, 40)
    decoded_before = load_images(load_images(pictures, Decoding(size=20)), decoding)
    assert decoded_before.content_key == images.content_key


@pytest.mark.parametrize("region", ["1,2,3", "5,0,5,9", "0.1,0.1,0.9,0.9", "-1,0,4,4"])
def test_a_region_that_is_no_box_is_refused(region):
    with pytest.raises(UserError, match="left, top, right"):
        validate(Decoding, {"size": 8, "region": region})


@pytest.mark.parametrize(
    ("size", "span", "grid"),
    [((1024, 640), 320, (2, 3)), ((500, 1260), 500, (3, 1)), ((4096, 256), 256, (1, 16))],
)
def test_tiles_cover_the_image_with_few_to_spare(size, span, grid):
    assert cut_tiles(Image.new("RGB", size), span, 28).shape == (*grid, 28, 28, 3)
    assert tile_count(size, span) == grid[0] * grid[1]


def test_a_patch_lies_where_its_centre_says():
    picture = Image.new("RGB", (250, 100))
    picture.paste("white", (200, 0, 210, 100))
    brightness = cut_tiles(picture, 100, 50)[0, :, 0, :, 0].reshape(-1, 5).mean(1)
    assert 200 <= 250 * Axis.of(250, 100, 50).centres(50, 10)[brightness.argmax()] <= 210


@pytest.mark.parametrize("size", [(2048, 2048), (60_000, 200), (224, 224), (8000, 6000)])
def test_the_scales_that_training_tries_keep_within_the_limit(size):
    tried = list(spans(size, 224))
    assert tried and all(tile_count(size, span) <= MOST_TILES for span in tried)


def test_frames_that_differ_in_a_small_defect_are_no_copies_to_a_patch_head():
    clean = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8))
    (flawed := (clean := clean.resize((640, 640))).copy()).paste(0, (300, 300, 306, 306))
    for tile in (None, 160):
        images, seen = load_images([clean, flawed], Decoding(size=64, tile=tile)), CopyFilter()
        seen.add(images, 0)
        assert seen.has_copy(images, 0) and seen.has_copy(images, 1) == (tile is None)
