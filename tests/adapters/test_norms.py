import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from anyshift.adapters import ADAPTERS, create_adapter
from anyshift.encoders.backbones.base import batch_norms


def in_train_mode(classifier):
    twin = copy.deepcopy(classifier)
    for layer in batch_norms(twin).values():
        layer.train()
    return twin


def first_norm(adapter):
    return adapter.classifier.backbone.stem[1]


def first_output(adapter, x):
    outputs = []
    hook = first_norm(adapter).register_forward_hook(lambda *call: outputs.append(call[2]))
    adapter.predict(x)
    hook.remove()
    return outputs[0]


def normalised(h, layer, mean, var):
    return F.batch_norm(h, mean, var, layer.weight, layer.bias, eps=layer.eps)


@pytest.mark.parametrize("t", [1, 10])
def test_ttbn_closes_a_tenth_of_the_gap_and_then_normalises(classifier, batches, t):
    conv, source = list(classifier.backbone.stem)[:2]
    h = conv(batches[0]).detach()
    var, mean = torch.var_mean(h, (0, 2, 3))
    mean, var = (
        mean + 0.9**t * (source.running_mean - mean),
        var + 0.9**t * (source.running_var - var),
    )
    adapter = create_adapter("ttbn", classifier)
    outputs = [first_output(adapter, batches[0]) for _ in range(t)]
    assert_close(first_norm(adapter).running_mean, mean)
    assert_close(outputs[-1], normalised(h, source, mean, var))


def test_ttbn_is_neither_train_mode_nor_eval_mode(classifier, batches):
    logits = create_adapter("ttbn", classifier).predict(batches[0])
    for other in (in_train_mode(classifier), classifier):
        assert (logits - other(batches[0])).abs().max() > 1e-3


@pytest.mark.parametrize("name", [n for n in ADAPTERS if ADAPTERS[n].needs.batch_norm] + ["tent"])
def test_timms_batch_norm_keeps_its_activation_and_not_its_dropout(name, classifier, batches):
    fused = copy.deepcopy(classifier)
    stem = classifier.backbone.stem
    stem[2] = nn.ReLU()
    layer = BatchNormAct2d(4, drop_layer=nn.Dropout).double()
    layer.load_state_dict(stem[1].state_dict())
    fused.backbone.stem[1], fused.backbone.stem[2] = layer, nn.Identity()
    ours, theirs = create_adapter(name, fused), create_adapter(name, classifier)
    for x in batches:
        assert_close(ours.predict(x), theirs.predict(x))


def test_batch_stats_is_train_mode_and_ignores_stored_statistics(classifier, batches):
    expected = in_train_mode(classifier)(batches[1])
    for layer in batch_norms(classifier).values():
        layer.running_mean.add_(5)
        layer.running_var.mul_(7)
    adapter = create_adapter("batch-stats", classifier)
    adapter.predict(batches[0])
    assert_close(adapter.predict(batches[1]), expected)


def test_batch_stats_gives_a_lone_value_the_source_statistics(classifier, batches):
    pixel = batches[0][:1, :, :1, :1]
    assert_close(create_adapter("batch-stats", classifier).predict(pixel), classifier(pixel))


@pytest.mark.parametrize(("name", "setting"), [("source-mix", "alpha"), ("ttbn", "momentum")])
def test_no_share_for_the_batch_is_eval_mode(name, setting, classifier, batches):
    adapter = create_adapter(name, classifier, {setting: 0})
    assert_close(adapter.predict(batches[0]), classifier(batches[0]))


def test_source_mix_mixes_each_batch_with_the_source_alone(classifier, batches):
    conv, source = list(classifier.backbone.stem)[:2]
    adapter = create_adapter("source-mix", classifier)
    for x in batches:
        h = conv(x).detach()
        var, mean = torch.var_mean(h, (0, 2, 3))
        mixed = 0.9 * source.running_mean + 0.1 * mean, 0.9 * source.running_var + 0.1 * var
        assert_close(first_output(adapter, x), normalised(h, source, *mixed))


def test_unmix_with_one_component_is_instance_norm(classifier, batches):
    conv, source = list(classifier.backbone.stem)[:2]
    adapter = create_adapter("unmix-tns", classifier, {"components": 1})
    expected = F.instance_norm(conv(batches[0]), weight=source.weight, bias=source.bias)
    assert_close(first_output(adapter, batches[0]), expected)


def test_unmix_answers_an_image_without_regard_to_its_batch_mates(classifier, batches):
    together = create_adapter("unmix-tns", classifier).predict(batches[0])
    assert_close(create_adapter("unmix-tns", classifier).predict(batches[0][:1]), together[:1])


def test_unmix_starts_as_a_mixture_with_the_source_statistics(classifier):
    source = classifier.backbone.stem[1]
    mixture = create_adapter("unmix-tns", classifier, {"components": 20_000}).mixtures[0]
    assert_close(mixture.means.mean(0), source.running_mean, atol=0.02, rtol=0)
    assert_close(mixture.means.var(0), source.running_var / 2, atol=0, rtol=0.04)
    assert_close(mixture.vars[0], source.running_var / 2)


def test_unmix_follows_its_formulas(classifier, batches):
    conv, source = list(classifier.backbone.stem)[:2]
    adapter = create_adapter("unmix-tns", classifier)
    mixture = adapter.mixtures[0]
    mu, v = mixture.means.clone(), mixture.vars.clone()
    expected, mu_after, v_after = [], mu.clone(), v.clone()
    rate = (1 - 0.9 ** (8 / 64)) / 8
    for h in conv(batches[0]).detach():
        var_i, mu_i = torch.var_mean(h, (1, 2), correction=0)
        a = (F.cosine_similarity(mu_i[None], mu) / 0.07).softmax(0)[:, None]
        m_ij, v_ij = (1 - a) * mu + a * mu_i, (1 - a) * v + a * var_i
        var = v_ij.mean(0) + m_ij.square().mean(0) - m_ij.mean(0).square()
        expected.append(normalised(h[None], source, m_ij.mean(0), var))
        mu_after += rate * a * (mu_i - mu)
        v_after += rate * a * (var_i - v)
    assert_close(first_output(adapter, batches[0]), torch.cat(expected))
    assert_close((mixture.means, mixture.vars), (mu_after, v_after))
