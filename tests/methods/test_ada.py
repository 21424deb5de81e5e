import pytest
import torch
import torch.nn.functional as F

from anyshift.encoders.backbones.base import evaluating
from anyshift.methods import Batch, Progress
from tests.tiny import MIDWAY, take_step, tiny_batch, tiny_learner, weights


def add_images(method, progress=MIDWAY, batch=None):
    with evaluating(method, gradients=True):
        return method.add_images(lambda: iter([batch or tiny_batch()]), progress)


@pytest.mark.parametrize(("name", "eta"), [("ada", 0), ("me-ada", 10)])
def test_ascent_equals_plain_sgd_on_the_batch_means(name, eta):
    method = tiny_learner(name, {name: {"steps": 3, "mean_over": 8, "gamma": 50}}).method
    net, batch = method.double().eval().network, tiny_batch(dtype=torch.float64)
    x, z0 = batch.x.clone().requires_grad_(), net.features(batch.x).detach()
    optimizer = torch.optim.SGD([x], lr=20, maximize=True)
    for _ in range(3):
        optimizer.zero_grad()
        entropy = torch.distributions.Categorical(logits=net(x)).entropy().mean()
        distance = F.mse_loss(net.features(x), z0)
        (F.cross_entropy(net(x), batch.y) + eta * entropy - 50 * distance).backward()
        optimizer.step()
    torch.testing.assert_close(method.ascend(batch.x, batch.y) - batch.x, x - batch.x)
    torch.testing.assert_close(method.ascend(batch.x[:2], batch.y[:2]), x[:2])


def test_distance_has_no_say_in_the_first_step():
    batch = tiny_batch()
    free, held = (tiny_learner("ada", {"ada": {"steps": 1, "gamma": g}}).eval() for g in (0, 1e3))
    assert free.method.ascend(batch.x, batch.y).equal(held.method.ascend(batch.x, batch.y))


def test_generation_changes_no_weight_or_statistic():
    method = tiny_learner("me-ada", {"me-ada.steps": 2}).method
    before = {name: value.clone() for name, value in method.network.state_dict().items()}
    add_images(method)
    torch.testing.assert_close(method.network.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in method.parameters())


def test_images_come_back_as_the_pixels_they_were():
    method = tiny_learner("ada", {"ada.steps": 0}).method
    pixels, index = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8), torch.tensor([5, 2])
    added = add_images(method, batch=Batch(method.network.prepare(pixels.numpy()), index, index))
    assert added[0].equal(pixels)
    assert added[1].equal(index)


@pytest.mark.parametrize(("epochs", "expected"), [(100, [10, 20]), (5, [1, 2])])
def test_rounds_scale_with_the_run(epochs, expected):
    method = tiny_learner("ada", {"ada.steps": 0}).method
    assert [e for e in range(epochs) if add_images(method, Progress(0, e, epochs))] == expected


def test_no_rounds_is_erm():
    ada, erm = tiny_learner("ada", {"ada.rounds": 0}), tiny_learner("erm")
    assert add_images(ada.method) is None
    for learner in (ada, erm):
        take_step(learner, tiny_batch())
    torch.testing.assert_close(weights(ada), weights(erm), rtol=0, atol=0)
