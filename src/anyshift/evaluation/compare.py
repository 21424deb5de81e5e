"""Setting models or sites side by side on the same labelled images."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtr

from anyshift.core.errors import UserError, suggest
from anyshift.core.logs import each_message_once
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.evaluation.evaluate import read_target
from anyshift.evaluation.metrics import true_labels
from anyshift.model.model import Model, Run, open_model
from anyshift.model.predictor import open_predictor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paired:
    """Each model's figures on one part of the images, in the order of `Comparison.models`."""

    images: int
    accuracy: list[float]  # within a class, this is its recall
    gained: list[int]  # images that the model gets right and the first model gets wrong
    lost: list[int]  # and the other way round
    p_value: list[float]  # of McNemar's exact test against the first model, two-sided


@dataclass(frozen=True)
class Comparison(Tabular):
    """Models on the same images, paired by image. The table has a row for each part and model.

    Attributes
    ----------
    models
        Their names. Each is set against the first.
    overall
        The figures on all images.
    classes
        The figures on each class.
    domains
        The figures on each domain, if there are several.
    balanced_accuracy
        Each model's mean recall over the classes of the images.
    abstained
        How many images each model's rule leaves to a person. They are scored by their `guess`.
    """

    models: list[str]
    overall: Paired
    classes: dict[str, Paired]
    domains: dict[str, Paired]
    balanced_accuracy: list[float]
    abstained: list[int]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _rows(self) -> Iterator[dict[str, Any]]:
        tables = {"all": {"": self.overall}, "class": self.classes, "domain": self.domains}
        for kind, parts in tables.items():
            for name, part in parts.items():
                for at, model in enumerate(self.models):
                    figures = {key: x[at] for key, x in vars(part).items() if key != "images"}
                    yield {
                        "by": kind,
                        "name": name,
                        "model": model,
                        "images": part.images,
                    } | figures


def compare(
    *runs: Run,
    data: Any,
    site: str | Sequence[str] | None = None,
    map: ClassMap = None,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
    strict: bool = False,
) -> Comparison:
    """Score several models, or several sites, on the same labelled images.

    Parameters
    ----------
    *runs
        Models, or their folders. Of a single one, all sites are compared.
    data
        A labelled source, or a list of them, each of which is then a domain.
    site
        One or more sites, which are taken from every model that has them.
    map
        The model's class for each label that is named otherwise, as for `evaluate`.
    batch_size
        How many images pass through the network at once.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.

    Returns
    -------
    Comparison
        Each model's accuracy overall, by class and by domain, paired with the first's. Images
        that a model learnt from are left out, unless no others remain.

    Examples
    --------
    >>> result = anyshift.compare("model", "updated", data="field-test")
    >>> result.overall.accuracy, result.overall.p_value[1]
    ([0.62, 0.91], 2e-09)
    """
    sites = [site] if isinstance(site, str) else list(site or ())
    names, models = zip(*_contenders(runs, sites), strict=True)
    renaming = read_class_map(map)
    with each_message_once():
        sets = [read_target(model, data, renaming, strict) for model in models]
    # Models may decode differently, so that an image which one can read is lost to another.
    shared = reduce(np.intersect1d, (images.positions for images in sets))
    sets = [images.subset(np.isin(images.positions, shared)) for images in sets]
    if len({images.paths for images in sets}) > 1:
        raise UserError(
            f"{sets[0].name}: the models read different frames from it, so they cannot be paired. "
            "Give single images."
        )
    sets = _unseen(sets, models)
    truths = [true_labels(x, model.classes) for x, model in zip(sets, models, strict=True)]
    right, abstained = np.empty((len(models), len(sets[0])), bool), []
    for at, (model, images) in enumerate(zip(models, sets, strict=True)):
        answers = open_predictor(model, device=device).predict(images, None, batch_size)
        right[at] = answers.labels.numpy() == truths[at]
        abstained.append(int(answers.withheld.sum()))
    classes = _by(right, np.array(sets[0].classes)[sets[0].labels])
    balanced = np.mean([part.accuracy for part in classes.values()], axis=0).tolist()
    return Comparison(
        list(names), _paired(right), classes, _domains(right, sets[0]), balanced, abstained
    )


def _unseen(sets: list[ImageSet], models: Sequence[Model]) -> list[ImageSet]:
    """Leave out the images that any of the models learnt from, unless no others remain."""
    learnt = np.any([x.learnt.relates_to(own) for x, own in zip(models, sets, strict=True)], 0)
    if learnt.all() or not learnt.any():
        return sets
    log.info(
        f"{sets[0].name}: comparing on the {(~learnt).sum()} images that no model learnt from."
    )
    return [images.subset(~learnt) for images in sets]


def _contenders(runs: Sequence[Run], sites: Sequence[str]) -> list[tuple[str, Model]]:
    found, known, seen = [], set[str](), Counter[str]()
    for number, run in enumerate(runs, 1):
        model = open_model(run)
        title = f"model {number}" if isinstance(run, Model) else str(Path(run))
        known |= model.sites.keys()
        chosen = [name for name in sites if name in model.sites]
        for name in chosen or (list(model.sites) if len(runs) == 1 else [model.site]):
            text = name if len(runs) == 1 else f"{title} ({name})" if sites else title
            seen[text] += 1
            found.append(
                (text if seen[text] == 1 else f"{text} #{seen[text]}", model.at_site(name))
            )
    for name in sites:
        if name not in known:
            raise UserError(f"No model has the site '{name}'. {suggest(name, known)}")
    if len(found) < 2:
        raise UserError("Name at least two models, or one with several sites, to compare.")
    return found


def _domains(right: np.ndarray, images: ImageSet) -> dict[str, Paired]:
    domains = _by(right, images.columns["domain"]) if "domain" in images.columns else {}
    return domains if len(domains) > 1 else {}


def _by(right: np.ndarray, keys: np.ndarray) -> dict[str, Paired]:
    return {key: _paired(right[:, keys == key]) for key in dict.fromkeys(keys.tolist()) if key}


def _paired(right: np.ndarray) -> Paired:
    """Summarise `(models, images)` outcomes against the first row."""
    gained, lost = (right & ~right[0]).sum(1), (~right & right[0]).sum(1)
    p_value = np.minimum(2 * bdtr(np.minimum(gained, lost), gained + lost, 0.5), 1)
    figures = (x.tolist() for x in (right.mean(1), gained, lost, p_value))
    return Paired(right.shape[1], *figures)
