"""A trained model: encoders that are stored once, and a site for each place where it is used."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from anyshift.core.errors import UserError, suggest
from anyshift.data import Decoding, ImageSet, load_images
from anyshift.data.readers.memory import pandas_index
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.encoders.sharing import with_tensors
from anyshift.encoders.tensors import tensors_digest, weights_version
from anyshift.heads.head import Head
from anyshift.heads.rule import Rule, with_limits
from anyshift.model.foreign import protect_checkpoint
from anyshift.model.maps import MapFiles
from anyshift.model.model_card import model_card, write_model_card
from anyshift.model.predictor import NO_ADAPTER, AdapterSettings, Predictor, open_predictor
from anyshift.model.remote import model_folder
from anyshift.model.results import Prediction, Predictions, in_input_order, predictions_of
from anyshift.model.rows import Learnt, Rows
from anyshift.model.shares import Shares
from anyshift.model.site import SOURCE, Site
from anyshift.model.storage import read_model, write_model

log = logging.getLogger(__name__)

OTHER_SHAPE = 3  # times as elongated as the source's images, which no ordinary photograph is


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier, with its preprocessing and its sites.

    `train`, `load` and `wrap` return one. Unless an adapter is named, its answer for an image
    depends on that image alone. Its methods keep the network ready on its device between calls,
    and may be called from several threads.

    Attributes
    ----------
    decoding
        How a picture becomes the network's input, such as its `size`.
    sites
        The sites by name. The model as it was trained is the site `source`.
    site
        The name of the site that answers, which `classes`, `rule` and the like describe.
    adapter
        The test-time adapter of the training method's paper, such as `ttbn` for L2GP, or `none`.
        It is used only if you name it.

    Examples
    --------
    >>> model = anyshift.load("model")
    >>> model.predict("field/0001.jpg")[0].label
    'good'
    """

    network: Classifier = field(repr=False)  # as it was trained; all sites share its encoders
    decoding: Decoding
    sites: Mapping[str, Site] = field(repr=False)
    site: str = SOURCE
    adapter: str = NO_ADAPTER
    record: Mapping[str, Any] = field(default_factory=dict, repr=False)  # how it was trained
    trained_on: Learnt = field(default_factory=Learnt, repr=False)

    @property
    def active_site(self) -> Site:
        """The site that answers."""
        return self.sites[self.site]

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the head's outputs."""
        return self.active_site.classes

    @property
    def temperature(self) -> float:
        """Probabilities are the softmax of the logits divided by this."""
        return self.active_site.temperature

    @property
    def rule(self) -> Rule | None:
        """When the model abstains, with its `guarantees` in words, if `calibrate` has set that."""
        return self.active_site.rule

    @property
    def info(self) -> dict[str, Any]:
        """How the model was trained, and the scores and history of the site that answers."""
        return {**self.record, **self.active_site.history.to_dict()}

    @cached_property
    def classifier(self) -> Classifier:
        """The site's torch module, with `features(x)` and a linear `head`."""
        if self.site == SOURCE:
            return self.network
        return with_tensors(self.network, self.active_site.head.layer(), self.active_site.overrides)

    @property
    def learnt(self) -> Learnt:
        """The images whose labels the site has seen, in training or in an update."""
        return self.trained_on | self.active_site.learnt

    @property
    def fingerprint(self) -> str:
        """A short hash of the weights and settings that decide the site's answers."""
        site = self.active_site
        tensors = self.classifier.state_dict(keep_vars=True) | {"memory": site.field.features}
        tensors |= {"reference": site.source.features} if len(site.source) else {}
        tensors |= (
            {f"patches.{k}": x for k, x in vars(site.patches).items()} if site.patches else {}
        )
        settings = [x and x.model_dump(mode="json") for x in (self.decoding, site.rule)]
        about = [tensors_digest(tensors), site.classes, self.adapter, float(site.temperature)]
        return hashlib.sha256(json.dumps(about + settings).encode()).hexdigest()[:16]

    def at_site(self, site: str | None) -> "Model":
        """Return the same model with another site answering. Nothing is copied.

        Parameters
        ----------
        site
            One of `sites`. None leaves the site as it is.

        Returns
        -------
        Model
            Its `classes`, `rule`, `info` and answers are those of that site.

        Examples
        --------
        >>> anyshift.load("updated").at_site("source").site
        'source'
        """
        if site is None or site == self.site:
            return self
        if site not in self.sites:
            raise UserError(f"The model has no site '{site}'. {suggest(str(site), self.sites)}")
        return replace(self, site=site)

    def predict(
        self,
        *images: Any,
        site: str | None = None,
        adapt: str | None = None,
        shares: Shares = None,
        adapter_settings: AdapterSettings = None,
        batch_size: int = BATCH_SIZE,
        seed: int = 0,
        device: str = "auto",
        strict: bool = False,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
        details: bool = False,
        maps: str | PathLike[str] | None = None,
    ) -> Predictions:
        """Label images.

        Parameters
        ----------
        *images
            Any sources of images, as for `anyshift.predict`.
        site
            The site that answers. By default, it is the model's own `site`.
        adapt
            A test-time adapter, as for `anyshift.predict`.
        shares
            Each class's share of the images, as for `anyshift.predict`.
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
        min_confidence
            An answer is withheld below this calibrated confidence.
        max_novelty
            An answer is withheld above this novelty.
        details
            Whether to give each answer's details, as for `anyshift.predict`.
        maps
            A folder for heat maps, as for `anyshift.predict`.

        Returns
        -------
        Predictions
            A list with a `Prediction` for every input, in input order.

        Examples
        --------
        >>> model, frame = anyshift.load("model"), pd.DataFrame({"path": ["a.jpg", "b.jpg"]})
        >>> frame["label"] = model.predict(frame.path).to_pandas().label
        """
        adapter, limits = (adapt, shares, adapter_settings), (min_confidence, max_novelty)
        with self._ready(site, adapter, device, limits) as predictor:
            inputs = read_inputs(predictor.model, images, strict)
            files = None if maps is None else MapFiles(maps, inputs, images)
            with files.drawing(predictor) if files else nullcontext() as on_batch:
                answers = predictor.predict(
                    inputs, None, batch_size, seed=seed, novelty=details, on_batch=on_batch
                )
            if decision := predictor.adapter.decision():
                log.info(decision)
        classes = predictor.site.classes
        found = predictions_of(answers, inputs.paths, classes, details)
        if files:
            found = (replace(x, map=str(path)) for x, path in zip(found, files.paths, strict=True))
        rows = dict(zip(inputs.positions.tolist(), found, strict=True))
        rows |= {s.position: Prediction(s.path, None, None, s.cause) for s in inputs.skipped}
        return Predictions(
            (rows[position] for position in sorted(rows)),
            may_abstain=predictor.site.rule is not None,
            detailed_classes=classes if details else (),
            index=pandas_index(images[0]) if len(images) == 1 else None,
        )

    def predict_proba(
        self,
        *images: Any,
        site: str | None = None,
        adapt: str | None = None,
        shares: Shares = None,
        adapter_settings: AdapterSettings = None,
        batch_size: int = BATCH_SIZE,
        seed: int = 0,
        device: str = "auto",
        strict: bool = False,
    ) -> np.ndarray:
        """Return the calibrated probability of each class.

        Parameters
        ----------
        *images
            Any sources of images, as for `anyshift.predict`.
        site
            The site that answers. By default, it is the model's own `site`.
        adapt
            A test-time adapter, as for `anyshift.predict`.
        shares
            Each class's share of the images, as for `anyshift.predict`.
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

        Returns
        -------
        numpy.ndarray
            `(inputs, classes)`, in the order of the inputs and of `classes`. An unreadable
            input's row is NaN.

        Examples
        --------
        >>> model = anyshift.load("model")
        >>> model.predict_proba(["a.jpg", "b.jpg"])[:, model.classes.index("good")]
        array([0.97, 0.02], dtype=float32)
        """
        with self._ready(site, (adapt, shares, adapter_settings), device) as predictor:
            inputs = read_inputs(predictor.model, images, strict)
            answers = predictor.predict(inputs, None, batch_size, seed=seed)
        return in_input_order(inputs, answers.probabilities.numpy())

    def embed(
        self,
        *images: Any,
        site: str | None = None,
        batch_size: int = BATCH_SIZE,
        device: str = "auto",
        strict: bool = False,
    ) -> np.ndarray:
        """Return the features that the model's head reads. No adapter is used.

        Parameters
        ----------
        *images
            Any sources of images, as for `anyshift.predict`.
        site
            The site that answers. By default, it is the model's own `site`.
        batch_size
            How many images pass through the network at once.
        device
            `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        strict
            Whether an unreadable image is an error.

        Returns
        -------
        numpy.ndarray
            `(inputs, width)`, in input order. An unreadable input's row is NaN. `anyshift.embed`
            also gives each row's name.

        Examples
        --------
        >>> anyshift.load("model").embed(["a.jpg", "b.jpg"]).shape
        (2, 768)
        """
        return self._embed(images, site, batch_size, device, strict)[1]

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model's files, with a model card, replacing those of any model in the folder.

        Parameters
        ----------
        folder
            The folder, which is made if need be. `anyshift.load` and every command open it.

        Examples
        --------
        >>> anyshift.load("updated", site="source").save("copy")
        """
        protect_checkpoint(path := Path(folder).expanduser())
        write_model(path, self)
        write_model_card(path, model_card(self))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_idle"}

    @cached_property
    def _idle(self) -> dict[str, Predictor]:
        """The cached predictor, keyed by its site, adapter, limits, device and weights."""
        return {}

    @contextmanager
    def _ready(
        self,
        site: str | None,
        adapter: tuple[str | None, Shares, AdapterSettings],
        device: str,
        limits: tuple[float | None, float | None] = (None, None),
    ) -> Iterator[Predictor]:
        """Lend the cached predictor, or a new one if it does not fit or another thread has it."""
        versions = weights_version(self.network), weights_version(self.classifier.head)
        key = json.dumps([site, adapter, limits, device, versions], default=str)
        predictor = self._idle.pop(key, None) or open_predictor(
            limited(self.at_site(site), *limits), *adapter, device
        )
        yield predictor
        self._idle.clear()
        self._idle[key] = predictor

    def _embed(
        self, images: Sequence[Any], site: str | None, batch_size: int, device: str, strict: bool
    ) -> tuple[ImageSet, np.ndarray]:
        with self._ready(site, (None, None, None), device) as predictor:
            inputs = read_inputs(predictor.model, images, strict)
            return inputs, in_input_order(inputs, predictor.embed(inputs, batch_size).numpy())


Run = Model | str | PathLike[str]


def load(
    run: str | PathLike[str], *, site: str | None = None, backbone: nn.Module | None = None
) -> Model:
    """Open a saved model. This runs no code from its files, and a folder needs no connection.

    Parameters
    ----------
    run
        The model's folder, or `hf://OWNER/NAME[@REVISION]` for one on the Hugging Face Hub.
    site
        The site that is to answer. By default, it is the one that was written last.
    backbone
        An instance of your own module, if the model was trained on one or wraps one.

    Returns
    -------
    Model
        The model, ready to predict.

    Examples
    --------
    >>> anyshift.load("model").classes
    ('dent', 'good', 'scratch')
    """
    return Model(**read_model(model_folder(run), backbone)).at_site(site)


def open_model(run: Run, site: str | None = None) -> Model:
    return (run if isinstance(run, Model) else load(run)).at_site(site)


def new_model(
    classifier: Classifier, classes: Sequence[str], decoding: Decoding, **fields: Any
) -> Model:
    """Return the model of a classifier that has just been trained, with the site `source` alone."""
    nothing = Rows.empty(classifier.head.in_features)
    site = Site(tuple(classes), Head.of(classifier.head), nothing, nothing)
    return Model(classifier, decoding, {SOURCE: site}, **fields)


def with_site(model: Model, site: Site, name: str | None = None) -> Model:
    """Return the model with `site` answering under `name`, or else in place of the present one."""
    name = name or model.site
    return replace(model, sites={**model.sites, name: site}, site=name)


def limited(model: Model, min_confidence: float | None, max_novelty: float | None) -> Model:
    """Return the model with its rule tightened by the limits that a user gave."""
    site, rule = model.active_site, with_limits(model.rule, min_confidence, max_novelty)
    if rule == site.rule:
        return model
    if rule and rule.max_novelty < 1 and site.novelty is None:
        raise UserError(
            "This model remembers too few images to tell how novel another is. Leave out "
            "--max-novelty, or give it some with `anyshift update`."
        )
    if site.rule and rule and rule.guarantees != site.rule.guarantees:
        log.warning(
            "The guarantee on the error was proven without these limits, and does not apply with "
            "them. To keep it, leave them out, or calibrate with a smaller --max-error."
            + " The guarantee on the recall still holds."
            * bool(rule.guarantees)
        )
    return with_site(model, replace(site, rule=rule))


def read_inputs(model: Model, images: Sequence[Any], strict: bool = False) -> ImageSet:
    """Read the `*images` of a call as one set, decoded as the model needs them."""
    if not images:
        raise UserError("Name at least one image, or a source of images.")
    source = images[0] if len(images) == 1 else list(images)
    inputs = load_images(source, model.decoding, strict=strict, classes=model.classes)
    warn_of_other_shapes(model, inputs)
    return inputs


def warn_of_other_shapes(model: Model, images: ImageSet) -> None:
    """Say which images a whole-image model would squash quite unlike those that it learnt from."""
    learnt = model.record.get("data", {}).get("image_size")
    if not learnt or model.decoding.tile or model.decoding.region:
        return
    widths, heights = images.records["width"], images.records["height"]
    ratios = np.maximum(widths, heights) / np.minimum(widths, heights) / (max(learnt) / min(learnt))
    if len(odd := np.flatnonzero(np.maximum(ratios, 1 / ratios) > OTHER_SHAPE)):
        log.warning(
            f"{len(odd)} of {len(images)} images have quite another shape than the model's source, "
            f"such as {images.paths[odd[0]]} ({widths[odd[0]]} x {heights[odd[0]]} px against "
            f"{learnt[0]} x {learnt[1]}). Each is squashed into one square, so do not trust their "
            "answers. Cut them to the source's shape, or train on images like them."
        )
