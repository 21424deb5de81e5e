import copy

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

from anyshift.adapters import create_adapter
from anyshift.encoders.backbones.base import batch_norms
from tests.tiny import changed, weights


def reference(name, classifier):
    """The network and the parameters that the papers train, in plain PyTorch."""
    model = copy.deepcopy(classifier)
    if name == "tent":
        return model, [p for bn in batch_norms(model).values() for p in bn.train().parameters()]
    if name == "tent-head":
        return model, model.head.parameters()
    norm = nn.BatchNorm1d(model.head.in_features).double()
    return nn.Sequential(model.backbone, norm, model.head), norm.parameters()


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", ["tent", "tent-bn", "tent-head"])
def test_answers_equal_a_plain_loop_with_torchs_adam(name, steps, classifier, batches):
    adapter = create_adapter(name, classifier, {"lr": 0.01, "steps": steps})
    model, parameters = reference(name, classifier)
    optimizer = torch.optim.Adam(parameters, 0.01)
    for x in batches:
        for _ in range(steps):
            logits = model(x)
            optimizer.zero_grad()
            Categorical(logits=logits).entropy().mean().backward()
            optimizer.step()
        assert_close(adapter.predict(x), logits)


def test_tent_equals_batch_stats_until_it_has_learnt(classifier, batches):
    plain, tent = create_adapter("batch-stats", classifier), create_adapter("tent", classifier)
    still = create_adapter("tent", classifier, {"lr": 0})
    for x in batches:
        tent.reset()
        assert_close(tent.predict(x), plain.predict(x))
        assert_close(still.predict(x), plain.predict(x))
    assert not torch.allclose(tent.predict(x), plain.predict(x))


def test_each_variant_trains_only_its_own_parameters(classifier, batches):
    norms = {f"{name}.{kind}" for name in batch_norms(classifier) for kind in ("weight", "bias")}
    trained = {"tent": norms, "tent-head": {"head.weight", "head.bias"}, "tent-bn": set()}
    for name, expected in trained.items():
        adapter = create_adapter(name, classifier)
        adapter.predict(batches[0])
        assert changed(adapter.classifier, weights(classifier)) == expected


def test_tent_trains_group_norms_where_there_is_no_batch_norm(classifier, batches):
    names = list(batch_norms(classifier))
    for stage in [classifier.backbone.stem, *classifier.backbone.stages]:
        stage[1] = nn.GroupNorm(2, stage[1].num_features).double()
    adapter = create_adapter("tent", classifier)
    assert_close(adapter.predict(batches[0]), classifier(batches[0]))
    expected = {f"{name}.{kind}" for name in names for kind in ("weight", "bias")}
    assert changed(adapter.classifier, weights(classifier)) == expected


def test_tent_head_first_answers_as_the_source_model(classifier, batches):
    assert_close(
        create_adapter("tent-head", classifier).predict(batches[0]), classifier(batches[0])
    )


def test_tent_bn_ignores_an_offset_of_the_features(classifier, batches):
    plain, moved = create_adapter("tent-bn", classifier), create_adapter("tent-bn", classifier)
    moved.classifier.backbone.register_forward_hook(lambda _, __, z: z + torch.arange(6))
    for x in batches:
        assert_close(moved.predict(x), plain.predict(x))


def test_tent_bn_changes_answers_without_learning(classifier, batches):
    logits = create_adapter("tent-bn", classifier, {"lr": 0}).predict(batches[0])
    assert (logits - classifier(batches[0])).abs().max() > 0.1


def test_tent_bn_normalises_a_last_image_like_the_batch_before(classifier, batches, caplog):
    adapter, last = create_adapter("tent-bn", classifier, {"lr": 0}), batches[1][:1]
    adapter.predict(batches[0])
    var, mean = torch.var_mean(classifier.features(batches[0]), 0)
    expected = classifier.head((classifier.features(last) - mean) / (var + 1e-5).sqrt())
    assert_close(adapter.predict(last), expected)
    assert not caplog.records


def test_tent_bn_warns_once_about_one_image_at_a_time(classifier, batches, caplog):
    adapter = create_adapter("tent-bn", classifier)
    for x in batches[0].split(1):
        adapter.predict(x)
    assert caplog.text.count("cannot normalise one image") == 1
