import shutil
import struct
import sys
from fractions import Fraction

import numpy as np
import pytest

from anyshift.core.errors import UserError
from anyshift.data import Decoding, UnreadableImage, decode, load_images, split_validation
from anyshift.data.formats import video
from anyshift.data.frames import expand_frames
from anyshift.data.sources import read_sources
from anyshift.datasets.files import Files
from tests.data.pictures import SMALL, everything, names, picture, write

av = pytest.importorskip("av")


def clip(path, frames=35, rate=10, codec="libx264", draw=None, **options):
    """A video in which frame n has the grey level 5n, unless `draw` makes the frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height, stream.pix_fmt = 64, 32, "yuv420p"
        stream.codec_context.gop_size, stream.codec_context.thread_count = 8, 1
        for number in range(frames):
            pixels = draw(number) if draw else np.full((32, 64, 3), 5 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def numbers(images):
    return (everything(images).mean((1, 2, 3)) / 5).round().tolist()


def times(images):
    return [path.partition("#t=")[2] for path in images.paths]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.MOV", "libx264"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
        ("a.mts", "libx264"),
        ("a.wmv", "wmv2"),
        ("a.flv", "libx264"),
    ],
)
def test_a_clip_gives_a_frame_a_second_named_by_time(tmp_path, caplog, name, codec):
    path = clip(tmp_path / name, codec=codec)
    images = load_images(path, SMALL, strict=True)
    assert images.paths == tuple(f"{path}#t={second}" for second in range(4))
    assert numbers(images) == [0, 10, 20, 30]
    assert images.records[["width", "height"]][0].tolist() == (64, 32)
    assert "4 frames from 1 video, 1 a second" in caplog.text
    (tmp_path / "one.csv").write_text(f"path,label\n{path}#t=3,late\n{path}#t=1.5,early\n")
    assert numbers(load_images(tmp_path / "one.csv", SMALL)) == [30, 15]


def test_avi_with_reordered_frames_is_at_most_a_few_frames_off(tmp_path):
    images = load_images(clip(tmp_path / "a.avi", codec="libx264"), SMALL, strict=True)
    assert numbers(images) == pytest.approx([0, 10, 20, 30], abs=4)


def test_the_rate_is_a_setting_and_never_repeats_a_frame(tmp_path):
    path = clip(tmp_path / "a.mp4", 31, Fraction(30000, 1001))
    images = load_images(path, Decoding(size=16, frame_rate=2))
    assert (times(images), numbers(images)) == (["0", "0.5", "1.001"], [0, 15, 30])
    lapse = load_images(clip(tmp_path / "lapse.mp4", 3, Fraction(1, 60)), SMALL)
    assert (times(lapse), numbers(lapse)) == (["0", "60", "120"], [0, 1, 2])


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), np.transpose),
        ((0, -1, -1, 0), lambda x: np.rot90(x, 2).T),
    ],
)
def test_a_phones_rotation_and_mirroring_are_applied(tmp_path, matrix, shown):
    corners = np.array([[0, 80], [160, 240]], np.uint8)
    stored = np.dstack([corners.repeat(16, 0).repeat(32, 1)] * 3)
    path = clip(tmp_path / "a.mp4", 1, draw=lambda _: stored)
    data = bytearray(path.read_bytes())
    a, b, c, d = (entry * 2**16 for entry in matrix)  # the track header has 16.16 fixed point
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    images = load_images(path, SMALL)
    assert everything(images)[0, ::15, ::15, 0] == pytest.approx(shown(corners), abs=5)
    assert images.records[["width", "height"]][0].tolist() == ((64, 32) if a else (32, 64))


def hdr_signal(srgb, transfer):
    """Encode an sRGB colour by the forward formulas of BT.2087 and BT.2100, with white at 203."""
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (to_2020 @ ((np.array(srgb) / 255 + 0.055) / 1.055) ** 2.4)
    if transfer == 16:
        y = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 32 * 2413 * y) / (4096 + 32 * 2392 * y)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (-0.2 / 1.2)
    high = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene > 1 / 12, high, np.sqrt(3 * scene))


@pytest.mark.parametrize("transfer", [1, 16, 18], ids=["BT.709", "PQ", "HLG"])
def test_a_clip_has_the_colours_of_a_photo(tmp_path, transfer):
    colours = [(200, 30, 30), (30, 170, 60), (128, 128, 128)]
    red, blue, space = (0.2126, 0.0722, 1) if transfer == 1 else (0.2627, 0.0593, 9)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=1)
        stream.width, stream.height, stream.pix_fmt = 16, 16, "yuv444p"
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, space, space
        for colour in colours:
            r, g, b = np.array(colour) / 255 if transfer == 1 else hdr_signal(colour, transfer)
            y = red * r + (1 - red - blue) * g + blue * b
            yuv = [16 + 219 * y, 128 + 112 * (b - y) / (1 - blue), 128 + 112 * (r - y) / (1 - red)]
            planes = np.tile(np.round(yuv).astype(np.uint8)[:, None, None], (1, 16, 16))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")))
        container.mux(stream.encode())
    shown = everything(load_images(tmp_path / "a.mkv", SMALL))[:, 8, 8]
    assert np.abs(shown - np.array(colours)).max() <= 10


def test_clips_in_class_folders_stay_on_one_side_of_the_split(tmp_path):
    for seed in range(6):

        def draw(number, seed=seed):
            return np.asarray(picture(10 * seed + number).resize((64, 32)))

        clip(tmp_path / f"{'ab'[seed % 2]}/{seed}.mp4", 3, rate=1, draw=draw)
    images = load_images(tmp_path, SMALL, role="train")
    assert names(images) == ["a"] * 9 + ["b"] * 9
    training, validation = split_validation(images, 0.3, 0)
    assert (len(training), len(validation)) == (12, 6)
    assert not set(training.columns["group"]) & set(validation.columns["group"])


def test_a_manifests_columns_reach_every_frame_and_its_listing_is_not_changed(tmp_path, caplog):
    clip(write(tmp_path, "still.png") / "a.mp4", 15)
    clip(tmp_path / "b.mp4", 15)
    rows = "path,label,group\na.mp4,x,lot-1\nstill.png,y,\nb.mp4,y,\nlost.mp4,y,\n"
    (tmp_path / "list.csv").write_text(rows)
    images = load_images(tmp_path / "list.csv", SMALL)
    assert names(images) == ["x", "x", "y", "y", "y"]
    assert images.columns["group"].tolist() == [
        "lot-1",
        "lot-1",
        "",
        *[str(tmp_path / "b.mp4")] * 2,
    ]
    assert (images.pixels(2)[0] == np.asarray(picture(0))).all()
    assert [skip.cause for skip in images.skipped] == ["no such file"]
    assert "beside 2 other images" in caplog.text
    (listing,) = read_sources(tmp_path / "list.csv", None)
    assert expand_frames(listing, SMALL).paths == expand_frames(listing, SMALL).paths
    assert (len(listing.paths), listing.columns["group"]) == (4, ["lot-1", "", "", ""])


def test_a_benchmarks_columns_reach_every_frame(tmp_path):
    paths = [clip(tmp_path / f"{name}.mp4", 15) for name in "ab"]
    images = Files.of("clips", paths, ["x", "y"], site=["north", "south"]).load(SMALL, None)
    assert images.columns["site"].tolist() == ["north", "north", "south", "south"]
    assert images.columns["group"].tolist() == [str(path) for path in paths for _ in range(2)]


def test_frames_are_cached_until_the_clip_changes(tmp_path, monkeypatch):
    clip(tmp_path / "in/a.mp4", 15)
    assert numbers(load_images(tmp_path / "in", SMALL)) == [0, 10]
    with monkeypatch.context() as patch:
        patch.setattr(video, "read_frames", None)
        assert numbers(load_images(tmp_path / "in", SMALL)) == [0, 10]
    clip(tmp_path / "in/a.mp4", 15, rate=5)
    archive = shutil.make_archive(tmp_path / "clips", "zip", tmp_path / "in")
    assert numbers(load_images(tmp_path / "in", SMALL)) == [0, 5, 10]
    assert load_images(archive, SMALL).paths[2] == f"{archive}/a.mp4#t=2"


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_the_missing_end_of_a_clip_is_named(tmp_path, name, options):
    def draw(number):
        return np.asarray(picture(number).resize((64, 32)))

    path = clip(tmp_path / name, 50, draw=draw, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    images = load_images(path, SMALL)
    assert times(images)[:2] == ["0", "1"]
    assert images.skipped[-1].path == f"{path}#t=5"


def test_a_large_file_that_is_no_video_is_refused_and_a_playlist_is_not_followed(tmp_path):
    with (tmp_path / "a.mp4").open("wb") as file:
        file.write(b"\0\0\0\x18ftypmp42")
        file.truncate(2**26)
    clip(tmp_path / "real.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    for name in ("a.mp4", "list.mp4"):
        with pytest.raises(UserError, match=f"{name}: damaged or unsupported video"):
            load_images(tmp_path / name, SMALL)
    with pytest.raises(UnreadableImage, match="a video, not a picture"):
        decode((tmp_path / "real.mp4").read_bytes(), SMALL)


def test_without_the_extra_the_refusal_names_it(tmp_path, monkeypatch):
    path = clip(tmp_path / "a.mp4", 1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=r"a\.mp4: Reading video needs the 'video' extra"):
        load_images(path, SMALL)
    images = load_images(write(tmp_path, "still.png"), SMALL)
    assert (len(images), "'video' extra" in images.skipped[0].cause) == (1, True)
