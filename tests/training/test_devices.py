import pytest
import torch

import anyshift
from anyshift.adapters import ADAPTERS
from anyshift.encoders.devices import pick_device
from anyshift.methods import METHODS
from anyshift.testing import stripes
from anyshift.training.acceleration import accelerated
from anyshift.training.settings import parse_settings
from tests.tiny import QUICK, tiny_learner


@pytest.mark.gpu
@pytest.mark.skipif(pick_device().type == "cpu", reason="needs CUDA or MPS")
@pytest.mark.parametrize("method", ["erm", "l2gp", "iai"])
def test_an_accelerator_learns_and_agrees_with_the_cpu(tmp_path, method):
    model = anyshift.train(stripes(96), tmp_path, settings=QUICK, method=method, epochs=10)
    unseen = stripes(48, seed=1)
    assert anyshift.evaluate(model, unseen).accuracy >= 0.8
    here, there = (anyshift.predict(model, unseen, device=name) for name in ("cpu", "auto"))
    assert [p.confidence for p in there] == pytest.approx([p.confidence for p in here], abs=1e-2)


@pytest.mark.gpu
@pytest.mark.skipif(pick_device().type == "cpu", reason="needs CUDA or MPS")
@pytest.mark.parametrize("method", list(METHODS))
def test_every_method_takes_steps_on_an_accelerator(tmp_path, method):
    model = anyshift.train(stripes(48), tmp_path, settings=QUICK, method=method)
    here, there = (
        model.predict_proba(stripes(12, seed=1), adapt="none", device=name)
        for name in ("cpu", "auto")
    )
    assert there == pytest.approx(here, abs=1e-2)


@pytest.mark.gpu
@pytest.mark.skipif(pick_device().type == "cpu", reason="needs CUDA or MPS")
@pytest.mark.parametrize("adapter", list(ADAPTERS))
def test_every_adapter_agrees_with_the_cpu(stripes_run, adapter):
    model, unseen = anyshift.load(stripes_run), stripes(96, seed=1)
    options = {"adapt": adapter, "shares": "even" if adapter == "auto" else None}
    here, there = (model.predict_proba(unseen, **options, device=x) for x in ("cpu", "auto"))
    assert (here.argmax(1) == there.argmax(1)).mean() >= 0.95


def test_a_missing_device_is_refused():
    with pytest.raises(anyshift.UserError, match="no device 'cuda:"):
        pick_device(f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(anyshift.UserError, match="Unknown device 'gpu'"):
        pick_device("gpu")


def list_cards(patch, *capabilities, driver=True):
    """Make torch see these GPUs, as a build for sm_75 to sm_90 would."""
    patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    patch.setattr(torch.cuda, "is_available", lambda: driver)
    patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_100"])
    patch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([(7, 5)], "cuda:0"),
        ([(8, 9)], "cuda:0"),
        ([(12, 0)], "cuda:0"),
        ([(6, 1), (9, 0)], "cuda:1"),
    ],
)
def test_auto_takes_the_first_gpu_that_torch_has_code_for(monkeypatch, cards, expected):
    list_cards(monkeypatch, *cards)
    assert pick_device() == torch.device(expected)


@pytest.mark.parametrize(
    ("card", "driver", "cause"), [((7, 0), True, "no code .*sm_70"), ((9, 0), False, "driver")]
)
def test_a_gpu_that_torch_cannot_use_is_passed_over_or_refused(monkeypatch, card, driver, cause):
    list_cards(monkeypatch, card, driver=driver)
    assert pick_device() == torch.device("cpu")
    with pytest.raises(anyshift.UserError, match=cause):
        pick_device("cuda")


@pytest.mark.parametrize(
    ("method", "allowed"), [("erm", True), ("l2gp", False), ("l2gp+ema", False)]
)
def test_a_method_that_needs_float32_steps_without_tf32(method, allowed):
    with accelerated(parse_settings({"method": method}), tiny_learner(method)):
        assert torch.backends.cudnn.allow_tf32 == allowed
    assert torch.backends.cudnn.allow_tf32
