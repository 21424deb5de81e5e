import json
from functools import partial

import pytest
import torch

import anyshift
from anyshift.encoders.backbones import base as backbone
from anyshift.methods import METHODS, Batch
from anyshift.testing import stripes
from anyshift.training.acceleration import accelerated
from anyshift.training.feed import Feed
from anyshift.training.settings import parse_settings
from tests.tiny import MIDWAY, QUICK, tiny_backbone, tiny_batch, tiny_learner, tiny_optimizers

ON_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_CUDA)]
ACCELERATING = [name for name in METHODS if METHODS[name].accelerates]


def gradient(method, device, **settings):
    """Of all of one step's updates, joined."""
    learner, b = tiny_learner(method).to(device), tiny_batch(32)
    batch = Batch(b.x.to(device), b.y.to(device), (b.index % 8).to(device), b.group.to(device))
    optimizers, found = tiny_optimizers(learner), []
    torch.manual_seed(0)
    with accelerated(parse_settings(settings), learner):
        for update in learner.step(batch, MIDWAY):
            found += [g for group in optimizers.gradients(update).values() for g in group]
    return torch.cat([g.flatten() for g in found if g is not None])


def error(method, device, **settings):
    plain = gradient(method, device)
    return (gradient(method, device, **settings) - plain).norm() / plain.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ACCELERATING)
def test_mixed_precision_is_close_to_float32(method, device):
    assert 0 < error(method, device, precision="mixed") < 0.1


@pytest.mark.parametrize("method", ["iai+mixstyle", "lff"])
def test_a_traced_backbone_gives_the_same_gradient(monkeypatch, method):
    traced = torch.compile(backbone._chain, dynamic=False, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(backbone, "_compiled_chain", lambda: traced)
    assert error(method, "cpu", compile=True) < 1e-4


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_CUDA)]
)
@pytest.mark.parametrize("method", ACCELERATING)
def test_compiling_gives_the_same_gradient(method, device):
    assert error(method, device, compile=True) < (1e-3 if device == "cpu" else 2e-2)  # TF32


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_in_mixed_precision_learns_and_is_saved_in_float32(tmp_path, device):
    train = partial(anyshift.train, settings=QUICK, method="erm", epochs=8, device=device)
    model = train(stripes(64), tmp_path, precision="mixed")
    assert {weight.dtype for weight in model.classifier.parameters()} == {torch.float32}
    assert anyshift.evaluate(model, stripes(48, seed=1)).accuracy >= 0.8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "l2gp", "--precision", "mixed"], "l2gp needs plain float32 passes"),
        (["--method", "l2gp+efdmix", "--compile"], "Leave out --compile"),
        (["--method", "erm", "--precision", "int8"], "for a frozen transformer"),
        (["--method", "erm", "--precision", "half"], "precision"),
    ],
)
def test_what_is_not_safe_is_refused(command, stripes_folder, tmp_path, flags, words):
    quick = ["--backbone", "test_resnet", "--weights", "none", "--size", 32]
    code, _, messages = command("train", stripes_folder, "--out", tmp_path / "run", *quick, *flags)
    assert code == 2 and words in messages
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefetched_batch_is_the_cpus_own(device):
    images, settings = stripes(24), parse_settings({"batch_size": 8})
    plain, ahead = (Feed(images, settings, tiny_backbone().to(at)) for at in ("cpu", device))
    row = plain.plan(0)[1]
    ahead.prefetch(row, second=True)
    expected, found = (feed.batch(row, 7, second=True) for feed in (plain, ahead))
    assert not ahead._ahead
    for a, b in ((expected, found), (expected.other, found.other)):
        torch.testing.assert_close((a.x, a.y), (b.x.cpu(), b.y.cpu()), atol=1e-3, rtol=0)


def test_a_run_from_before_a_setting_existed_had_its_default(tmp_path):
    train = partial(anyshift.train, stripes(16), tmp_path, settings=QUICK, method="erm")
    train()
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["precision"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    train()
    with pytest.raises(anyshift.UserError, match="precision was float32"):
        train(precision="mixed")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()])
def test_running_out_of_memory_names_the_flag(monkeypatch, stripes_run, tmp_path, error):
    def fail(self, x):
        if len(x) > 2:  # building a backbone passes two images through it
            raise error
        return backbone._chain(self, x)

    monkeypatch.setattr(backbone.Stage, "forward", fail)
    with pytest.raises(anyshift.UserError, match="Lower --batch-size or --size"):
        anyshift.train(stripes(16), tmp_path, settings=QUICK, method="erm")
    with pytest.raises(anyshift.UserError, match=r"Lower --batch-size\."):
        anyshift.predict(stripes_run, stripes(16))
