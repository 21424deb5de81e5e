"""Small untrained models, and files to send them."""

import dataclasses
import io

import numpy as np
import torch
from PIL import Image

from anyshift.data import Decoding, ImageSet
from anyshift.encoders.architectures.base import ARCHITECTURES
from anyshift.encoders.backbones.base import Backbone, BackboneSpec, Stage
from anyshift.encoders.backbones.hub_vits import build_vit
from anyshift.heads.head import Head
from anyshift.model.model import new_model, with_site
from anyshift.model.rows import Rows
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


def int8_vit():
    backbone = tiny_vit()
    backbone.spec = backbone.spec.model_copy(update={"int8": True})
    return backbone


def tiny_model(architecture="linear", make_backbone=tiny_backbone, options=None, **site_fields):
    """Its batch norms and its source rows are fitted to `noise`."""
    torch.manual_seed(0)
    classifier = ARCHITECTURES[architecture](make_backbone(), len(NAMES), **(options or {}))
    x = classifier.prepare(pixels := noise(128, seed=99))
    with torch.no_grad():
        for _ in range(30):
            classifier(x[:32])
        features = classifier.eval().features(x)
    source = Rows.of(ImageSet.from_arrays(pixels), features, torch.arange(len(x)) % 3)
    model = new_model(classifier, NAMES, Decoding(size=SIZE))
    return edited(
        model, source=source, source_logits=model.active_site.head(features), **site_fields
    )


def edited(model, **site_fields):
    """The model with some fields of its answering site replaced."""
    return with_site(model, dataclasses.replace(model.active_site, **site_fields))


def without_source(model):
    return edited(model, source=model.active_site.source[:0], source_logits=None)


def with_more_sites(model, *names):
    """Add sites with random heads of their own. The last one answers."""
    source = model.active_site
    for seed, name in enumerate(names):
        weight = torch.randn(
            source.head.weight.shape, generator=torch.Generator().manual_seed(seed)
        )
        model = with_site(model, source.with_head(Head(weight, source.head.bias.clone())), name)
    return model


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
