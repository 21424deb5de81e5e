import pytest
import torch

from anyshift.adapters import create_adapter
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


def surveyed(model, x):
    adapter = create_adapter("auto", model)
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
