"""Adapters and methods on a simulated GPU, in states that a short command does not reach."""

import copy
import dataclasses

import pytest
import torch

from anyshift.adapters import ADAPTERS, create_adapter
from anyshift.methods import METHODS, Progress
from tests.adapters.scenes import colour_reader, colours, labels, patch_reader, patches
from tests.simulated_gpu import simulated_gpu
from tests.tiny import MIDWAY, take_step, tiny_batch, tiny_learner


@pytest.mark.parametrize("name", list(ADAPTERS))
def test_an_adapter_streams_and_surveys_on_the_device(name):
    y = labels(64)
    scenes = [(patch_reader(), patches(y, glare=5)), (colour_reader(), colours(y, drift=0.9))]
    for model, x in scenes if name == "auto" else scenes[:1]:
        with simulated_gpu("mps"):
            adapter, x = create_adapter(name, copy.deepcopy(model).to("mps")), x.to("mps")
            streamed = [adapter.predict(batch) for batch in x.split(32)]
            adapter.survey(lambda x=x: x.split(32))
            assert adapter.predict(x).shape == torch.cat(streamed).shape
            assert "too few" not in adapter.decision()


def moved(batch):
    tensors = {key: x.to("mps") for key, x in vars(batch).items() if torch.is_tensor(x)}
    return dataclasses.replace(batch, **tensors, other=batch.other and moved(batch.other))


@pytest.mark.parametrize("name", list(METHODS))
def test_a_method_takes_each_of_its_phases_on_the_device(name):
    settings = {"probe.penalty": 1} if name == "probe" else {}  # cross-validation is slow
    with simulated_gpu("mps"):
        learner, batch = tiny_learner(name, settings).to("mps"), moved(tiny_batch())
        for progress in (Progress(step=0, epoch=0, epochs=10), MIDWAY):  # some have two phases
            take_step(learner, batch, progress)
        with torch.no_grad():
            learner.method.restyle(batch.x)
        learner.method.add_images(lambda: [batch], MIDWAY)
        assert learner.classifier(lambda: [batch])(batch.x).dtype == torch.float32
