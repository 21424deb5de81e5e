import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from anyshift.core.errors import UserError
from anyshift.data import Decoding, UnreadableImage, decode, decoding, inspect
from tests.data.pictures import SMALL, encoded, picture

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
RAMP_8 = np.arange(256).reshape(16, 16, 1).repeat(3, axis=2)

# How a camera stores an upright picture under each tag, from the EXIF standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.transpose(1, 0, 2),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


def distance(left, right):
    return np.abs(np.asarray(left, float) - np.asarray(right, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientations_come_out_upright(orientation, format):
    upright = picture(0, 64).resize((64, 32))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(upright)))
    data = encoded(stored, format, exif=exif, **({} if format == "TIFF" else {"quality": 95}))
    pixels, size = decoding.decode_with_size(data, SMALL)
    assert distance(pixels, decode(upright, SMALL)) < 6
    assert size == (64, 32)


@pytest.mark.parametrize(
    ("mode", "format", "stored", "expected"),
    [
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("CMYK", "TIFF", (255, 0, 0, 0), (0, 255, 255)),
        ("P", "PNG", (10, 200, 30), (10, 200, 30)),
        ("L", "PNG", 77, (77, 77, 77)),
        ("1", "PNG", 1, (255, 255, 255)),
        ("LAB", "TIFF", (255, 128, 128), (255, 255, 255)),
        ("RGBA", "PNG", (12, 200, 7, 0), (255, 255, 255)),
        ("RGBA", "PNG", (0, 0, 255, 128), (127, 127, 255)),
        ("LA", "PNG", (30, 0), (255, 255, 255)),
    ],
)
def test_colour_modes(mode, format, stored, expected):
    data = encoded(Image.new(mode, (8, 8), stored), format)
    assert distance(decode(data, SMALL), expected) < 1.5


@pytest.mark.parametrize(("mode", "format", "key"), [("P", "GIF", 0), ("RGB", "PNG", (9, 9, 9))])
def test_a_transparent_colour_is_white(mode, format, key):
    data = encoded(Image.new(mode, (8, 8), key), format, transparency=key)
    assert (decode(data, SMALL) == 255).all()


def test_junk_under_transparency_does_not_bleed_in_when_resized():
    junk = np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8)
    junk[..., 3] = 0
    junk[20:40, 20:40] = (255, 0, 0, 255)
    clean = np.where(junk[..., 3:] > 0, junk[..., :3], np.uint8(255))
    assert (decode(encoded(Image.fromarray(junk)), SMALL) == decode(clean, SMALL)).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high"),
    [
        (".png", np.uint16, 0, 65535),
        (".png", np.uint16, 30000, 31020),
        (".tif", np.uint16, 0, 4095),
        (".tif", np.float32, 0, 1),
        (".tif", np.float32, -0.002, 0.001),
    ],
)
def test_deep_pixels_keep_their_contrast(suffix, dtype, low, high, channels):
    values = (low + RAMP * (high - low)).astype(dtype)[..., None].repeat(channels, axis=2)
    plain = [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tif")  # older defaults lose floats
    assert distance(decode(cv2.imencode(suffix, values, plain)[1].tobytes(), SMALL), RAMP_8) < 0.5


def test_deep_colour_keeps_its_channel_order():
    blue_green_red = np.full((4, 4, 3), (0, 1000, 4000), np.uint16)
    data = cv2.imencode(".png", blue_green_red)[1].tobytes()
    assert decode(data, SMALL)[0, 0].tolist() == [255, 64, 0]


def test_a_fixed_window_keeps_brightness_and_survives_json():
    rule = Decoding.model_validate_json(Decoding(size=16, deep_pixels=(0, 4095)).model_dump_json())
    dim = Image.fromarray((RAMP * 819).astype(np.uint16))
    assert decode(encoded(dim, "TIFF"), rule).max() == 51


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize(("value", "expected"), [(1, 0), (200, 12), (2000, 125)])
def test_a_fixed_window_holds_for_dark_arrays(dtype, value, expected):
    rule = Decoding(size=16, deep_pixels=(0, 4095))
    assert (decode(np.full((8, 8), value, dtype), rule) == expected).all()
    assert (decode(np.full((8, 8), 200, np.uint8), rule) == 200).all()


def test_deep_png_keeps_its_alpha_and_its_orientation():
    values = np.zeros((8, 16, 4), np.uint16)
    values[:, :8] = (0, 1000, 4000, 65535)  # blue, green, red, alpha
    data = cv2.imencode(".png", values)[1].tobytes()
    assert decode(data, SMALL)[0, [0, -1]].tolist() == [[255, 64, 0], [255, 255, 255]]
    exif = Image.Exif()
    exif[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    pixels, size = decoding.decode_with_size(data[:33] + chunk + data[33:], SMALL)
    assert (pixels[[0, -1], 0].tolist(), size) == ([[255, 64, 0], [255, 255, 255]], (8, 16))


@pytest.mark.parametrize("count", [4, 13])
def test_arrays_of_many_bands_need_three_named(count):
    values = np.random.default_rng(0).integers(0, 4096, (16, 16, count), np.uint16)
    with pytest.raises(UnreadableImage, match=f"has {count} bands.*--bands"):
        decode(values, SMALL)
    for form in (values, values.transpose(2, 0, 1)):
        chosen = decode(form, Decoding(size=16, bands=(4, 1, 2)))
        assert (chosen == decode(values[..., [3, 0, 1]], SMALL)).all()


def test_turning_leaves_the_callers_image_alone_and_survives_damaged_exif():
    image = picture(0, 32).resize((32, 16))
    image.getexif()[0x0112] = 6
    assert decoding.decode_with_size(image, SMALL)[1] == (16, 32)
    assert (image.size, image.getexif()[0x0112]) == ((32, 16), 6)
    damaged = encoded(picture(0), "PNG", exif=b"Exif\0\0junkjunk")
    assert (decode(damaged, SMALL) == np.asarray(picture(0))).all()


def test_missing_floats_do_not_set_the_range():
    values = (RAMP * 1000).astype(np.float32)
    values[5, 5], values[6, 6] = np.nan, np.inf
    assert (decode(encoded(Image.fromarray(values), "TIFF"), SMALL)[8:] == RAMP_8[8:]).all()


@pytest.mark.parametrize("format", ["WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000"])
def test_formats_are_known_by_content(format, tmp_path):
    (tmp_path / "a.JPG").write_bytes(encoded(picture(0, 64), format))
    assert distance(decode(tmp_path / "a.JPG", SMALL), decode(picture(0, 64), SMALL)) < 6


def test_heic_is_read_with_its_extra_and_named_without(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    data = encoded(picture(0, 64), "HEIF", quality=95)
    assert distance(decode(data, SMALL), decode(picture(0, 64), SMALL)) < 6
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="'heic' extra"):
        decode(data, SMALL)


def test_evidence_at_one_end_is_not_cropped():
    tall = np.zeros((80, 20, 3), np.uint8)
    tall[:10, :, 0] = 255
    assert decode(tall, SMALL)[0, :, 0].min() > 240


def test_arrays_and_tensors_agree_with_files():
    class Tensor:
        def __init__(self, array):
            self.numpy = lambda: array
            self.is_floating_point = lambda: True
            self.detach = self.cpu = self.float = lambda: self

    pixels = np.asarray(picture(0)) // 2
    floats = pixels.transpose(2, 0, 1) / 255
    for form in (pixels, pixels.astype(int), pixels.astype(float), floats, Tensor(floats)):
        assert (decode(form, SMALL) == pixels).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"])
def test_half_a_file_is_refused(format):
    data = encoded(picture(0, 128), format)
    with pytest.raises(UnreadableImage):
        decode(data[: len(data) // 2], SMALL)


def test_a_108_megapixel_photo_is_ordinary(tmp_path):
    Image.new("L", (12000, 9000), 90).save(tmp_path / "photo.jpg")
    assert distance(decode(tmp_path / "photo.jpg", SMALL), 90) < 1
    assert inspect(tmp_path).sizes["largest"] == [12000, 9000]


@pytest.mark.filterwarnings("error")
def test_pillows_own_limit_does_not_apply(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for format in ("JPEG", "PNG", "BMP", "PPM", "TIFF"):
        assert (decode(encoded(Image.new("L", (40, 40), 90), format), SMALL) == 90).all()
    assert Image.MAX_IMAGE_PIXELS == 10


def test_importing_changes_no_setting_of_pillow_or_warnings():
    program = """
import warnings, numpy, pydantic, PIL.Image
before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import anyshift.data
assert (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters) == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "HEIF"]
)
def test_a_lower_limit_covers_every_format(format):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    data = encoded(picture(0, 64), format)
    assert decode(data, SMALL, max_pixels=64 * 64).shape == (16, 16, 3)
    with pytest.raises(UnreadableImage, match="64x64 is more than the limit"):
        decode(data, SMALL, max_pixels=64 * 64 - 1)


def test_a_jpeg_counts_at_the_size_that_it_is_decoded_at():
    photo = Image.new("L", (1024, 1024), 90)
    assert (decode(encoded(photo, "JPEG"), SMALL, max_pixels=512 * 512) == 90).all()
    with pytest.raises(UnreadableImage, match="1024x1024 is more than"):
        decode(encoded(photo, "JPEG", progressive=True), SMALL, max_pixels=512 * 512)


@pytest.mark.parametrize("side", [18_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(encoded(picture(0)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImage, match="limit of 300 megapixels"):
        decode(data, SMALL)
