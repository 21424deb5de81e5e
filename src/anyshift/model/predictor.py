"""The one way in which a trained classifier answers. No label gets past this file's callers."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyshift.adapters.base import (
    ADAPTERS,
    SharedParameter,
    create_adapter,
    own_state,
    plain_tensors,
)
from anyshift.core.errors import AnyshiftError, UserError
from anyshift.data import ImageSet
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.devices import memory_errors, pick_device, place
from anyshift.encoders.embed import BATCH_SIZE, embed, embed_batches, head_logits, pixel_batches
from anyshift.encoders.frozen import FrozenEncoder, with_frozen_encoders
from anyshift.heads.novelty import Novelty
from anyshift.transforms.streams import stream_order

State = dict[str, Tensor]  # an adapter's tensors that differ from their first values


class NotFinite(AnyshiftError):
    """A model's outputs hold NaN or infinity, so no answer can be read from them."""


@dataclass(frozen=True)
class Outputs:
    """What a predictor gives for some images, on the CPU."""

    logits: Tensor  # (images, classes), from the adapter
    temperature: float
    features: Tensor | None = None  # (images, width), from the model as trained, if asked for
    novelty: Tensor | None = None  # (images,), if asked for and the model can tell

    def rows(self, rows: slice) -> "Outputs":
        features, novelty = (x if x is None else x[rows] for x in (self.features, self.novelty))
        return Outputs(self.logits[rows], self.temperature, features, novelty)

    def require_finite(self) -> None:
        if broken := int((~self.logits.isfinite()).any(1).sum()):
            raise NotFinite(
                f"The model's outputs are not finite for {broken} of {len(self.logits)} images. "
                "If the adapter trains, lower its `lr` or choose another; else train again."
            )

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The calibrated probabilities. Each row's largest is that of its logits."""
        self.require_finite()
        rows = torch.softmax(self.logits / self.temperature, dim=1).numpy()
        winners = self.logits.argmax(1).numpy()
        tied = np.flatnonzero(rows.argmax(1) != winners)  # by rounding
        rows[tied, winners[tied]] = np.nextafter(rows[tied].max(1), np.float32(1))
        return rows

    @property
    def labels(self) -> np.ndarray:
        """Each image's class, as an index."""
        return self.probabilities.argmax(1)


class Predictor:
    """A classifier made ready on a device, with its precision and its adapter.

    The caller's classifier is never changed. Its weights are shared rather than copied, unless the
    adapter trains them. With `cache`, a frozen encoder's features are kept on disk.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        classifier: Classifier,
        adapter: str = "none",
        settings: Mapping[str, Any] | None = None,
        device: str | torch.device = "auto",
        *,
        temperature: float = 1.0,
        cache: bool = True,
    ) -> None:
        where = pick_device(device)
        self.temperature = temperature
        self.classifier = place(_sharing(with_frozen_encoders(classifier, where, cache)), where)
        self.classifier.eval().requires_grad_(False)
        adapted = self.classifier
        if ADAPTERS[adapter].trains_backbone:
            adapted = place(copy.deepcopy(classifier), where)
        self.adapter = create_adapter(adapter, adapted, settings)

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
    ) -> Outputs:
        """Reset the adapter, feed it every image in `order`, and return rows in the set's order.

        The order is a shuffle by `seed` unless one is given. With `survey`, the adapter may look
        at all of the images before it answers.
        """
        order = stream_order("shuffled", images.labels, seed) if order is None else order
        batches = split_stream(order, batch_size)
        self.start(images, batches if survey else [])
        head = self.classifier.head
        logits, scores = torch.empty(len(images), head.out_features), torch.empty(len(images))
        embeddings = torch.empty(len(images), head.in_features) if features else None
        steps: Iterable[Outputs]
        if not self.adapter.head_only:
            pixels = map(self.classifier.prepare, pixel_batches(images, batches))
            steps = (self.step(x, features=features or novelty) for x in pixels)
        else:
            steps = map(self._step_head, embed_batches(self.classifier, images, batches))
        scorer = self.novelty if novelty else None
        for outputs, rows in zip(steps, batches, strict=True):
            logits[rows] = outputs.logits
            if scorer:
                scores[rows] = scorer(outputs.features)
            if embeddings is not None:
                embeddings[rows] = outputs.features  # type: ignore[assignment]
        return Outputs(logits, self.temperature, embeddings, scores if scorer else None)

    def start(self, images: ImageSet, batches: Sequence[np.ndarray]) -> None:
        """Reset the adapter, and let it survey these batches of rows, if there are any."""
        self.adapter.reset()
        if not batches:
            return
        if not self.adapter.head_only:
            self.adapter.survey(
                lambda: map(self.classifier.prepare, pixel_batches(images, batches))
            )
            return
        with plain_tensors():
            self.adapter.survey_features(
                lambda: map(self._placed, embed_batches(self.classifier, images, batches)),
            )

    @torch.no_grad()
    def step(self, x: Tensor, *, adapt: bool = True, features: bool = False) -> Outputs:
        """Answer one batch of normalised images, as the next of the adapter's stream."""
        if not adapt:
            return self.classify(self.classifier.features(x).float().cpu())
        if self.adapter.head_only:
            return self._step_head(self.classifier.features(x))
        z = self.classifier.features(x).float().cpu() if features else None
        return Outputs(self.adapter.predict(x).float().cpu(), self.temperature, z)

    def _step_head(self, z: Tensor) -> Outputs:
        with plain_tensors():
            logits = self.adapter.classify(self._placed(z))
        return Outputs(logits.float().cpu(), self.temperature, z.float().cpu())

    def _placed(self, z: Tensor) -> Tensor:
        return z.to(self.classifier.head.weight)

    @cached_property
    def novelty(self) -> Novelty | None:
        """What scores embeddings for novelty, unless the model remembers too few images."""
        return Novelty.of(self.classifier)

    @memory_errors("--batch-size")
    def embed(self, images: ImageSet, batch_size: int = BATCH_SIZE) -> Tensor:
        """Return the features of the model as it was trained."""
        return embed(self.classifier, images, batch_size=_checked(batch_size))

    def classify(self, features: Tensor) -> Outputs:
        """Return the answers that the model as it was trained gives to embeddings."""
        return Outputs(head_logits(self.classifier, features), self.temperature, features)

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

    def adapted_classifier(self) -> Classifier:
        """Return a classifier on the CPU that holds what the adapter has learnt.

        It shares only its frozen encoders with the original, since nothing changes those.
        """
        frozen = self.adapter.frozen()
        plain: dict[int, Any] = {
            id(weight): nn.Parameter(weight.detach().clone(), requires_grad=False)
            for weight in frozen.parameters()
        }
        for part in frozen.modules():
            if isinstance(part, FrozenEncoder):
                on_cpu = part.original.mean.is_cpu
                plain[id(part)] = part.original if on_cpu else copy.deepcopy(part.original)
        return copy.deepcopy(frozen, plain).cpu()


def split_stream(order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [order[at : at + batch_size] for at in range(0, len(order), _checked(batch_size))]


def _checked(batch_size: int) -> int:
    if batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {batch_size}.")
    return batch_size


def _sharing(classifier: Classifier) -> Classifier:
    """Return a copy of `classifier` whose weights below the head use the original's memory."""
    head = set(classifier.head.parameters())
    shared = {
        id(weight): SharedParameter(weight.detach(), requires_grad=False)
        for weight in classifier.parameters()
        if weight not in head
    }
    return copy.deepcopy(classifier, shared)
