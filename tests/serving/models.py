"""Small untrained models, and files to send them."""

import io

import numpy as np
import torch
from PIL import Image

from anyshift.data import Decoding
from anyshift.encoders.architectures.base import ARCHITECTURES
from anyshift.encoders.backbones.base import Backbone, BackboneSpec, Stage
from anyshift.encoders.backbones.hub_vits import build_vit
from anyshift.model.model import Model
from anyshift.model.reference import Reference
from tests.tiny import SIZE, tiny_backbone

NAMES = ("<b>cat</b>", "dög", "[red]犬")


def tiny_vit():
    """One block of SigLIP's shape, with its attention pool."""
    shape = {"family": "siglip", "patch": 8, "width": 16, "hidden": 32, "depth": 1, "heads": 2}
    shape |= {"qkv_bias": True, "eps": 1e-6, "activation": "gelu_tanh"}
    spec = BackboneSpec(
        name="vit", library="custom", size=SIZE, mean=(0.5,) * 3, std=(0.5,) * 3, layout="tokens"
    )
    network = build_vit(shape, SIZE, initialise=True)
    return Backbone(spec, [Stage(network), *(Stage() for _ in range(5))])


def tiny_model(architecture="linear", make_backbone=tiny_backbone, options=None, **fields):
    """Its batch norms and its reference are fitted to `noise`."""
    torch.manual_seed(0)
    classifier = ARCHITECTURES[architecture](make_backbone(), len(NAMES), **(options or {}))
    x = classifier.prepare(noise(128, seed=99))
    with torch.no_grad():
        for _ in range(30):
            classifier(x[:32])
        classifier.reference = Reference(classifier.eval().features(x), torch.arange(len(x)) % 3)
    return Model(classifier, NAMES, Decoding(size=SIZE), **fields)


def answers(model, pixels):
    with torch.no_grad():
        logits = model.classifier(model.classifier.prepare(pixels))
    return torch.softmax(logits / model.temperature, 1).numpy()


def noise(count, seed=0, low=0, high=256):
    return np.random.default_rng(seed).integers(low, high, (count, SIZE, SIZE, 3), np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
