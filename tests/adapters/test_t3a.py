import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

from anyshift.adapters import create_adapter


@pytest.fixture
def head_only(classifier):
    """Takes features for images. The head's rows outweigh its bias, so every class gets some."""
    classifier.head.weight.data *= 5
    classifier.backbone.forward = lambda z: z
    return classifier.requires_grad_(False)


def by_hand(head, seen, z, most):
    """Filtering once at the end keeps what filtering after every batch keeps."""
    prototypes = torch.zeros_like(head.weight)
    for label in range(3):
        supports = [s for s in [*head.weight, *seen] if head(s).argmax() == label]
        supports.sort(key=lambda s: Categorical(logits=head(s)).entropy())
        if supports:
            total = sum(s / s.norm() for s in supports[:most])
            prototypes[label] = total / total.norm()
    return z @ prototypes.T


@pytest.mark.parametrize("most", [1, 5, None])
def test_logits_follow_the_paper_and_supports_stay_within_the_limit(head_only, most):
    adapter = create_adapter("t3a", head_only, {"supports": most})
    features = torch.randn(40, 6, dtype=torch.float64)
    for end in range(8, 41, 8):
        z = features[end - 8 : end]
        assert_close(adapter.predict(z), by_hand(head_only.head, features[:end], z, most))
    assert len(adapter.supports) == (3 * most if most else 3 + 40)


def test_orthonormal_rows_are_their_own_prototypes(head_only):
    nn.init.orthogonal_(head_only.head.weight)
    head_only.head.bias.zero_()
    z = torch.randn(8, 6, dtype=torch.float64)
    assert_close(z @ create_adapter("t3a", head_only).prototypes().T, head_only(z))


def test_a_class_without_supports_has_logit_zero(head_only):
    head_only.head.bias[2] = -100  # even its own row now gets another label
    logits = create_adapter("t3a", head_only).predict(torch.randn(8, 6, dtype=torch.float64))
    assert (logits[:, 2] == 0).all() and (logits[:, :2] != 0).all()
