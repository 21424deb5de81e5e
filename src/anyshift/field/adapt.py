"""Saving a site that is adapted to unlabelled images."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any

from anyshift.adapters import Adapter
from anyshift.data import ImageSet, require_readable
from anyshift.data.sampling import content_order
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.encoders.sharing import changed_tensors
from anyshift.field.sites import site_to_write
from anyshift.heads.head import Head
from anyshift.model.model import Model, Run, read_inputs, with_site
from anyshift.model.predictor import AUTO, AdapterSettings, Predictor, open_predictor
from anyshift.model.rows import Rows
from anyshift.model.shares import Shares
from anyshift.training.run_folder import RunFolder

log = logging.getLogger(__name__)

REMEMBERED_IMAGES = 500


def adapt(
    run: Run,
    *images: Any,
    out: str | PathLike[str],
    shares: Shares = None,
    site: str | None = None,
    adapt: str = AUTO,
    adapter_settings: AdapterSettings = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Model:
    """Adapt a model to unlabelled images, and save it with a site that needs no adapter.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        Unlabelled images from the field, as for `predict`.
    shares
        Each class's share of the images, as for `anyshift.predict`.
    adapt
        The test-time adapter. The default, `auto`, needs `shares`.
    adapter_settings
        The adapter's settings.
    batch_size
        How many images the adapter sees at once.
    seed
        The seed of the order in which the adapter sees the images.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    out
        The folder for the new model.
    overwrite
        Whether a model in `out` may be replaced.
    site
        The site to write. The others stay as they are, and a new one starts from the model as it
        was trained. By default it is the site that answers or, in place of `source`, `field`.

    Returns
    -------
    Model
        The written site answers. Its `info["adaptations"]` says what it was adapted with and on.

    Examples
    --------
    >>> adapted = anyshift.adapt("model", "field", out="adapted", shares="even")
    >>> anyshift.export(adapted, "model.onnx")
    """
    folder = RunFolder(out)
    folder.refuse_input(run)
    model = site_to_write(run, site)
    predictor = open_predictor(model, adapt, shares, adapter_settings, device)
    if type(predictor.adapter).frozen is Adapter.frozen:
        predictor.adapter.frozen()  # its refusal, before any work
    inputs = read_inputs(model, images, strict)
    require_readable(inputs)
    with folder.claim(overwrite) as claim:
        model = adapt_and_freeze(predictor, inputs, batch_size, seed)
        model.save(claim.folder.path)
    log.info(f"Saved the model in {folder.path}, with the site '{model.site}' adapted")
    return model


def adapt_and_freeze(
    predictor: Predictor, images: ImageSet, batch_size: int = BATCH_SIZE, seed: int = 0
) -> Model:
    """Return the predictor's model, with what its adapter learns from `images` in its site."""
    model, site, adapter = predictor.model, predictor.site, predictor.adapter
    predictor.predict(images, None, batch_size, seed=seed)
    if decision := adapter.decision():
        log.info(decision)
    frozen = adapter.frozen()
    head, tensors = Head.of(frozen.head), changed_tensors(model.classifier, frozen)
    changed = bool(tensors) or not (
        head.weight.equal(site.head.weight) and head.bias.equal(site.head.bias)
    )
    if changed:
        site = site.with_head(head, overrides={**site.overrides, **tensors})
    record = _record(adapter, images, batch_size, seed) | {"changed": changed}
    site = site.with_history(adaptations=(*site.history.adaptations, record))
    # The last update comes after the last answer, so it too may have diverged.
    sample = images.subset(content_order(images)[: REMEMBERED_IMAGES if tensors else 1])
    plain = Predictor(with_site(model, site), device=predictor.device)
    features = plain.embed(sample)
    plain.site.answer(features).require_finite()
    if tensors:  # the remembered features are void; the sample's let novelty be measured still
        if labelled := len(site.field.labelled):
            log.warning(
                f"{adapter.name} changed the features, so a later update needs the site's "
                f"{labelled} earlier labels again. Give their file to `anyshift update` as well."
            )
        nothing = Rows.empty(features.shape[1])
        site = replace(site, source=nothing, field=Rows.of(sample, features), prior=None)
    return with_site(model, site)


def _record(adapter: Adapter, images: ImageSet, batch_size: int, seed: int) -> dict[str, Any]:
    return {
        "adapter": adapter.name,
        "revision": adapter.revision,
        "settings": adapter.settings.model_dump(mode="json"),
        "batch_size": batch_size,
        "seed": seed,
        "decision": adapter.decision(),
        "data": {
            "name": images.name,
            "images": len(images),
            "skipped": len(images.skipped),
            "fingerprint": images.content_key,
        },
    }
