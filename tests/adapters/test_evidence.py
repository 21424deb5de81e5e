"""What `auto` measures, on embeddings whose truth is known."""

import pytest
import torch

from anyshift.adapters.auto.batch_norm import Depth, FieldStatistics, choose_depth
from anyshift.adapters.auto.tilt import CONSTANTS, Source, measure_tilt
from anyshift.adapters.common.memory import reservoir_sample
from anyshift.adapters.common.norms import read_statistics
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.zoo import SCRATCH, create_backbone
from anyshift.model.reference import Reference
from tests.adapters.scenes import labels, patch_reader, patches

HEAD = torch.eye(4, 21)


def embeddings(y, drift=0.0, seed=0):
    noise = torch.randn(len(y), 20, generator=torch.Generator().manual_seed(seed))
    return torch.eye(4, 20)[y] + 0.15 * noise + drift * (torch.eye(20)[0] + torch.eye(20)[9])


SOURCE = Source.of(Reference(embeddings(labels(40)), labels(40)), HEAD)


@pytest.mark.parametrize("y", [labels(200), labels(200, "skewed"), torch.ones(40, dtype=int)])
def test_no_mix_of_the_sources_classes_counts_as_a_shift(y):
    assert measure_tilt(HEAD, embeddings(y, seed=1), SOURCE, False, CONSTANTS).trust < 0.01


def test_the_offset_and_the_class_shares_are_found_together():
    y = torch.tensor([1] * 120 + [0, 2, 3] * 40)
    found = measure_tilt(HEAD, embeddings(y, drift=0.8, seed=1), SOURCE, False, CONSTANTS)
    assert found.shares.tolist() == pytest.approx([1 / 6, 1 / 2, 1 / 6, 1 / 6], abs=0.03)
    assert found.offset.tolist() == pytest.approx([0.6, -0.2, -0.2, -0.2], abs=0.05)


def test_a_small_offset_is_trusted_where_the_classes_are_clear_and_even():
    z = embeddings(labels(200), seed=1) + 0.1 * torch.eye(20)[0] + torch.eye(20)[9]
    assert measure_tilt(HEAD, z, SOURCE, False, CONSTANTS).trust > 0.7


def test_batch_norms_adapt_only_if_that_makes_the_images_more_like_the_sources_classes():
    def depth(plain, adapted):
        z = torch.stack([plain, adapted, adapted], dim=1)
        return choose_depth(HEAD, z, SOURCE, False, CONSTANTS)[0]

    y = labels(200, "skewed")
    shifted = embeddings(y, seed=1) + 0.6 * torch.eye(20)[9]
    assert depth(shifted, embeddings(y, seed=1)) >= 1
    assert depth(shifted, shifted - shifted.mean(0) + SOURCE.means.mean(0)) == 0


def test_the_scale_of_the_scores_changes_nothing():
    z, reference = embeddings(labels(100), 0.4, 1), Reference(embeddings(labels(40)), labels(40))
    small, large = (
        measure_tilt(k * HEAD, z, Source.of(reference, k * HEAD), False, CONSTANTS) for k in (1, 50)
    )
    assert large.trust == pytest.approx(small.trust, abs=1e-3)


def test_a_sample_draws_from_the_whole_folder_once():
    rows = reservoir_sample(torch.arange(1000).split(32), 200)
    assert len(rows.unique()) == 200
    assert all(30 < count < 70 for count in (rows // 250).bincount())


@pytest.mark.parametrize(("size", "early"), [(32, 5), (64, 10), (112, 10), (224, 10)])
def test_the_early_layers_of_a_resnet(size, early):
    model = Classifier(create_backbone("resnet18", size, SCRATCH), 2).eval().requires_grad_(False)
    statistics = FieldStatistics(model)
    statistics.update(model, torch.ones(1, 3, size, size), 0)
    depths = [depth for *_, depth in statistics._layer_depths(model)]
    assert depths == [Depth.EARLY] * early + [Depth.ALL] * (20 - early)


def test_halfway_moves_the_deep_statistics_half_as_far():
    model = patch_reader()
    statistics, means = FieldStatistics(model), {}
    statistics.update(model, patches(labels(32), glare=5), 0)
    for depth in (*Depth, 1.5):
        statistics.set_depth(model, depth)
        means[depth], _ = read_statistics(model)
    assert not torch.allclose(means[Depth.EARLY], means[Depth.ALL])
    torch.testing.assert_close(means[1.5], (means[Depth.EARLY] + means[Depth.ALL]) / 2)
