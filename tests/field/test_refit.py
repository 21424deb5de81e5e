import numpy as np
import pytest
import torch
from scipy.special import ndtr

from anyshift.field.operating_point import fit_operating_point
from anyshift.field.refit import INTERCEPT, Examples, FieldSpace, JointRidge, SourceMoments
from anyshift.heads.head import Head

WIDTH, SEEDS = 60, range(8)


def draw(rng, counts, distance=3.0, shift=0.0):
    """Round Gaussians of unit variance, whose means lie `distance` apart, in a random order."""
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    means = np.eye(WIDTH)[labels] * distance / np.sqrt(2) + shift * np.eye(WIDTH)[0]
    return Examples((means + rng.normal(size=means.shape)).astype(np.float32), labels)


def space_of(field, classes, rng, source_rows=100, distance=3.0):
    source = draw(rng, [source_rows] * classes, distance)
    return FieldSpace(field.features, Head(torch.eye(classes, WIDTH), torch.zeros(classes)), source)


def refit(space, field, rows, classes, **options):
    return space.refit(Examples(field.features[rows], field.labels[rows]), rows, classes, **options)


def recalls(head, test):
    answers = head(torch.from_numpy(test.features)).argmax(1).numpy()
    return np.array([np.mean(answers[test.labels == c] == c) for c in np.unique(test.labels)])


@pytest.mark.parametrize("group_size", [1, 3])
def test_the_closed_form_equals_stacking_the_source_and_leaving_each_group_out(group_size):
    rng = np.random.default_rng(0)
    x, labels, groups = rng.normal(size=(12, 5)), np.arange(12) % 3, np.arange(12) // group_size
    source, theirs = rng.normal(size=(30, 5)), np.arange(30) % 3
    weights, start, penalty = rng.uniform(0.5, 2, 12), rng.normal(size=(3, 5)), 0.7
    ridge = JointRidge(x, weights, penalty, SourceMoments(source, theirs, 3))
    slopes, held_out = ridge.fit(labels, start, groups)

    def stacked(rows):
        design = np.zeros(
            (42, 7)
        )  # the last two columns are the field's and the source's intercept
        design[:, :5], design[:12, 5], design[12:, 6] = np.r_[x, source], 1, 1
        left = np.eye(3)[np.r_[labels, theirs]] - 1 / 3 - design[:, :5] @ start.T
        weighted = design.T * np.r_[weights * rows, np.ones(30)]
        penalties = np.diag([*[penalty] * 5, INTERCEPT**-2, 0])
        return start + np.linalg.solve(weighted @ design + penalties, weighted @ left)[:5].T

    assert slopes == pytest.approx(stacked(np.ones(12)))
    for row in range(12):
        assert held_out[row] == pytest.approx(stacked(groups != groups[row]) @ x[row])


@pytest.mark.parametrize("source_rows", [0, 5, 100])
@pytest.mark.parametrize("rare_labels", [0, 2])
def test_a_class_with_few_labels_keeps_what_the_source_taught(source_rows, rare_labels):
    found = []
    for rng in map(np.random.default_rng, SEEDS):
        field = draw(rng, [285, 15], shift=2)
        good, bad = (np.flatnonzero(field.labels == c) for c in (0, 1))
        rows = np.r_[good[:48], bad[:rare_labels]]
        fit = refit(space_of(field, 2, rng, source_rows), field, rows, 2)
        found.append(recalls(fit.head, draw(rng, [500, 500], shift=2)))
    assert np.mean(found, 0).min() > 0.8  # the best rule has 0.93, and the old head 0.53


@pytest.mark.parametrize("limit", [0.002, 0.02, 0.1])
def test_the_share_of_false_alarms_is_the_one_asked_for(limit):
    flagged = []
    for rng in map(np.random.default_rng, range(20)):
        field = draw(rng, [190, 10])
        fit = refit(space_of(field, 2, rng), field, np.arange(50), 2, max_false_alarms=limit)
        flagged.append(1 - recalls(fit.head, draw(rng, [4000]))[0])
    assert np.mean(flagged) == pytest.approx(limit, abs=0.002 + limit / 4)


@pytest.mark.parametrize("field_labels", [0, 50])
def test_images_collected_by_class_leave_the_shares_alone(field_labels):
    rng = np.random.default_rng(0)
    field, scrap, rows = draw(rng, [380, 20]), draw(rng, [0, 200]), np.arange(field_labels)
    labelled = Examples(*(np.r_[own[rows], more] for own, more in zip(field, scrap, strict=True)))
    fit = space_of(field, 2, rng).refit(labelled, np.r_[rows, np.full(200, -1)], 2)
    assert fit.point.counts == pytest.approx([380, 20], abs=15)
    assert recalls(fit.head, draw(rng, [500, 500])).min() > 0.8


@pytest.mark.parametrize("collected", [[0, 10, 10], [30, 10, 0], [30, 0, 0]])
def test_labels_from_outside_alone_still_show_which_class_is_common(collected):
    rng = np.random.default_rng(0)
    field, labelled = draw(rng, [380, 10, 10], 4, shift=2), draw(rng, collected, 4, shift=2)
    fit = space_of(field, 3, rng, distance=4).refit(labelled, np.full(sum(collected), -1), 3)
    assert fit.point.counts[0] == pytest.approx(380, abs=20)
    assert recalls(fit.head, draw(rng, [300] * 3, 4, shift=2)).min() > 0.8


def test_two_labels_of_one_glaring_defect_do_not_hide_the_kinds_of_the_source():
    found = []
    for rng in map(np.random.default_rng, SEEDS):
        field = draw(rng, [190, 6])
        good, bad = (np.flatnonzero(field.labels == c) for c in (0, 1))
        field.features[bad[:4], -1] += 30
        fit = refit(space_of(field, 2, rng), field, np.r_[good[:48], bad[:2]], 2)
        found.append(recalls(fit.head, draw(rng, [500, 500])))
    assert np.mean(found, 0).min() > 0.7


def test_swapped_classes_are_put_right_and_an_unlabelled_one_is_kept():
    rng, swap = np.random.default_rng(0), np.array([1, 0, 2])
    field, test = (draw(rng, [100] * 3, distance=8) for _ in range(2))
    field, test = (x._replace(labels=swap[x.labels]) for x in (field, test))
    fit = refit(
        space_of(field, 3, rng, distance=8), field, np.flatnonzero(field.labels < 2)[:30], 3
    )
    assert recalls(fit.head, test).min() > 0.9


def test_small_new_classes_take_nothing_from_the_old_ones():
    found = []
    for rng in map(np.random.default_rng, SEEDS):
        field, test = draw(rng, [120, 100, 25, 25, 25], 8), draw(rng, [100] * 5, 8)
        fit = refit(space_of(field, 2, rng, distance=8), field, np.arange(60), 5)
        found.append(recalls(fit.head, test))
    assert np.min(found, 0)[:2].min() > 0.95 and np.mean(found) > 0.95


def test_a_few_labels_of_distant_classes_buy_no_certainty():
    rng = np.random.default_rng(0)
    field = draw(rng, [100, 100], distance=20)
    fit = refit(space_of(field, 2, rng, distance=20), field, np.arange(48), 2)
    confidence = fit.head(torch.from_numpy(field.features)).softmax(1).amax(1)
    assert confidence.median() == pytest.approx(49 / 50, abs=0.005) and confidence.max() < 1


def test_more_classes_than_labels_lose_little():
    rng = np.random.default_rng(0)
    field, test = (draw(rng, [20] * 50, distance=6) for _ in range(2))
    fit = refit(space_of(field, 50, rng, 20, distance=6), field, np.arange(30), 50)
    old = Head(torch.eye(50, WIDTH), torch.zeros(50))
    assert recalls(fit.head, test).mean() > recalls(old, test).mean() - 0.02


def test_a_good_head_survives_noisy_labels():
    rng = np.random.default_rng(0)
    field = draw(rng, [300, 300], distance=2)
    fit = refit(space_of(field, 2, rng, 0), field, np.arange(20), 2)
    old = Head(torch.eye(2, WIDTH), torch.zeros(2))
    assert recalls(fit.head, field).mean() > recalls(old, field).mean() - 0.02


def test_labels_chosen_for_their_scores_still_give_the_threshold_between_the_classes():
    rng = np.random.default_rng(0)
    labels = (rng.random(4000) < 0.05).astype(int)
    values = 3 * labels + rng.normal(size=4000)
    scores, asked = np.c_[-values, values], np.abs(values - 2.5).argsort()[:100]
    point = fit_operating_point(
        scores[asked], labels[asked], np.ones(100, bool), np.delete(scores, asked, 0), np.zeros(2)
    )
    assert (point.bias[0] - point.bias[1]) / (2 * point.scale) == pytest.approx(1.5, abs=0.2)
    assert point.false_alarms == pytest.approx(ndtr(-1.5), abs=0.025)
