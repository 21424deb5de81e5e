import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.tiny import MIDWAY, tiny_batch, tiny_learner


def test_the_two_objectives_weigh_their_terms_as_published():
    learner = tiny_learner("l2d", {"l2d": {"alpha1": 2, "alpha2": 3, "beta": 5}})
    network, generator = learner.step(tiny_batch(), MIDWAY)
    t = network.terms | generator.terms
    assert_close(network.losses[0][0], t["ce"] + 2 * t["cl"] + 3 * t["nll"])
    assert_close(generator.losses[0][0], t["mmd"] + 5 * t["club"])


def test_training_samples_the_embedding_and_prediction_reads_its_mean():
    method, x = tiny_learner("l2d").method.eval(), tiny_batch(512).x
    z, _, mu, log_var = method.embed(x, x)
    assert log_var.min() >= 0
    assert_close(((z - mu) / (log_var / 2).exp()).std(), torch.tensor(0.2), rtol=0.05, atol=0)
    network = method.network
    assert_close(network(x), network.head(F.leaky_relu(network.mu[0](network.backbone(x)), 0.01)))
