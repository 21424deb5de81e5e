"""A trained model, which predicts and embeds with its network kept ready."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet, load_images
from anyshift.data.readers.memory import is_one_image, pandas_index
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.encoders.tensors import tensors_digest, weights_version
from anyshift.heads.neighbours import SourceNeighbours
from anyshift.heads.novelty import can_score_novelty
from anyshift.heads.rule import Rule, with_limits
from anyshift.model.model_card import model_card, write_model_card
from anyshift.model.predictor import Predictor
from anyshift.model.remote import model_folder
from anyshift.model.results import (
    Prediction,
    Predictions,
    answers_of,
    in_input_order,
    input_names,
)
from anyshift.model.storage import read_model, write_model

log = logging.getLogger(__name__)

AdapterSettings = Mapping[str, Any] | None


@dataclass(frozen=True)
class Model:
    """A trained classifier, with its class names and its preprocessing.

    `train`, `load` and `wrap` return one. Its methods keep the network ready on its device between
    calls, and may be called from several threads. No call adapts on behalf of a later one.

    Attributes
    ----------
    classifier
        The torch module, with `features(x)` and a linear `head`.
    classes
        The class names, in the order of the head's outputs.
    decoding
        How a picture becomes the network's input, such as its `size`.
    adapter
        The test-time adapter that is used unless another is asked for.
    info
        How the model was trained.
    temperature
        Probabilities are the softmax of the logits divided by this.
    rule
        When the model abstains, with its `guarantees` in words, if `calibrate` has set that.

    Examples
    --------
    >>> model = anyshift.load("model")
    >>> model.predict("field/0001.jpg")[0].label
    'cat'
    """

    classifier: Classifier = field(repr=False)
    classes: tuple[str, ...]
    decoding: Decoding
    adapter: str = "none"
    info: dict[str, Any] = field(default_factory=dict, repr=False)
    temperature: float = 1.0
    rule: Rule | None = None

    def predict(
        self,
        *images: Any,
        adapt: str | None = None,
        adapter_settings: AdapterSettings = None,
        batch_size: int = BATCH_SIZE,
        seed: int = 0,
        device: str = "auto",
        strict: bool = False,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
        details: bool = False,
    ) -> Predictions:
        """Label images.

        Parameters
        ----------
        *images, adapt, adapter_settings, batch_size, seed, device, strict
            As for `anyshift.predict`.
        min_confidence, max_novelty, details
            As for `anyshift.predict`.

        Returns
        -------
        Predictions
            A list with a `Prediction` for every input, in input order.

        Examples
        --------
        >>> frame["label"] = model.predict(frame.path).to_pandas().label
        """
        rule = abstaining_rule(self, adapt, min_confidence, max_novelty)
        with self._ready(images, adapt, adapter_settings, device) as predictor:
            inputs = read_inputs(self, images, strict)
            outputs = predictor.predict(inputs, None, batch_size, seed=seed, novelty=True)
            if decision := predictor.adapter.decision():
                log.info(decision)
        answers = answers_of(outputs, inputs.paths, self.classes, rule, details)
        rows = dict(zip(inputs.positions.tolist(), answers, strict=True))
        rows |= {s.position: Prediction(s.path, None, None, s.cause) for s in inputs.skipped}
        return Predictions(
            (rows[position] for position in sorted(rows)),
            may_abstain=rule is not None,
            detailed_classes=self.classes if details else (),
            index=pandas_index(images[0]) if len(images) == 1 else None,
        )

    def predict_proba(
        self,
        *images: Any,
        adapt: str | None = None,
        adapter_settings: AdapterSettings = None,
        batch_size: int = BATCH_SIZE,
        seed: int = 0,
        device: str = "auto",
        strict: bool = False,
    ) -> np.ndarray:
        """Return the calibrated probability of each class.

        Parameters
        ----------
        *images, adapt, adapter_settings, batch_size, seed, device, strict
            As for `anyshift.predict`.

        Returns
        -------
        numpy.ndarray
            `(inputs, classes)`, in the order of the inputs and of `classes`. An unreadable
            input's row is NaN.

        Examples
        --------
        >>> model.predict_proba(["a.jpg", "b.jpg"])[:, model.classes.index("cat")]
        array([0.97, 0.02], dtype=float32)
        """
        with self._ready(images, adapt, adapter_settings, device) as predictor:
            inputs = read_inputs(self, images, strict)
            outputs = predictor.predict(inputs, None, batch_size, seed=seed)
        return in_input_order(inputs, outputs.probabilities)

    def embed(
        self, *images: Any, batch_size: int = BATCH_SIZE, device: str = "auto", strict: bool = False
    ) -> np.ndarray:
        """Return the features that the model's head reads. No adapter is used.

        Parameters
        ----------
        *images, batch_size, device, strict
            As for `anyshift.predict`.

        Returns
        -------
        numpy.ndarray
            `(inputs, width)`, in input order. An unreadable input's row is NaN. `anyshift.embed`
            also gives each row's name.

        Examples
        --------
        >>> model.embed(["a.jpg", "b.jpg"]).shape
        (2, 768)
        """
        return named_embeddings(self, images, batch_size, device, strict)[1]

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model's files, with a model card, replacing those of any model in the folder.

        Parameters
        ----------
        folder
            The folder, which is made if need be. `anyshift.load` and every command open it.

        Examples
        --------
        >>> anyshift.wrap(network, classes=["cat", "dog"]).save("model")
        """
        fields = {name: getattr(self, name) for name in _CARD_FIELDS}
        write_model(path := Path(folder).expanduser(), self.classifier, **fields)
        about = self.classes, self.info, self.rule, self.fingerprint
        write_model_card(path, model_card(self.classifier, *about))

    @property
    def fingerprint(self) -> str:
        """A short hash of the weights and settings that decide the model's answers."""
        memory, reference = self.classifier.memory, self.classifier.reference
        tensors = self.classifier.state_dict(keep_vars=True) | {"memory": memory.features}
        tensors |= {"reference": reference.features} if reference else {}
        settings = [x and x.model_dump(mode="json") for x in (self.decoding, self.rule)]
        about = [tensors_digest(tensors), self.classes, self.adapter, float(self.temperature)]
        return hashlib.sha256(json.dumps(about + settings).encode()).hexdigest()[:16]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_idle"}

    @cached_property
    def _idle(self) -> dict[str, Predictor]:
        """The last predictor that was used, under all that it was built from."""
        return {}

    @contextmanager
    def _ready(
        self, images: Sequence[Any], adapt: str | None, settings: AdapterSettings, device: str
    ) -> Iterator[Predictor]:
        """Lend the kept predictor, or a new one if it does not fit or another thread has it."""
        # A lone picture in memory is typically a camera's frame, which would only fill the disk.
        cache = not (len(images) == 1 and is_one_image(images[0]))
        key = json.dumps(
            [adapt, settings, device, cache, weights_version(self.classifier)], default=str
        )
        predictor = self._idle.pop(key, None) or open_predictor(
            self, adapt, settings, device, cache
        )
        yield predictor
        self._idle.clear()
        self._idle[key] = predictor


_CARD_FIELDS = ("classes", "decoding", "adapter", "info", "temperature", "rule")

Run = Model | str | PathLike[str]


def load(run: str | PathLike[str], *, backbone: nn.Module | None = None) -> Model:
    """Open a saved model. This runs no code from its files, and a folder needs no connection.

    Parameters
    ----------
    run
        The model's folder, or `hf://OWNER/NAME[@REVISION]` for one on the Hugging Face Hub.
    backbone
        An instance of your own module, if the model was trained on one or wraps one.

    Returns
    -------
    Model
        The model, ready to predict.

    Examples
    --------
    >>> anyshift.load("model").classes
    ('cat', 'dog')
    """
    classifier, card = read_model(model_folder(run), backbone)
    return Model(classifier, **{name: getattr(card, name) for name in _CARD_FIELDS})


def open_model(run: Run) -> Model:
    return run if isinstance(run, Model) else load(run)


def open_predictor(
    model: Model,
    adapt: str | None = None,
    settings: AdapterSettings = None,
    device: str = "auto",
    cache: bool = True,
) -> Predictor:
    """Return a new predictor with the adapter that is asked for, or else the model's own."""
    name, options = adapt or model.adapter, {"temperature": model.temperature, "cache": cache}
    predictor = Predictor(model.classifier, name, settings, device, **options)  # type: ignore[arg-type]
    if not adapt or name != "none":
        log.info(f"Adapter: {name}" + ("" if adapt else " (this model's default)"))
    return predictor


def abstaining_rule(
    model: Model, adapt: str | None, min_confidence: float | None, max_novelty: float | None
) -> Rule | None:
    """Return the rule for a call with these options, and warn if they void its guarantee."""
    rule = with_limits(model.rule, min_confidence, max_novelty)
    if rule and rule.max_novelty < 1 and not can_score_novelty(model.classifier):
        raise UserError(
            "This model remembers too few images to tell how novel another is. Leave out "
            "--max-novelty, or give it some with `anyshift update`."
        )
    if model.rule and (rule != model.rule or adapt not in (None, model.adapter)):
        log.warning(
            "The model's guarantee was measured without this adapter or these limits, and may not "
            "hold with them."
        )
    return rule


def without_rule(model: Model) -> Model:
    """Return a model that is about to change, without the rule that would no longer hold."""
    if model.rule:
        log.warning("The new model has no guarantee. Run `anyshift calibrate` on it again.")
    info = {key: value for key, value in model.info.items() if key != "calibration"}
    return replace(model, rule=None, info=info)


def read_inputs(model: Model, images: Sequence[Any], strict: bool = False) -> ImageSet:
    """Read the `*images` of a call as one set, decoded as the model needs them."""
    if not images:
        raise UserError("Name at least one image, or a source of images.")
    source = images[0] if len(images) == 1 else list(images)
    return load_images(source, model.decoding, strict=strict, classes=model.classes)


def named_embeddings(
    model: Model, images: Sequence[Any], batch_size: int, device: str, strict: bool
) -> tuple[list[str], np.ndarray]:
    with model._ready(images, "none", None, device) as predictor:
        inputs = read_inputs(model, images, strict)
        features = predictor.embed(inputs, batch_size).numpy()
    return input_names(inputs), in_input_order(inputs, features)


def source_neighbours(model: Model) -> SourceNeighbours | None:
    """Return what measures distances from the model's source, unless it remembers too little."""
    reference = model.classifier.reference
    if reference is None or len(reference) < 2:
        return None
    return SourceNeighbours(reference.features.numpy())
