import pytest
import torch
from torch.testing import assert_close

from anyshift.adapters import create_adapter
from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import batch_norms


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("none", {}),
        ("ttbn", {}),
        ("source-mix", {}),
        ("t3a", {}),
        ("batch-stats", {}),
        ("tent", {"lr": 0}),
        ("tent-bn", {"lr": 0}),
    ],
)
def test_frozen_after_one_batch_repeats_the_answers_to_it(name, settings, classifier, batches):
    x = torch.cat(batches * 8)
    adapter = create_adapter(name, classifier, settings)
    answers = adapter.predict(x)
    # Batch norm normalises with the biased variance, and stores the unbiased one.
    assert_close(adapter.frozen()(x), answers, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("name", ["tent", "tent-bn", "tent-head"])
def test_frozen_holds_what_the_steps_learnt(name, classifier, batches):
    x = torch.cat(batches * 8)
    adapter = create_adapter(name, classifier, {"lr": 0.05})
    first = adapter.predict(x)
    frozen = adapter.frozen()
    assert (frozen(x) - first).abs().max() > 0.02
    if name != "tent":  # whose statistics are those from before its step
        assert_close(frozen(x), adapter.predict(x), atol=0.01, rtol=0.01)


def test_frozen_statistics_are_those_of_all_batches_together(classifier, batches):
    adapter, parts = create_adapter("batch-stats", classifier), [batches[0], batches[1][:4] + 1]
    for part in parts:
        adapter.predict(part)
    h = classifier.backbone.stem[0](torch.cat(parts)).detach()
    norm = adapter.frozen().backbone.stem[1]
    assert_close(norm.running_mean, h.mean((0, 2, 3)))
    assert_close(norm.running_var, h.var((0, 2, 3)), atol=0, rtol=0.005)


def test_frozen_keeps_the_callers_hooks_and_momentum_alone(classifier, batches):
    classifier.backbone.stem[1].register_forward_pre_hook(lambda layer, inputs: None)
    adapter = create_adapter("tent", classifier)
    adapter.predict(batches[0])
    norms = batch_norms(adapter.frozen()).values()
    assert [len(norm._forward_pre_hooks) for norm in norms] == [1, 0, 0, 0, 0]
    assert all(norm.momentum == 0.1 and not norm.training for norm in norms)


def test_statistics_for_each_image_cannot_be_frozen(classifier):
    with pytest.raises(UserError, match="unmix-tns learns does not fit"):
        create_adapter("unmix-tns", classifier).frozen()
