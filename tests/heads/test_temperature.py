import pytest
import torch

from anyshift.heads.temperature import fit_temperature


@pytest.mark.parametrize("true", [0.05, 1.0, 4.0])
def test_the_temperature_that_made_the_labels_is_found(true):
    torch.manual_seed(0)
    honest = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(honest.softmax(1), 1)[:, 0]
    assert fit_temperature(honest * true, labels) == pytest.approx(true, rel=0.05)


@pytest.mark.parametrize("count", [10, 30, 300])
def test_a_perfect_score_earns_the_confidence_of_laplaces_rule(count):
    labels = torch.arange(count) % 3
    logits = 20 * torch.eye(3)[labels]
    confidence = (logits / fit_temperature(logits, labels)).softmax(1).max().item()
    assert confidence == pytest.approx((count + 1) / (count + 2), abs=0.2 / count)


def test_few_or_broken_scores_leave_a_sane_temperature():
    assert fit_temperature(torch.empty(0, 3), torch.empty(0, dtype=torch.long)) == 1
    assert fit_temperature(torch.tensor([[torch.nan, 0]]), torch.tensor([0])) == 1
    for label in (0, 1):
        assert 1 < fit_temperature(torch.tensor([[3.0, 0]]), torch.tensor([label])) < 10
