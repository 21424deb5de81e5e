import pytest
import torch

import anyshift
from anyshift.adapters import ADAPTERS
from anyshift.encoders.devices import pick_device
from anyshift.methods import METHODS
from anyshift.testing import stripes
from tests.tiny import QUICK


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
