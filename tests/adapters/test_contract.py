import copy
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

from anyshift.adapters import ADAPTERS, Adapter, create_adapter
from anyshift.core.errors import UserError
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone, Stage
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.testing import check_adapter, check_on
from tests.tiny import tiny_backbone, tiny_batch

DOCS = Path(__file__).parents[2] / "docs"
ENCODER = create_backbone("test_vit", 16, "none").spec.model_dump(mode="json")
OPTIONS = {
    "branched": {"branches": 2, "shared": 2, "reweight": True},
    "ensemble": {"encoder": ENCODER, "gain": 1.0},
}

every_adapter = pytest.mark.parametrize("name", list(ADAPTERS))


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    return Classifier(create_backbone("test_vit", 32, "none"), 3)


@every_adapter
def test_adapter_keeps_the_contract(name):
    check_adapter(name)


@every_adapter
def test_adapter_keeps_it_on_a_vit_or_refuses(name, vit):
    if ADAPTERS[name].needs.batch_norm:
        with pytest.raises(UserError, match=f"{name} needs batch norm.*t3a, tent"):
            create_adapter(name, vit)
    else:
        check_on(vit, name)


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"tiled"}))
def test_every_adapter_answers_on_every_architecture(architecture):
    """A tiled model takes no resized images, and tests/auto/test_tiles.py checks its refusal."""
    options = OPTIONS.get(architecture, {})
    classifier = ARCHITECTURES[architecture](tiny_backbone(), 3, **options)
    for name in ADAPTERS:
        adapter = create_adapter(name, classifier)
        logits = torch.cat([adapter.predict(x) for x in tiny_batch(4).x.split(3)])
        assert logits.shape == (4, 3) and logits.isfinite().all(), name


@every_adapter
def test_adapter_built_directly_resets_and_keeps_dropout_off(name, classifier, batches):
    adapter = ADAPTERS[name](classifier).train()
    adapter.predict(batches[0])
    adapter.reset()
    assert adapter.predict(batches[1]).equal(create_adapter(name, classifier).predict(batches[1]))


@every_adapter
def test_a_copy_of_an_adapter_goes_its_own_way(name, classifier, batches):
    adapter = create_adapter(name, classifier)
    twin = copy.deepcopy(adapter)
    answers = [twin.predict(batch) for batch in batches]
    assert all(map(torch.equal, answers, map(adapter.predict, batches)))


@every_adapter
def test_adapter_is_documented(name):
    assert f"\n| `{name}` |" in (DOCS / "adapters.md").read_text(encoding="utf-8")


def test_tent_refuses_a_network_without_norms():
    parts = [Stage(nn.Conv2d(3, 4, 3)), *(Stage() for _ in range(4)), Stage(nn.Flatten())]
    with pytest.raises(UserError, match="tent needs a batch, layer or group norm"):
        create_adapter("tent", Classifier(Backbone(tiny_backbone().spec, parts), 3))


class Faulty(Adapter):
    name = "faulty"

    def __init__(self, classifier, settings):
        super().__init__(classifier, settings)
        self.callers, self.seen = [classifier], 0

    def forward(self, x):
        return self.classifier(x) + self.fault(x)

    def count(self, x):
        self.seen += 1
        return self.seen

    def reset(self):
        if self.forgets:
            self.seen = 0


@pytest.mark.parametrize(
    ("fault", "forgets", "complaint"),
    [
        (lambda self, x: x.add_(1).mean(), True, "caller's images"),
        (lambda self, x: self.callers[0].head.bias.add_(1), True, "caller's model"),
        (lambda self, x: torch.rand(()), True, "did not repeat"),
        (lambda self, x: 1 / (len(x) - 1), True, "batch of 1"),
        (lambda self, x: torch.nan, True, "finite logit"),
        (Faulty.count, False, "after reset"),
        (Faulty.count, True, "when it was saved"),
    ],
)
def test_the_check_finds_faults(monkeypatch, fault, forgets, complaint):
    kind = type("Broken", (Faulty,), {"fault": fault, "forgets": forgets})
    monkeypatch.setitem(ADAPTERS._entries, "faulty", kind)
    with pytest.raises(AssertionError, match=complaint):
        check_on(Classifier(tiny_backbone(), 3), "faulty")


def test_the_documented_plug_in_loads_and_passes(tmp_path, monkeypatch):
    manual = (DOCS / "extending.md").read_text(encoding="utf-8")
    *_, module, project, check = re.findall(r"```(?:python|toml)\n(.*?)```", manual, re.S)
    [(group, points)] = tomllib.loads(project)["project"]["entry-points"].items()
    (tmp_path / "my_adapters.py").write_text(module)
    installed = tmp_path / "my_adapters-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my-adapters\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{key} = {value}" for key, value in points.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ADAPTERS, "_entries", dict(ADAPTERS._entries))
    monkeypatch.setattr(ADAPTERS, "_loaded", False)
    exec(check, {})
    assert ADAPTERS["centre"] is sys.modules.pop("my_adapters").Centre
