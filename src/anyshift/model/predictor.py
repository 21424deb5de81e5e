"""Running one site of a model on a device, with any adapter. Adapters never receive labels."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from anyshift.adapters.base import ADAPTERS, create_adapter, own_state, plain_tensors
from anyshift.core.errors import UserError
from anyshift.data import ImageSet
from anyshift.encoders.devices import memory_errors, pick_device, place
from anyshift.encoders.embed import BATCH_SIZE, Embedder, with_progress
from anyshift.encoders.sharing import sharing_weights
from anyshift.model.shares import SHARES_NEEDED, Shares, parse_shares
from anyshift.model.site import Answers
from anyshift.model.tiled import TileEmbedder
from anyshift.transforms.streams import stream_order

if TYPE_CHECKING:
    from anyshift.model.model import Model

log = logging.getLogger(__name__)

NO_ADAPTER, AUTO = "none", "auto"

AdapterSettings = Mapping[str, Any] | None
State = dict[str, Tensor]  # an adapter's tensors that differ from their first values


class Predictor:
    """The site of a model that answers, made ready on a device.

    The model is never changed. Its weights are shared rather than copied, unless the adapter
    trains them. With `cache`, the features of frozen encoders are kept on disk.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: "Model",
        adapter: str = NO_ADAPTER,
        settings: AdapterSettings = None,
        device: str | torch.device = "auto",
        *,
        cache: bool = True,
    ) -> None:
        model = model if adapter == NO_ADAPTER else _without_guarantees(model)
        self.model, self.site = model, model.active_site
        self.device, self._cache = pick_device(device), cache
        trains = ADAPTERS[adapter].trains_backbone
        own = (copy.deepcopy if trains else sharing_weights)(model.classifier)
        # Features come to the CPU, so an adapter that needs nothing else works there.
        if not trains:
            self.adapter = create_adapter(adapter, own.cpu(), settings)
        if trains or not self.adapter.head_only:
            self.adapter = create_adapter(adapter, place(own, self.device), settings)

    @cached_property
    def embedder(self) -> Embedder:
        """What computes the site's own features, without any adapter."""
        with torch.inference_mode(False):
            if self.site.patches:
                return TileEmbedder(self.model, self.device, cache=self._cache)
            options = {"cache": self._cache, "float32": self.site.float32}
            return Embedder(self.model.classifier, self.device, **options)

    @memory_errors("--batch-size")
    def predict(
        self,
        images: ImageSet,
        order: np.ndarray | None = None,
        batch_size: int = BATCH_SIZE,
        *,
        seed: int = 0,
        survey: bool = True,
        features: bool = False,
        novelty: bool = False,
        on_batch: Callable[[np.ndarray, Answers], None] | None = None,
    ) -> Answers:
        """Reset the adapter, feed it every image in `order`, and return rows in the set's order.

        The order is a shuffle by `seed` unless one is given. With `survey`, the adapter may look
        at all of the images before it answers. An adapter that changes the encoders needs a second
        pass for the features and the novelty, so it gives them only if they are asked for.
        `on_batch` gets each batch's rows and answers, before the adapter sees the next.
        """
        if self.site.patches and self.adapter.name == NO_ADAPTER and order is None:
            order = np.arange(len(images))  # in which a video or an archive is quickest to read
        order = stream_order("shuffled", images.labels, seed) if order is None else order
        if not (batches := split_stream(order, batch_size)):
            return self.site.answer(self.site.source.features[:0])
        self.start(images, batches if survey else [])
        parts = []
        for rows in with_progress(images, batches):
            if self.adapter.head_only:
                answers = self.answer_rows(images, rows)
            else:
                answers = self.step(images.pixels(rows), features=features or novelty)
            if on_batch:
                on_batch(rows, answers)
            parts.append(answers if features else answers._replace(features=None))
        return Answers.joined(parts).rows(order.argsort()).require_finite()

    def start(self, images: ImageSet, batches: Sequence[np.ndarray]) -> None:
        """Reset the adapter, and let it survey these batches of rows, if there are any."""
        if self.adapter.name == NO_ADAPTER:
            return
        self.adapter.reset()
        if not batches:
            return

        def inputs() -> Iterator[Tensor]:
            for rows in with_progress(images, batches):
                if self.adapter.head_only:
                    yield self.embedder.of_rows(images, rows)
                else:
                    yield self.adapter.classifier.prepare(images.pixels(rows))

        survey = self.adapter.survey_features if self.adapter.head_only else self.adapter.survey
        with plain_tensors():
            survey(inputs)

    def answer_rows(self, images: ImageSet, rows: np.ndarray) -> Answers:
        """Answer one batch of a set, as the next of a stream whose adapter needs only features."""
        if isinstance(self.embedder, TileEmbedder):
            features, places = self.embedder.read(images, rows)
            return self._answer_features(features)._replace(places=places)
        return self._answer_features(self.embedder.of_rows(images, rows))

    def step(self, pixels: np.ndarray, *, features: bool = False) -> Answers:
        """Answer one batch of uint8 images, as the next of the adapter's stream."""
        if self.adapter.head_only:
            return self._answer_features(self.embedder.of_pixels(pixels))
        limits_novelty = self.site.rule is not None and self.site.rule.max_novelty < 1
        z = self.embedder.of_pixels(pixels) if features or limits_novelty else None
        logits = self.adapter.predict(self.adapter.classifier.prepare(pixels))
        return self.site.answer(z, logits.float().cpu())

    def _answer_features(self, z: Tensor) -> Answers:
        if self.adapter.name == NO_ADAPTER:
            return self.site.answer(z)
        with plain_tensors():
            logits = self.adapter.classify(z.clone()).detach()
        return self.site.answer(z, logits)

    @memory_errors("--batch-size")
    def embed(self, images: ImageSet, batch_size: int = BATCH_SIZE) -> Tensor:
        """Return the site's own features of a whole set."""
        return self.embedder(images, _checked(batch_size))

    def learnt(self) -> State:
        """Return what the adapter has learnt, so that `resume` can take up its stream again."""
        initial = self.adapter._initial
        return {
            key: tensor.clone()
            for key, tensor in own_state(self.adapter).items()
            if key not in initial or not tensor.equal(initial[key])
        }

    def resume(self, state: State) -> None:
        """Forget the adapter's present stream, and continue the one that `state` came from."""
        self.adapter.load_state_dict(self.adapter._initial | state, strict=False)


def open_predictor(
    model: "Model",
    adapt: str | None = None,
    shares: Shares = None,
    settings: AdapterSettings = None,
    device: str = "auto",
    *,
    cache: bool = True,
) -> Predictor:
    """Return a predictor for a command's `--adapt`, `--shares` and `--set`."""
    if pick_device(device).type != "cpu":
        require_portable_guarantee(model, "on this device")
    if adapt == AUTO:
        settings = {**_auto_settings(model, shares), **(settings or {})}
    elif shares is not None:
        raise UserError("--shares is for the adapter `auto`. Add --adapt auto, or leave it out.")
    elif settings and not adapt:
        raise UserError("--set changes an adapter's settings, so name the adapter with --adapt.")
    predictor = Predictor(model, adapt or NO_ADAPTER, settings, device, cache=cache)
    if predictor.adapter.name != NO_ADAPTER:
        log.info(f"Adapter: {adapt}")
    return predictor


def require_portable_guarantee(model: "Model", where: str) -> None:
    """Refuse to run in float32 a rule that was proven in int8."""
    site, encoders = model.active_site, model.classifier.frozen_encoders()
    proven = site.rule is not None and site.rule.guarantees
    if proven and not site.float32 and any(encoder.spec.int8 for encoder in encoders):
        raise UserError(
            f"The model's guarantee was proven in int8 on a CPU, and would not hold {where}. Run "
            "`anyshift calibrate` again with the same sample, which proves it for every runtime."
        )


def _without_guarantees(model: "Model") -> "Model":
    """Return the model with the same thresholds, which promise nothing under an adapter."""
    site = model.active_site
    if site.rule is None or not site.rule.guarantees:
        return model
    log.warning(
        "The guarantee was proven without an adapter, and does not apply with one. To have both, "
        "run `anyshift adapt`, and then `anyshift calibrate` on its model."
    )
    rule = site.rule.model_copy(update={"guarantees": ()})
    site = replace(site.with_history(calibration=None), rule=rule)
    return replace(model, sites={**model.sites, model.site: site})


def _auto_settings(model: "Model", shares: Shares) -> dict[str, Any]:
    if shares is None:
        raise UserError(SHARES_NEEDED)
    counts, classes = model.record.get("class_counts"), model.classes
    uneven_batches = counts and not model.record.get("settings", {}).get("balance")
    return {
        "shares": parse_shares(shares, classes, counts),
        "source_shares": parse_shares("source", classes, counts) if uneven_batches else None,
        # A head that was fitted to field labels relies on the features as they are.
        "batch_norm": not model.active_site.history.updates,
    }


def split_stream(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [order[at : at + batch_size] for at in range(0, len(order), _checked(batch_size))]


def _checked(batch_size: int) -> int:
    if batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {batch_size}.")
    return batch_size
