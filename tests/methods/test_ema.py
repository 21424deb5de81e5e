import math

import pytest
import torch

from anyshift.encoders.tensors import snapshot
from anyshift.methods import Progress
from tests.tiny import take_step, tiny_batch, tiny_learner


def train(learner, steps=3):
    """The network after each step of a ten-step run."""
    iterates = []
    for step in range(steps):
        take_step(learner, tiny_batch(seed=step), Progress(step, step, 10))
        iterates.append(snapshot(learner.method.network.state_dict()))
    return iterates


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"decay": 0}, [0, 0, 1]),
        ({"decay": 1}, [1, 1, 1]),
        ({"decay": 0.5}, [1, 2, 4]),
        ({"window": 0.2}, [math.exp(-1), math.exp(-0.5), 1]),
    ],
)
def test_average_is_the_weighted_mean_of_the_iterates(settings, shares):
    learner = tiny_learner("ema", {"ema": settings})
    iterates = train(learner)
    for name, found in learner.classifier(None).state_dict().items():
        mean = sum(s * one[name] for s, one in zip(shares, iterates, strict=True)) / sum(shares)
        torch.testing.assert_close(found, mean if found.is_floating_point() else iterates[-1][name])


def test_training_is_unchanged():
    ours, erm = train(tiny_learner("ema")), train(tiny_learner("erm"))
    torch.testing.assert_close(ours, erm, rtol=0, atol=0)


def test_iai_measures_its_branch_weights_on_the_average():
    learner = tiny_learner("iai+ema", {"ema.decay": 1, "iai.kernels": [3]})
    first, second = train(learner, 2)
    kept = learner.classifier(lambda: iter([tiny_batch()])).eval()
    torch.testing.assert_close(kept.head.weight, (first["head.weight"] + second["head.weight"]) / 2)
    torch.testing.assert_close(kept.w, kept.branch_features(tiny_batch().x).abs().mean((0, 2)))
