import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from anyshift.heads.fitting import (
    ANCHORED_PENALTIES,
    FOLDS,
    choose_penalty,
    fit_head,
    trusted_anchors,
)

TEXTS = 20 * torch.eye(4, 12)


def clusters(count=80, noise=0.25, shortcut=0, seed=0):
    """Each class lies along its text. The shortcut is a cleaner mark, of class + `shortcut` - 1."""
    labels = torch.arange(count) % 4
    features = noise * torch.randn(count, 12, generator=torch.Generator().manual_seed(seed))
    features[:, :4] += F.one_hot(labels)
    if shortcut:
        features[:, 4:8] = 2 * F.one_hot((labels + shortcut - 1) % 4)
    return F.normalize(features), labels


def test_the_head_is_scikit_learns_balanced_logistic_regression():
    features, labels = clusters(noise=0.6)
    keep = (labels > 0) | (torch.arange(80) < 20)
    features, labels = features[keep], labels[keep]
    centre = torch.stack([features[labels == c].mean(0) for c in range(4)]).mean(0)
    squares = (features - centre).square().sum(1)
    spread = torch.stack([squares[labels == c].mean() for c in range(4)]).mean().sqrt()
    z = F.pad((features - centre) / spread, (0, 1), value=1).numpy()
    theirs = LogisticRegression(
        C=1 / (0.01 * len(z)), class_weight="balanced", fit_intercept=False, tol=1e-8
    ).fit(z, labels)
    ours = fit_head(features, labels, 4, 0.01)(features).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(z), atol=3e-3)


def test_a_strong_penalty_leaves_the_anchors():
    head = fit_head(*clusters(), 4, 1e4, TEXTS)
    torch.testing.assert_close(head.weight, TEXTS, atol=1e-3, rtol=0)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 2, 3], [1, 2, 3, 0]])
def test_names_are_matched_to_the_classes_that_they_describe(order):
    anchors, _ = trusted_anchors(*clusters(), TEXTS[order])
    assert torch.equal(anchors, TEXTS)


@pytest.mark.parametrize("count", [8, 80])
def test_meaningless_names_are_found_out(count):
    for seed in range(20):
        assert trusted_anchors(*clusters(count, seed=seed), TEXTS.roll(6, 1)) is None


def test_under_a_perfect_shortcut_the_anchored_head_stays_with_the_names():
    features, labels = clusters(shortcut=1)
    broken, truth = clusters(shortcut=2, seed=1)
    penalty = choose_penalty(features, labels, 4, TEXTS, torch.arange(80) % FOLDS)
    assert penalty == max(ANCHORED_PENALTIES)

    def accuracy(head):
        return (head(broken).argmax(1) == truth).float().mean()

    assert accuracy(fit_head(features, labels, 4, penalty, TEXTS)) > 0.9
    assert accuracy(fit_head(features, labels, 4, 0.001)) < 0.1
