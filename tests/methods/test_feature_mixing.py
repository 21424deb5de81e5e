import pytest
import torch

from anyshift.methods.efdmix import EFDMix
from anyshift.methods.mixstyle import MixStyle
from tests.tiny import first_update, take_step, tiny_batch, tiny_learner

PARTNER = torch.tensor([1, 2, 0])
LAMBDA = torch.tensor([0.2, 0.5, 0.9]).view(3, 1, 1)


@pytest.fixture
def x():
    return torch.randn(3, 2, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", [EFDMix, MixStyle])
def test_lambda_one_is_the_identity(kind, x):
    torch.testing.assert_close(kind.mix(x, PARTNER, torch.ones(3, 1, 1)), x)


def test_efdmix_blends_values_of_equal_rank_and_breaks_ties_by_position(x):
    x = x.relu()
    out = EFDMix.mix(x, PARTNER, LAMBDA)
    for i in range(3):
        own, theirs = x[i, 0].tolist(), sorted(x[PARTNER[i], 0].tolist())
        lam = LAMBDA[i].item()
        for rank, at in enumerate(sorted(range(6), key=own.__getitem__)):
            expected = lam * own[at] + (1 - lam) * theirs[rank]
            assert out[i, 0, at].item() == pytest.approx(expected, abs=1e-6)


def test_efdmix_at_lambda_zero_takes_the_partners_values(x):
    out = EFDMix.mix(x, PARTNER, torch.zeros(3, 1, 1))
    torch.testing.assert_close(out.sort().values, x[PARTNER].sort().values)


def test_efdmix_passes_the_whole_gradient_to_the_image_and_a_share_to_its_partner(x):
    jacobian = torch.func.jacrev(lambda x: EFDMix.mix(x, PARTNER, LAMBDA)[0, 0])(x)
    assert jacobian[:, 0, 0].equal(torch.eye(6))
    torch.testing.assert_close(jacobian[:, 1, 0].sum(1), torch.full((6,), 0.8))


@pytest.mark.parametrize("lam", [torch.zeros(3, 1, 1), LAMBDA])
def test_mixstyle_blends_means_and_deviations(x, lam):
    out = MixStyle.mix(x, PARTNER, lam)
    for statistic in (torch.mean, torch.std):
        own = statistic(x, 2, keepdim=True)
        expected = lam * own + (1 - lam) * own[PARTNER]
        torch.testing.assert_close(statistic(out, 2, keepdim=True), expected)


def test_mixstyle_statistics_carry_no_gradient(x):
    jacobian = torch.func.jacrev(lambda x: MixStyle.mix(x, PARTNER, LAMBDA)[0, 0])(x)
    scale = 0.2 + 0.8 * x[1, 0].std() / x[0, 0].std()
    torch.testing.assert_close(jacobian[:, 0, 0], scale * torch.eye(6))
    assert not jacobian[:, 1].any()


@pytest.mark.parametrize("name", ["efdmix", "mixstyle"])
def test_mixes_after_three_stages_and_only_during_a_step(name):
    learner, mixed = tiny_learner(name, {f"{name}.p": 1}), []
    learner.parts[name].mix = lambda x, *_: mixed.append(x.shape[2]) or x
    take_step(learner, tiny_batch())
    learner.method.network(tiny_batch().x)
    assert mixed == [64, 16, 16]


def test_mixes_half_of_the_batches_and_never_a_single_position(x):
    part, maps, single = tiny_learner("mixstyle").parts["mixstyle"], x[..., None], x[..., :1, None]
    assert 80 < sum(part.maybe_mix(None, (), maps) is not maps for _ in range(200)) < 120
    assert all(part.maybe_mix(None, (), single) is single for _ in range(10))


def test_l2gp_replays_the_mixing_so_no_ascent_means_no_shortcut_loss():
    def terms(method, settings):
        return first_update(tiny_learner(method, settings), tiny_batch()).terms

    still = terms("l2gp+efdmix", {"efdmix.p": 1, "l2gp.lr_plus": 0})
    assert still["sa"] == 0
    assert still["ce1"] != terms("l2gp", {})["ce1"]
    assert terms("l2gp+efdmix", {"efdmix.p": 1})["sa"] > 0
