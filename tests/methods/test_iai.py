import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.methods.iai import branch_similarity, per_branch
from anyshift.testing import stripes
from anyshift.training.settings import parse_settings, resolve
from tests.tiny import MIDWAY, QUICK, take_step, tiny_batch, tiny_learner


def test_parameter_count_matches_the_paper():
    method = tiny_learner(
        "iai", make_backbone=lambda: create_backbone("resnet18", 32, "none")
    ).method
    named = method.named_parameters()
    rest = [p for name, p in named if not name.startswith(("generator", "network.head"))]
    assert sum(p.numel() for p in rest) == 28_489_280


def test_cosine_loss_of_equal_and_of_orthogonal_branches():
    assert_close(branch_similarity(torch.rand(4, 1, 5).expand(4, 3, 5)), torch.tensor(1.0))
    assert branch_similarity(torch.eye(3).expand(4, 3, 3)) == 0
    assert branch_similarity(torch.rand(4, 1, 5)) == 0


def symmetric_kl(a, b):
    p, q = (torch.distributions.Categorical(logits=v / v.square().mean().sqrt()) for v in (a, b))
    return (torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)) / 2


@pytest.mark.parametrize(
    ("regulariser", "formula"),
    [
        ("cosine", lambda a, b: a @ b / a.norm() / b.norm()),
        ("l1", lambda a, b: -(a / a.norm() - b / b.norm()).abs().sum()),
        ("l2", lambda a, b: -(a / a.norm() - b / b.norm()).square().sum().sqrt()),
        ("kl", lambda a, b: -symmetric_kl(a, b)),
    ],
)
def test_regularisers_equal_a_loop_over_pairs(regulariser, formula):
    z = torch.rand(4, 3, 5, generator=torch.Generator().manual_seed(0))
    values = [formula(row[m], row[n]) for row in z for m in range(3) for n in range(m)]
    assert_close(branch_similarity(z, regulariser), sum(values) / len(values))


@pytest.mark.parametrize("regulariser", ["cosine", "l1", "l2", "kl"])
def test_copied_branches_come_apart(regulariser):
    learner, batch = tiny_learner("iai", {"iai.regulariser": regulariser}), tiny_batch()
    network = learner.method.network
    assert not network.branch_features(batch.x).diff(dim=1).any()
    take_step(learner, batch)
    assert network.branch_features(batch.x).diff(dim=1).abs().min() > 0


def test_terms_are_averaged_over_branches():
    z = torch.arange(24.0).view(2, 3, 4)
    assert per_branch(torch.max, z) == (15 + 19 + 23) / 3


def test_the_two_objectives_weigh_their_terms_as_published():
    learner = tiny_learner("iai", {"iai": {"alpha": 2, "beta1": 3, "beta2": 5, "beta3": 7}})
    network, generator = learner.step(tiny_batch(), MIDWAY)
    t = network.terms | generator.terms
    assert_close(network.losses[0][0], t["ce"] + 3 * t["cl"] + 5 * t["nll"] + 7 * t["cos"])
    assert_close(generator.losses[0][0], t["club"] + 2 * t["mmd"])


def test_without_its_parts_it_is_cross_entropy_without_reweighting():
    learner = tiny_learner("iai", {"iai": {"generator": False, "beta1": 0, "beta3": 0}})
    batch, network = tiny_batch(), learner.method.network
    (update,) = learner.step(batch, MIDWAY)
    logits = network.head(network.branch_features(batch.x).flatten(1))
    assert_close(update.losses[0][0], F.cross_entropy(logits, batch.y))


def features_of(z, w, **settings):
    network = tiny_learner("iai", {"iai": settings}).method.network
    network.branch_features = lambda _: z
    network.w.copy_(torch.tensor(w))
    return network.features(None).view_as(z)


def test_reweighting():
    z = torch.tensor([2.0, 3.0, 5.0]).view(1, 3, 1).expand(2, 3, 6)
    assert_close(features_of(z, [2.0, 3.0, 5.0]), z)
    assert_close(features_of(z, [1.0, 2.0, 4.0])[0, :, 0], torch.tensor([4, 4.5, 6.25]))
    assert_close(features_of(-z, [1.0, 2.0, 4.0])[0, :, 0], -torch.tensor([4, 4.5, 6.25]))
    assert_close(features_of(z, [1.0, 2.0, 4.0], reweight=False), z)
    assert features_of(z, [0.0, 1.0, 1.0])[0, 0, 0].item() == pytest.approx(4000)


def test_saved_weights_are_source_means_and_predictions_ignore_the_batch(tmp_path):
    images = stripes(30)
    anyshift.train(images, tmp_path, method="iai", validation=0, **QUICK)
    network = anyshift.load(tmp_path).classifier
    x = network.prepare(images.pixels(np.arange(30)))
    with torch.no_grad():
        assert_close(network.w, network.branch_features(x).mean((0, 2)))
        assert_close(network(x), torch.cat([network(one[None]) for one in x]), atol=1e-4, rtol=1e-4)


def test_the_report_shows_restyled_pictures_that_the_models_folder_does_not_hold(tmp_path):
    anyshift.train(stripes(30), tmp_path / "run", method="iai", validation=0, **QUICK)
    suffixes = {path.suffix for path in (tmp_path / "run").iterdir()}
    assert suffixes <= {".json", ".jsonl", ".safetensors", ".md", ""}
    page = anyshift.write_report(tmp_path / "run", tmp_path / "report.html")
    assert 'id="stylised"' in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("backbone", "size", "asked", "used"),
    [
        ("test_resnet", 32, None, False),
        ("test_resnet", 32, True, True),
        ("test_resnet", 64, None, True),
        ("test_resnet", 64, False, False),
        ("test_vit", 32, None, True),
    ],
)
def test_the_default_does_not_reweight_maps_of_one_position(backbone, size, asked, used):
    network, settings = create_backbone(backbone, size, "none"), {"iai.reweight": asked}
    resolved = resolve(parse_settings({"method": "iai", **settings}), network, 8)
    method = tiny_learner("iai", settings, make_backbone=lambda: network).method
    assert resolved.components["iai"]["reweight"] == method.network.reweight == used


def test_a_command_finds_the_run_that_it_made_when_reweighting_was_always_on(tmp_path):
    settings = QUICK | {"method": "iai", "epochs": 1}
    earlier = anyshift.train(stripes(24), tmp_path, settings=settings | {"iai.reweight": True})
    write_json(tmp_path / "run.json", read_json(tmp_path / "run.json") | {"format": 1})
    assert anyshift.train(stripes(24), tmp_path, settings=settings).info == earlier.info
