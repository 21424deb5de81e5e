import pytest
import torch
import torch.nn.functional as F

from tests.tiny import tiny_batch, tiny_learner


def augmenter(name, settings=None, **task):
    learner = tiny_learner(name, {name: settings or {}}, **task)
    return lambda x: learner.parts[name].augment(x, learner.backbone)


def pictures(count):
    """Copies of one 8-bit picture, normalised as the tiny backbone expects."""
    pixels = torch.randint(20, 230, (1, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    return ((pixels / 255 - 0.5) / 0.25).repeat(count, 1, 1, 1)


@pytest.mark.parametrize("blend", [False, True])
def test_randconv_equals_its_formula(blend):
    augment, x = augmenter("randconv", {"kernels": [5], "p": 1, "blend": blend}), tiny_batch().x
    torch.manual_seed(0)
    found = augment(x)
    torch.manual_seed(0)
    a, _ = torch.rand(()), torch.randint(1, ())
    filtered = F.conv2d(x, torch.randn(3, 3, 5, 5) / 75**0.5, padding=2)
    torch.testing.assert_close(found, a * filtered + (1 - a) * x if blend else filtered)


def test_randconv_at_zero_is_the_identity():
    x = tiny_batch().x
    assert tiny_learner("randconv").parts["randconv"].filtered(x, 0).equal(x)


def test_randconv_leaves_half_of_the_batches():
    augment, x = augmenter("randconv"), tiny_batch(1).x
    assert 80 < sum(augment(x).equal(x) for _ in range(200)) < 120


def test_randconv_can_keep_the_differences_between_channels():
    x = tiny_batch().x
    out = augmenter("randconv", {"p": 1}, keep_colour=True)(x)
    assert not out.equal(x)
    torch.testing.assert_close(out.diff(dim=1), x.diff(dim=1))


def test_trivialaugment_draws_for_each_image_and_keeps_shape_type_and_range():
    x = pictures(40)
    out = augmenter("trivialaugment")(x)
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    assert out.abs().max() <= 2
    assert len(out.unique(dim=0)) > 20


@pytest.mark.parametrize("keep", [False, True])
def test_trivialaugment_can_keep_colour(keep):
    x = pictures(60)[..., :1, :1].repeat(1, 1, 16, 16)
    out = augmenter("trivialaugment", keep_colour=keep)(x)
    shown = out > -2  # what comes in at the edge is black
    assert torch.allclose(out[shown], x[shown], atol=0.02) == keep


def test_trivialaugment_can_keep_orientation():
    def turned(**task):
        x = pictures(60)[..., :1].repeat(1, 1, 1, 16)  # every row has one colour
        out = augmenter("trivialaugment", **task)(x)[..., 1:-1]  # sharpening skips the border
        return ((out.diff(dim=3) != 0) & (out[..., 1:] > -2) & (out[..., :-1] > -2)).any()

    assert turned()
    assert not turned(keep_orientation=True)
