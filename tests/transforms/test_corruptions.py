import colorsys
import math

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from anyshift.core.errors import UserError
from anyshift.transforms.corruptions import CORRUPTIONS, corrupt, parse_corruptions
from anyshift.transforms.corruptions.blur import displace, streak
from anyshift.transforms.corruptions.ice import frost_origin
from anyshift.transforms.corruptions.weather import plasma

LEVELS = range(1, 6)
RANDOM = {
    *(name for name in CORRUPTIONS if name.endswith("noise")),
    *("glass_blur", "motion_blur", "snow", "frost", "fog", "spatter", "elastic_transform"),
}


def noise(count=2, side=32, high=256):
    return np.random.default_rng(0).integers(0, high, (count, side, side, 3), np.uint8)


def flat(value, count=2, side=32):
    return np.full((count, side, side, 3), value, np.uint8)


def gap(a, b):
    return np.abs(np.asarray(a, float) - b).max()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_every_severity_changes_a_copy_at_any_size(name):
    for side, levels in (32, LEVELS), (85, LEVELS), (4, [5]), (33, [5]), (224, [4]):
        images = noise(1, side)
        for level in levels:
            result = corrupt(images, name, level)
            assert (result.shape, result.dtype) == (images.shape, np.uint8)
            assert side == 4 or gap(result, images) > 1
        assert np.array_equal(images, noise(1, side))
    assert corrupt(noise(0), name, 1).shape == (0, 32, 32, 3)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_draws_follow_the_seed_and_key_and_not_the_batch(name):
    twins = noise(1).repeat(3, axis=0)
    result = corrupt(twins, name, 5, seed=1)
    assert np.array_equal(result[2:], corrupt(twins[:1], name, 5, seed=1, keys=[2]))
    assert np.array_equal(result[0], result[1]) == (name not in RANDOM)
    assert np.array_equal(result, corrupt(twins, name, 5, seed=2)) == (name not in RANDOM)


def test_there_are_nineteen():
    assert len(set(CORRUPTIONS)) == 19
    assert set(CORRUPTIONS[15:]) == {"speckle_noise", "gaussian_blur", "spatter", "saturate"}


@pytest.mark.parametrize(
    ("side", "factors"),
    [
        (32, [0.75, 0.5, 0.4, 0.3, 0.15]),
        (84, [0.75, 0.5, 0.4, 0.3, 0.15]),
        (85, [0.4, 0.3, 0.2, 0.1, 0.05]),
        (224, [0.4, 0.3, 0.2, 0.1, 0.05]),
    ],
)
def test_contrast_keeps_each_channels_mean_and_scales_its_spread(side, factors):
    images = noise(1, side) // np.array([1, 2, 1], np.uint8)
    for level, factor in zip(LEVELS, factors, strict=True):
        result = corrupt(images, "contrast", level)
        mean = images.mean((1, 2))
        assert gap(result + 0.5, mean + factor * (images - mean)) < 0.51  # truncated, not rounded
        assert result.std((1, 2)) == pytest.approx(factor * images.std((1, 2)), rel=0.03)


@pytest.mark.parametrize(
    ("name", "spread"),
    [("gaussian_noise", 0.1), ("speckle_noise", 0.2 * 0.4), ("shot_noise", math.sqrt(0.4 / 50))],
)
def test_noise_has_the_stated_spread(name, spread):
    result = corrupt(flat(102, 20), name, 5) / 255
    assert result.std() == pytest.approx(spread, rel=0.02)
    assert result.mean() == pytest.approx(0.4, abs=0.004)


def test_impulses_hit_single_channels():
    result = corrupt(flat(102, 40), "impulse_noise", 5)
    assert set(np.unique(result)) == {0, 102, 255}
    assert [(result == 0).mean(), (result == 255).mean()] == pytest.approx([0.035] * 2, rel=0.06)
    assert (result != 102).any(-1).mean() == pytest.approx(1 - 0.93**3, rel=0.04)


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize("name", ["shot_noise", "speckle_noise", "fog"])
def test_black_stays_black(name, side):
    assert not any(corrupt(flat(0, 1, side), name, level).any() for level in LEVELS)


@pytest.mark.parametrize("side", [32, 224])
def test_fog_never_exceeds_the_brightest_value(side):
    images = noise(1, side, high=141)
    assert all(corrupt(images, "fog", level).max() <= 140 for level in LEVELS)


def test_fog_is_diamond_square_with_the_decay_squared():
    draws = np.random.default_rng(0).uniform(-1, 1, (8, 8))
    grid = np.zeros((8, 8))
    for half, amplitude in (4, 1), (2, 1 / 9), (1, 1 / 81):
        square, diamond = [(-1, -1), (-1, 1), (1, -1), (1, 1)], [(-1, 0), (1, 0), (0, -1), (0, 1)]
        for odd, around in (2, square), (1, diamond):
            for i, j in np.ndindex(8 // half, 8 // half):
                if i % 2 + j % 2 == odd:
                    mean = np.mean(
                        [grid[(i + u) * half % 8, (j + v) * half % 8] for u, v in around]
                    )
                    grid[i * half, j * half] = mean + amplitude * draws[i * half, j * half]
    assert plasma(draws[None], 3)[0] == pytest.approx((grid - grid.min()) / np.ptp(grid))


@pytest.mark.parametrize(
    "name",
    ["gaussian_blur", "motion_blur", "zoom_blur", "elastic_transform", "pixelate", "defocus_blur"],
)
def test_a_constant_image_stays_constant(name):
    for side in [32] if name == "defocus_blur" else [32, 224]:
        images = flat((200, 90, 255), 1, side)
        assert all(gap(corrupt(images, name, level), images) <= 1 for level in LEVELS)


def test_gaussian_and_defocus_blur_match_scipy():
    x = noise().astype(float)
    blurred = ndimage.gaussian_filter(x, (0, 1, 1, 0), mode="nearest")
    assert gap(corrupt(noise(), "gaussian_blur", 5) + 0.5, blurred) < 0.51
    box = ndimage.uniform_filter(x, (1, 3, 3, 1), mode="mirror")
    assert gap(corrupt(noise(), "defocus_blur", 5) + 0.5, box) < 0.51


def test_mild_glass_only_copies_from_above_and_the_left():
    images = noise()
    result = corrupt(images, "glass_blur", 1)
    assert np.array_equal(result[:, :2], images[:, :2])
    assert np.array_equal(result[:, :, :2], images[:, :, :2])
    offsets = [(0, 0), (0, 1), (1, 0), (1, 1)]
    matches = np.array([(result == np.roll(images, at, (1, 2))).all(-1) for at in offsets])
    assert matches.any(0).all()
    assert matches[:, :, 2:, 2:].mean((1, 2, 3)) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize("delta", [1, 2, 4])
def test_a_glass_pass_equals_copying_pixel_by_pixel(delta):
    down, right = np.random.default_rng(1).integers(-delta, delta, (2, 2, 32, 32))
    expected = noise()
    for i, image in enumerate(expected):
        for row in range(32 - delta, delta, -1):
            for column in range(32 - delta, delta, -1):
                at = i, row, column
                image[row, column] = image[row + down[at], column + right[at]]
    assert np.array_equal(displace(noise(), down, right, delta), expected)


def test_level_motion_spreads_a_point_only_to_its_left():
    point = np.zeros((1, 32, 32), np.float32)
    point[0, 10, 20] = 1
    weights = np.exp(-(np.arange(13) ** 2) / 8)
    expected = np.zeros((32, 32))
    expected[10, 20:7:-1] = weights / weights.sum()
    assert gap(streak(point, 6, 2, np.zeros(1))[0], expected) < 1e-6


@pytest.mark.parametrize("degrees", [-130, -80, -20, 40])
def test_a_streak_is_the_weighted_sum_along_its_line(degrees):
    x = noise(1) / np.float32(255)
    weights, angle = np.exp(-(np.arange(29) ** 2) / 288), math.radians(degrees)
    expected = 0
    for i, weight in enumerate(weights / weights.sum()):
        rows, columns = (
            np.clip(np.arange(32) + math.ceil(i * along(angle) - 0.5), 0, 31)
            for along in (math.sin, math.cos)
        )
        expected = expected + weight * x[:, rows][:, :, columns]
    assert gap(streak(x, 14, 12, np.array([degrees])), expected) < 1e-5


def test_zoom_blur_matches_scipys_zoom():
    x = noise(1)[0].astype(float)
    total = x.copy()
    for factor in np.arange(1, 1.26, 0.01):  # the range of the authors' code
        crop = math.ceil(32 / factor)
        inner = slice((32 - crop) // 2, (32 - crop) // 2 + crop)
        grown = ndimage.zoom(x[inner, inner], (factor, factor, 1), order=1, mode="nearest")
        trim = (len(grown) - 32) // 2
        total += grown[trim : trim + 32, trim : trim + 32]
    assert gap(corrupt(noise(1), "zoom_blur", 5)[0] + 0.5, total / 27) < 0.51


def test_snow_whitens_and_its_flakes_are_the_same_upside_down():
    result = corrupt(flat(0, 8), "snow", 5)
    assert result.min() == int(0.2 * 0.5 * 255) < result.max()
    assert gap(result, result[:, ::-1, ::-1]) <= 1


def test_mud_is_brown_and_water_is_turquoise():
    muddy = corrupt(flat(0, 8), "spatter", 5)
    mud = muddy[muddy.any(-1)]  # covers 80% to 100%, or nothing
    assert mud.min(0).tolist() == [50, 33, 16]
    assert gap(mud.max(0), [63, 42, 20]) <= 1
    assert corrupt(flat(0, 8), "spatter", 3).max((0, 1, 2)).tolist() == [87, 119, 119]


def test_colour_changes_match_colorsys():
    images = noise(1, 8)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in images.reshape(-1, 3) / 255]
    brighter = [colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]
    richer = [colorsys.hsv_to_rgb(h, min(2 * s + 0.1, 1), v) for h, s, v in hsv]
    for name, level, expected in ("brightness", 5, brighter), ("saturate", 4, richer):
        result = corrupt(images, name, level).reshape(-1, 3)
        assert gap(result + 0.5, 255 * np.array(expected)) < 0.51


def test_grey_turns_red_and_black_turns_grey():
    assert np.array_equal(corrupt(flat(200), "saturate", 5), flat((200, 160, 160)))
    assert np.array_equal(corrupt(flat(0), "brightness", 4), flat(51))


def test_pixelation_leaves_the_stated_number_of_rows():
    rows = [len(np.unique(corrupt(noise(1), "pixelate", level)[0], axis=0)) for level in LEVELS]
    assert rows == [30, 28, 27, 24, 20]


def test_frost_uses_the_first_five_released_photographs_in_rgb(tmp_path):
    for number in range(1, 7):
        colour = (0, 0, 255, 255) if number == 6 else (200, 100, 0, 0)
        Image.new("RGBA", (90, 60), colour).save(tmp_path / f"frost{number}.png")
    result = corrupt(flat(100, 30), "frost", 5, frost=tmp_path)
    assert np.array_equal(result, flat((75 + 90, 75 + 45, 75), 30))


def test_changed_frost_photographs_are_noticed(tmp_path):
    Image.new("RGB", (200, 200), (100, 100, 100)).save(tmp_path / "ice.png")
    origin = frost_origin(tmp_path)
    assert corrupt(flat(0), "frost", 1, frost=tmp_path).max() == 20
    Image.new("RGB", (300, 300), (200, 200, 200)).save(tmp_path / "ice.png")
    assert corrupt(flat(0), "frost", 1, frost=tmp_path).max() == 40
    assert len({origin, frost_origin(tmp_path), frost_origin(None)}) == 3


def test_unusable_frost_folders_are_named(tmp_path):
    with pytest.raises(UserError, match="absent: not a folder"):
        corrupt(noise(), "frost", 1, frost=tmp_path / "absent")
    with pytest.raises(UserError, match="no frost photographs"):
        corrupt(noise(), "frost", 1, frost=tmp_path)
    (tmp_path / "ice.jpg").touch()
    with pytest.raises(UserError, match=r"ice\.jpg: cannot be read"):
        corrupt(noise(), "frost", 1, frost=tmp_path)


@pytest.mark.parametrize("images", [noise()[0], noise() / 255, noise()[:, :20], noise(side=2)])
def test_other_arrays_are_refused(images):
    with pytest.raises(UserError, match=r"uint8 images of shape \(n, S, S, 3\)"):
        corrupt(images, "fog", 1)


@pytest.mark.parametrize("severity", [0, 6, 2.5, "3"])
def test_other_severities_are_refused(severity):
    with pytest.raises(UserError, match="severity of fog"):
        corrupt(noise(), "fog", severity)


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        (["fog:2", "snow"], [("fog", 2), ("snow", 3)]),
        (
            ["Shot-Noise:4-5, jpeg:1"],
            [("shot_noise", 4), ("shot_noise", 5), ("jpeg_compression", 1)],
        ),
        (["all:5"], [(name, 5) for name in CORRUPTIONS]),
        (["gaussian_noise:3", "all"], [(name, 3) for name in CORRUPTIONS]),
    ],
)
def test_parsing(specs, expected):
    assert parse_corruptions(specs) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("fgo:3", "Did you mean 'fog'"),
        ("fog:6", "severity from 1 to 5"),
        ("fog:", "severity from 1 to 5"),
        ("", "Write it like"),
        ("gaussian", "gaussian_noise or gaussian_blur"),
    ],
)
def test_bad_specs_say_what_to_write(spec, message):
    with pytest.raises(UserError, match=message):
        parse_corruptions([spec])
