import pytest
import torch

from anyshift.adapters import create_adapter
from anyshift.adapters.common.memory import reservoir_sample
from anyshift.adapters.common.norms import read_statistics
from anyshift.core.errors import UserError
from anyshift.encoders.tensors import read_tensors, write_tensors
from tests.adapters.scenes import colour_reader, colours, labels, patch_reader, patches

SCENES = {
    "batch norm": (patch_reader, lambda y: patches(y, glare=5), patches),
    "features": (
        colour_reader,
        lambda y: colours(y, drift=0.9, noise=0.2),
        lambda y: colours(y, noise=0.2),
    ),
}


@pytest.fixture(params=SCENES)
def scene(request):
    """A model, and what makes its shifted and its unshifted images from labels."""
    make, shifted, unshifted = SCENES[request.param]
    return make(), shifted, unshifted


def feed(adapter, x, batch=32):
    return torch.cat([adapter.predict(part) for part in x.split(batch)])


def surveyed(model, x, **settings):
    adapter = create_adapter("auto", model, settings)
    adapter.survey(lambda: iter(x.split(32)))
    return adapter


def accuracy(logits, y):
    return (logits.argmax(1) == y).float().mean()


@pytest.mark.parametrize("batch", [1, 20, 32, 200])
def test_a_shifted_stream_is_repaired_at_any_batch_size(scene, batch):
    model, shifted, _ = scene
    y = labels(200)
    x = shifted(y)
    assert accuracy(model(x), y) < 0.8
    assert accuracy(feed(create_adapter("auto", model), x, batch)[100:], y[100:]) > 0.95


def test_a_sorted_folder_is_repaired_and_freezes(scene):
    model, shifted, _ = scene
    y = labels(200, "sorted")
    x = shifted(y)
    adapter = surveyed(model, x)
    answers = feed(adapter, x)
    assert accuracy(answers, y) > 0.95
    assert feed(adapter, x).equal(answers)
    torch.testing.assert_close(adapter.frozen()(x), answers)
    assert adapter.decision().startswith("Adapted")


def test_it_lets_go_when_the_shift_ends():
    model, y = patch_reader(), labels(512)
    adapter, x = create_adapter("auto", model), patches(y)
    feed(adapter, patches(y[:128], glare=5))
    assert accuracy(feed(adapter, x)[-128:], y[-128:]) > 0.95


@pytest.mark.parametrize("count", [0, 1, 31])
def test_a_few_images_change_nothing(scene, count):
    model, shifted, _ = scene
    x = shifted(labels(40))
    adapter = create_adapter("auto", model)
    adapter.survey(lambda: iter(x[:count].split(8) if count else []))
    assert adapter.predict(x).equal(model(x))
    assert "at least 32 images" in adapter.decision()


@pytest.mark.parametrize("cut", [10, 50, 170])
def test_it_goes_on_from_a_saved_state_and_resets(scene, cut, tmp_path):
    model, shifted, _ = scene
    x = shifted(labels(260))
    first, second = create_adapter("auto", model), create_adapter("auto", model)
    with torch.inference_mode():
        start = feed(first, x[:cut].clone(), 10)
    write_tensors(tmp_path / "state", first.state_dict())
    second.load_state_dict(read_tensors(tmp_path / "state")[0])
    assert second.decision() == first.decision()
    assert feed(second, x[cut:], 10).equal(feed(first, x[cut:], 10))
    first.reset()
    assert feed(first, x[:cut], 10).equal(start)


def shares_of(y):
    return (y.bincount(minlength=4) / len(y)).tolist()


def statistics(model):
    return torch.stack(read_statistics(model))


@pytest.mark.parametrize("y", [labels(256), labels(256, "skewed"), torch.ones(64, dtype=int)])
def test_unshifted_images_get_the_models_own_logits(scene, y):
    model, _, unshifted = scene
    x = unshifted(y)
    adapter = surveyed(model, x, shares=shares_of(y))
    assert feed(adapter, x).equal(torch.cat([model(part) for part in x.split(32)]))
    assert adapter.decision().startswith("Left the model as it is")


@pytest.mark.parametrize("y", [labels(256, "skewed"), torch.ones(256, dtype=int)])
def test_a_shifted_field_that_is_mostly_one_class_keeps_that_class(scene, y):
    model, shifted, _ = scene
    x = shifted(y)
    assert accuracy(feed(surveyed(model, x, shares=shares_of(y)), x), y) > 0.85


def test_batch_norms_move_only_as_far_as_the_shares_resemble_the_sources():
    model, y = patch_reader(), labels(256, "skewed")
    x = patches(y, glare=5)
    assert accuracy(feed(create_adapter("batch-stats", model), x), y) < 0.6

    def first_mean(**settings):
        return float(statistics(surveyed(model, x, **settings).frozen())[0, 0])

    assert first_mean(shares=shares_of(y)) < 1
    assert first_mean(shares=shares_of(y), source_shares=shares_of(y)) > 5


def test_batch_norms_stay_if_they_would_blur_the_classes():
    model, y = patch_reader(), labels(256)
    x = patches(y)
    x[:, 0] = torch.randn(256, 1, 1, generator=torch.Generator().manual_seed(0)) / 100
    model.head.bias[0] += 8
    adapter = surveyed(model, x)  # the field's statistics would magnify the first channel's noise
    assert accuracy(feed(adapter, x), y) > 0.95
    assert statistics(adapter.frozen()).equal(statistics(model))


def test_without_batch_norm_only_the_bias_changes_and_features_are_enough():
    model, x = patch_reader(), patches(labels(200), glare=2)
    from_images = surveyed(model, x, batch_norm=False)
    from_features = create_adapter("auto", model, {"batch_norm": False})
    assert from_features.head_only
    from_features.survey_features(lambda: map(model.features, x.split(32)))
    before, after = model.state_dict(), from_images.frozen().state_dict()
    assert [key for key in before if not before[key].equal(after[key])] == ["head.bias"]
    assert from_features.frozen().head.bias.equal(after["head.bias"])


@pytest.mark.parametrize("survey", [True, False])
def test_the_message_counts_the_answers_that_changed(scene, survey, monkeypatch):
    for limit in ("SAMPLE_FEATURES", "SAMPLE_IMAGES"):  # the count must go beyond the sample
        monkeypatch.setattr(f"anyshift.adapters.auto.{limit}", 64)
    model, shifted, _ = scene
    x = shifted(labels(200))
    adapter = surveyed(model, x) if survey else create_adapter("auto", model)
    changed = int((feed(adapter, x, 20).argmax(1) != model(x).argmax(1)).sum())
    assert changed > 0
    assert f"changed {changed} of 200 answers" in adapter.decision()
    assert ("anyshift label" in adapter.decision()) == (changed >= 30)


def test_an_output_that_is_not_finite_does_not_spoil_the_others(scene):
    model, shifted, _ = scene
    x = shifted(labels(64))
    x[0] = torch.nan
    assert feed(surveyed(model, x), x)[1:].isfinite().all()


def test_a_long_stream_has_bounded_state(scene):
    model, shifted, _ = scene
    adapter, x, sizes = create_adapter("auto", model), shifted(labels(320)), []
    for _ in range(2):
        feed(adapter, x)
        sizes.append(sum(tensor.numel() for tensor in adapter.state_dict().values()))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("shares", "complaint"),
    [
        ((0.5, 0.5), "2 values, for a model of 4 classes"),
        ((0.5, 0.5, 0.5, 0.5), "must sum to 1"),
        ((1.5, -0.5, 0, 0), "greater than or equal to 0"),
    ],
)
def test_shares_that_cannot_be_right_are_refused(shares, complaint):
    with pytest.raises(UserError, match=complaint):
        create_adapter("auto", colour_reader(), {"shares": shares})


def test_a_sample_draws_from_the_whole_folder_once():
    rows = reservoir_sample(torch.arange(1000).split(32), 200)
    assert len(rows.unique()) == 200
    assert all(30 < count < 70 for count in (rows // 250).bincount())
