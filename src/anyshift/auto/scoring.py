"""Making the default model of a fitted head, with the scores that were measured of it."""

import dataclasses
import logging
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from anyshift.auto.constants import PLANNER
from anyshift.auto.encoders import describe
from anyshift.auto.frozen import Fit
from anyshift.auto.request import Request
from anyshift.data import ImageSet
from anyshift.data.names import format_list
from anyshift.data.sampling import random_order, subsample
from anyshift.encoders.architectures.concatenated import Concatenated
from anyshift.encoders.architectures.probe import Probe
from anyshift.evaluation.metrics import summarise
from anyshift.heads.fitting import out_of_fold
from anyshift.heads.head import Head
from anyshift.heads.temperature import fit_temperature
from anyshift.model.history import History, Score
from anyshift.model.model import Model, new_model, with_site
from anyshift.model.predictor import Predictor
from anyshift.model.rows import MOST_SOURCE_ROWS, Learnt, Rows
from anyshift.training.diagnosis import like_guessing, too_coarse
from anyshift.training.source import TrainingData

log = logging.getLogger(__name__)


def scored_model(fit: Fit, images: ImageSet, validation: ImageSet, device: torch.device) -> Model:
    """Return the model of a fit to `images`, calibrated and scored on images that it did not see.

    Those are the `validation` images if there are any, and else the folds of cross-validation.
    """
    head, logits, labels = fit.solve(fit.features, fit.labels), fit.held_out, fit.labels
    model, one_class = _new_model(fit, images), not labels.any()
    if len(validation) and not one_class:
        logits = head(Predictor(model, device=device).embed(validation))
        labels = torch.tensor(validation.labels)
    scale, history = 1.0, History()
    if not one_class:  # good parts alone can neither calibrate nor score a model
        scale = 1 / fit_temperature(logits, labels)
        history = History(
            validation=_score(logits * scale, labels, held_out=bool(len(validation))),
            left_out={} if fit.tiles else _left_out(fit, images, scale),
        )
    model.network.head.load_state_dict(vars(head.scaled(scale)))
    rows = subsample(random_order(len(images), "reference"), MOST_SOURCE_ROWS)
    site = dataclasses.replace(
        model.active_site,
        head=Head.of(model.network.head),
        source=Rows.of(images, fit.features, fit.labels)[rows],
        source_logits=None if one_class else fit.held_out[rows] * scale,
        history=history,
    )
    return with_site(model, site)


def _new_model(fit: Fit, images: ImageSet) -> Model:
    """Return a model with the fit's features, whose linear head is still to be set."""
    classes, (first, *others), learnt = images.classes, fit.encoders, Learnt.of(images)
    if tiles := fit.tiles:
        decoding = images.decoding.model_copy(update={"tile": tiles.span})
        model = new_model(tiles.classifier.eval(), classes, decoding, trained_on=learnt)
        site = dataclasses.replace(
            model.active_site, patches=tiles.patches, remembered_patches=tiles.remembered
        )
        return with_site(model, site)
    with torch.random.fork_rng(devices=[]):
        count = len(classes)
        network = Concatenated(first, count, others, fit.gains) if others else Probe(first, count)
    return new_model(network.eval(), classes, images.decoding, trained_on=learnt)


def _left_out(fit: Fit, images: ImageSet, scale: float) -> dict[str, Score]:
    """Score each domain of the source with a head that was fitted to the others."""
    domains = images.columns.get("domain", np.full(len(images), ""))
    names, numbers = np.unique(domains, return_inverse=True)
    if len(names[names != ""]) < 2:
        return {}
    folds = torch.from_numpy(numbers % PLANNER.domain_folds)
    logits = scale * out_of_fold(fit.features, fit.labels, len(images.classes), fit.solve, folds)
    return {
        name: _score(logits[domains == name], fit.labels[domains == name], held_out=True)
        for name in names[names != ""].tolist()
    }


def _score(logits: Tensor, labels: Tensor, *, held_out: bool) -> Score:
    figures = summarise(logits, labels.numpy())
    return Score(
        basis="held-out" if held_out else "cross-validation", images=len(labels), **figures
    )


def say_scores(request: Request, source: TrainingData, found: Fit, model: Model) -> None:
    """Tell the user what the model learnt from, and how well it does."""
    history, count = model.active_site.history, len(found.labels)
    if source.sample and count == source.sample.limit < source.available:
        more = "To use more, add --method auto --set limit=N."
        request.say(f"Used {count} of {source.available} source images. {more}")
    if (score := history.validation) is None:
        return _say_one_class(request, model, count)
    basis = f"of {score.images} held-out images " if score.basis == "held-out" else ""
    request.say(
        f"A head on {describe(found.encoders)}, fitted to {count} images, gets "
        f"{score.balanced_accuracy:.0%} {basis}right{'' if basis else ' in cross-validation'}."
    )
    size, decoding = source.images(model.decoding.size).typical_size, model.decoding
    if like_guessing(found.accuracy, len(found.labels.unique()), count):
        advice = too_coarse(size, decoding) or "Check that the labels fit the images."
        log.warning(f"That is no better than guessing. {advice}")
    if scores := {name: x.balanced_accuracy for name, x in history.left_out.items()}:
        each = format_list((f"{name} {x:.0%}" for name, x in scores.items()), 12)
        request.say(
            f"With each domain left out of the fit, it gets {fmean(scores.values()):.0%} of that "
            f"domain right on average ({each}). That is the forecast for a new site."
        )


def _say_one_class(request: Request, model: Model, count: int) -> None:
    (good, other), rate = model.classes, request.max_false_alarms
    request.say(
        f"All {count} images are '{good}', so the model answers '{other}' where a patch is unlike "
        f"all of theirs. It flags about {100 * rate:g}% of new good parts from the same place."
    )
    if rate * (count + 1) < 1:
        request.say(f"That rate is extrapolated. To measure it, give {1 / rate:.0f} images.")
