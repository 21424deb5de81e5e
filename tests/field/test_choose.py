import numpy as np
import pytest
import torch

from anyshift.field import choose
from anyshift.field.choose import Chooser, rare_classes
from anyshift.field.refit import Examples, FieldSpace
from anyshift.heads.head import Head


def clusters(sizes, noise=0.3):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    features = np.eye(20)[labels] * 3 + noise * rng.normal(size=(len(labels), 20))
    return features.astype(np.float32), labels


def chosen(count, features, labels, known=(), **options):
    known, free = np.array(known, int), np.ones(len(labels), bool)
    free[known] = False
    chooser = Chooser(FieldSpace(features, Head(torch.eye(2, 20), torch.zeros(2))), 0)
    listed = Examples(features[known], labels[known])
    return np.array(chooser.choose(count, listed, known, 2, free, **options))


def test_the_first_choices_cover_every_cluster_and_no_outlier():
    features, labels = clusters([200, 100, 30, 30, 1])
    assert sorted(labels[chosen(4, features, labels)]) == [0, 1, 2, 3]


def test_later_choices_are_the_doubtful_and_the_novel():
    features, labels = clusters([200, 200, 20])
    features[:20] = (features[:20] + features[200:220]) / 2
    rows = chosen(6, features, labels, np.r_[50:60, 250:260])
    assert (rows < 20).any() and (rows >= 400).any()
    assert ((rows < 20) | (rows >= 400)).all()


@pytest.mark.parametrize("found", [0, 1])
def test_a_rare_class_is_hunted_even_before_an_image_of_it_is_found(found):
    features, labels = clusters([990, 10], noise=0.8)
    rows = chosen(10, features, labels, np.r_[0:20, 990 : 990 + found])
    assert labels[rows].sum() >= 5  # a random draw has 0.1


def test_the_hunt_passes_over_twins_and_refused_images():
    features, labels = clusters([200, 10])
    features[200:205] = 2 * features[200]
    rows = chosen(5, features, labels, np.arange(20), accept=lambda row: row != 207)
    assert np.isin(rows, range(200, 205)).sum() == 1 < labels[rows].sum() and 207 not in rows


def test_a_class_is_rare_only_once_the_answers_show_it():
    assert not len(rare_classes(np.arange(20), 30))
    assert not len(rare_classes(np.repeat([0, 1], [35, 15]), 2))
    assert list(rare_classes(np.repeat([0, 1, 3], [20, 2, 8]), 4)) == [2, 1]


@pytest.mark.parametrize("count", [70, 500])
def test_a_field_larger_than_the_pool_is_used_whole_and_once(count, monkeypatch):
    monkeypatch.setattr(choose, "POOL", 16)
    rows = chosen(count, *clusters([100, 100]), accept=lambda row: row % 2)
    assert len(set(rows)) == len(rows) == min(count, 100)
    assert all(row % 2 for row in rows)


def test_a_model_of_good_parts_has_what_it_flags_labelled_first():
    features = np.random.default_rng(0).standard_normal((300, 20), np.float32)
    space = FieldSpace(features, Head(torch.eye(2, 20) * torch.tensor([[0], [1]]), torch.zeros(2)))
    nothing = Examples(features[:0], np.zeros(0, np.int64))
    chosen = Chooser(space, 0, True).choose(20, nothing, nothing.labels, 2, np.ones(300, bool))
    assert chosen[:12] == (-features[:, 1]).argsort()[:12].tolist() and len(set(chosen)) == 20
