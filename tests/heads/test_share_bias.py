import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from anyshift.heads.shares import (
    bounded_bias,
    separation,
    share_bias,
    share_bounds,
    share_overlap,
)


def field(counts, tilt=0.0, noise=0.3, seed=0):
    """Logits that are right but for noise and a tilt towards the first class, and the labels."""
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    draws = torch.randn(len(y), len(counts), generator=torch.Generator().manual_seed(seed))
    logits = 2 * torch.eye(len(counts))[y] + noise * draws
    logits[:, 0] += tilt
    return logits, y


def answers(logits, shares):
    return (logits + share_bias(logits, torch.tensor(shares))).argmax(1)


@pytest.mark.parametrize("width", [0.0, 0.02, 0.1])
def test_the_bias_solves_the_dual_of_the_kl_projection(width):
    logits = field([50, 30, 15, 5], tilt=1.5, noise=1.0)[0].double()
    shares = torch.tensor([0.3, 0.3, 0.25, 0.15], dtype=torch.float64)
    least, most = (shares - width).numpy(), (shares + width).numpy()

    def dual(x):
        up, down = x[:4], x[4:]
        return logsumexp(logits.numpy() + up - down, axis=1).mean() - up @ least + down @ most

    x = minimize(dual, np.zeros(8), bounds=[(0, None)] * 8, tol=1e-14).x
    expected = (logits + torch.from_numpy(x[:4] - x[4:])).softmax(1)
    found = (logits + bounded_bias(logits, shares - width, shares + width)).softmax(1)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_the_bounds_allow_for_rounding_chance_and_a_lean_to_the_common_class():
    def bounds(shares, images):
        return torch.cat(share_bounds(torch.tensor(shares), images)).tolist()

    assert bounds([0.5, 0.5], 10_000) == pytest.approx([0.475, 0.475, 0.525, 0.525])
    assert bounds([0.5, 0.5], 25) == pytest.approx([0.4, 0.4, 0.6, 0.6])
    lean = 0.36 / (0.36 + 0.16) + 0.025
    assert bounds([0.6, 0.4], 10_000) == pytest.approx([0.575, 1 - lean, lean, 0.425])
    assert bounds([0.99, 0.01], 10_000) == pytest.approx([0.965, 0.005, 1, 0.035])
    assert bounds([0.99, 0.01], 50) == pytest.approx([0.965, 0, 1, 0.035])


@pytest.mark.parametrize("counts", [[100, 100, 100], [30, 240, 30], [0, 300, 0], [15, 285]])
@pytest.mark.parametrize("tilt", [-30.0, 3.0, 30.0])
def test_a_tilt_is_removed_whatever_the_shares(counts, tilt):
    logits, y = field(counts, tilt)
    assert (answers(logits, [n / 300 for n in counts]) == y).float().mean() >= 0.94


def test_answers_that_fit_rounded_shares_get_no_bias():
    logits, _ = field([264, 21, 12, 3])
    assert not share_bias(logits, torch.tensor([0.9, 0.05, 0.05, 0.0])).any()


def test_a_class_stated_at_zero_can_still_be_answered():
    logits, y = field([3, 297], tilt=3.0)
    assert (answers(logits, [0.0, 1.0])[y == 0] == 0).all()


def test_a_model_that_flags_nothing_comes_to_flag_the_likeliest_defects():
    logits, y = field([380, 20], tilt=6.0)
    assert not logits.argmax(1).any()
    flagged = answers(logits, [0.95, 0.05]) == 1
    assert flagged.sum() >= 8 and y[flagged].all()


def test_the_bias_is_on_the_scale_of_the_logits_and_ignores_each_images_level():
    logits, even = field([100, 100, 100], tilt=3.0)[0], torch.full((3,), 1 / 3)
    levels = torch.linspace(-5, 5, 300)[:, None]
    torch.testing.assert_close(
        share_bias(50 * (logits + levels), even) / 50, share_bias(logits, even), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("row", [[0.0, 0.0], [3.1, -0.7]])
def test_copies_of_one_image_get_no_bias(row):
    assert not share_bias(torch.tensor([row]).repeat(50, 1), torch.tensor([0.5, 0.5])).any()


def test_separation_is_one_for_two_points_and_less_for_one_normal_cloud():
    points, y = field([500, 500], noise=0.0)
    assert separation(7 * points + torch.tensor([3.0, 0.0]), y) == pytest.approx(1)
    cloud = torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0))
    assert separation(cloud, cloud.argmax(1)) == pytest.approx((2 / np.pi) ** 0.5, abs=0.01)


@pytest.mark.parametrize(
    ("shares", "source", "overlap"),
    [
        ([0.25] * 4, [0.25] * 4, 1.0),
        ([0.9, 0.1], [0.9, 0.1], 1.0),
        ([0.9, 0.1], [0.5, 0.5], 0.2),
        ([1.0, 0.0], [0.9, 0.1], 0.0),
        ([0.0, 1.0, 0.0], [0.2, 0.3, 0.5], 0.0),
    ],
)
def test_the_overlap_falls_from_equal_shares_to_one_class(shares, source, overlap):
    found = share_overlap(torch.tensor(shares), torch.tensor(source))
    assert found == pytest.approx(overlap, abs=1e-6)
