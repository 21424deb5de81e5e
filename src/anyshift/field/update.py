"""Mending a model with a few labelled field images."""

import dataclasses
import difflib
import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, match_classes, require_readable
from anyshift.data.class_map import MAP_ADVICE, ClassMap, read_class_map
from anyshift.data.names import format_list
from anyshift.evaluation.metrics import balanced_accuracy
from anyshift.field.refit import FieldSpace
from anyshift.field.samples import drawn_at_random, read_sheet
from anyshift.field.sites import site_to_write
from anyshift.heads.head import Head
from anyshift.heads.neighbours import unit
from anyshift.heads.temperature import fit_temperature
from anyshift.model.model import Model, Run, read_inputs, with_site
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt, Rows, image_ids
from anyshift.model.site import NotFinite, Site
from anyshift.training.run_folder import RunFolder

log = logging.getLogger(__name__)

TYPO_LIKENESS = 0.75
CAVEAT = (
    "These figures are cross-validated on the labels, and biased: {why}. For an honest figure, "
    "label a random sample: `anyshift estimate RUN2 IMAGES --sample FILE.csv`."
)


def update(
    run: Run,
    *images: Any,
    labels: str | PathLike[str],
    out: str | PathLike[str],
    site: str | None = None,
    map: ClassMap = None,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Model:
    """Fit a model's head to labelled field images, and save it as a new model for that field.

    The encoders stay as they are, and the source images are not needed. Cross-validation on the
    labels decides how much of the old head is kept, which may be all of it. An updated model can
    be updated again, and remembers the labels that it has had.

    Parameters
    ----------
    run, *images, seed, device, strict
        As for `predict`. The images are the field, whose own labels are ignored.
    labels
        A label file, such as the one that `label` writes. A name that the model lacks becomes a
        new class.
    out, overwrite
        The folder for the new model, and whether a model there may be replaced.
    site
        As for `adapt`.
    map
        As for `evaluate`.

    Returns
    -------
    Model
        `info["updates"][-1]` says what changed. The written site answers.

    Examples
    --------
    >>> model = anyshift.update("model", "field", labels="labels.csv", out="updated")
    >>> model.info["updates"][-1]["new_classes"]
    ['scratch']
    """
    folder, names = RunFolder(out), read_class_map(map)
    folder.refuse_input(run)
    model = site_to_write(run, site)
    field = read_inputs(model, images, strict)
    require_readable(field)
    sheet = read_sheet(labels, model, names, strict)
    with folder.claim(overwrite) as claim:
        model = updated_model(model, field, sheet, device)
        model.save(claim.folder.path)
    log.info(f"Saved the model in {folder.path}, with the site '{model.site}' updated")
    return model


def source_head(site: Site) -> np.ndarray:
    """Return the head as it was before any update, with its bias as the last column."""
    head = site.prior or site.head
    return torch.column_stack([head.weight, head.bias]).numpy()


def updated_model(model: Model, field: ImageSet, sheet: ImageSet, device: str) -> Model:
    """Return the model with its site's head fitted to the labels in `sheet`."""
    labelled, site = sheet.subset(sheet.labels >= 0), model.active_site
    classes, truth = _classes(labelled, model.classes)
    predictor = Predictor(model, device=device)
    features, new = (predictor.embed(images) for images in (field, labelled))
    if not (features.isfinite().all() and new.isfinite().all()):
        raise NotFinite("The model's features are not finite, so it cannot be updated.")
    rows = _remember(site.field.labelled, labelled, new, truth, site.answer(new).labels.numpy())
    z, truth, before = rows.features.numpy(), rows.labels.numpy(), rows.answers.numpy()

    space = FieldSpace(features.numpy(), source_head(site))
    fit = space.refit(z, truth, len(classes), _stand_ins(site.source, space))
    after = fit.held_out.argmax(1)
    # The model as it stands is a candidate too, and by far the simplest.
    gain = balanced_accuracy(after, truth) - balanced_accuracy(before, truth)
    unchanged = classes == model.classes and fit.unchanged_is_best and gain <= 0
    updated = site
    if unchanged:
        after = before
    else:
        matrix = torch.from_numpy(fit.head)
        head = Head(matrix[:, :-1], matrix[:, -1])
        head = head.scaled(1 / fit_temperature(torch.from_numpy(fit.held_out), rows.labels))
        updated = site.with_head(head, classes=classes, temperature=1.0)
    updated = dataclasses.replace(
        updated,
        field=dataclasses.replace(rows, answers=torch.from_numpy(after)),
        prior=site.prior or site.head,
        learnt=site.learnt | Learnt.of(labelled, among=field),
    )

    answers = (x.head(features).argmax(1).numpy() for x in (site, updated))
    record = {
        "decision": _decision(unchanged, fit.source_share, len(truth)),
        "head_changed": not unchanged,
        "source_share": 1.0 if unchanged else fit.source_share,
        "new_classes": list(classes[len(model.classes) :]),
        "labelled": len(truth),
        "labels": {classes[c]: int((truth == c).sum()) for c in np.unique(truth)},
        "images": len(field),
        "changed": int(np.not_equal(*answers).sum()),
        "before": _figures(before, truth, classes),
        "after": _figures(after, truth, classes),
        "caveat": CAVEAT.format(why=_bias(labelled)),
    }
    return with_site(model, updated.with_history(updates=(*site.history.updates, record)))


def _classes(labelled: ImageSet, known: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the model's classes with any new ones after them, and each image's place in those."""
    classes = list(known)
    used = [labelled.classes[label] for label in np.unique(labelled.labels)]
    for name in used:
        if match_classes([name], classes)[0] < 0:
            if close := difflib.get_close_matches(name, classes, 1, TYPO_LIKENESS):
                log.warning(
                    f"{labelled.name}: '{name}' becomes a new class. If it means '{close[0]}', "
                    "correct it, or say so with --map."
                )
            classes.append(name)
    if not (match_classes(used, known) >= 0).any():
        log.warning(
            f"{labelled.name}: none of its classes ({format_list(used, 8)}) is one of the model's "
            f"({format_list(known, 8)}), so all of them become new classes. {MAP_ADVICE}"
        )
    return tuple(classes), match_classes(labelled.classes, classes)[labelled.labels]


def _remember(
    old: Rows,
    labelled: ImageSet,
    features: torch.Tensor,
    truth: np.ndarray,
    answers: np.ndarray,
) -> Rows:
    """Return the remembered rows with these images added, each once. A newer label wins."""
    rows = {
        key: (z, label, answer)
        for key, z, label, answer in zip(
            old.ids.tolist(), old.features, old.labels.tolist(), old.answers.tolist(), strict=True
        )
    }
    given: dict[int, int] = {}
    for row, key in enumerate(image_ids(labelled).tolist()):
        if truth[first := given.setdefault(key, row)] != truth[row]:
            raise UserError(
                f"{labelled.name}: {Path(labelled.paths[first]).name} and "
                f"{Path(labelled.paths[row]).name} are the same picture under two labels. Keep one."
            )
        # The model has learnt from a remembered image, so its answer now would prove nothing.
        rows[key] = (
            features[row],
            int(truth[row]),
            rows[key][2] if key in rows else int(answers[row]),
        )
    z, labels, before = zip(*rows.values(), strict=True)
    ids = torch.tensor(list(rows))
    return Rows(torch.stack(z), torch.tensor(labels), ids, torch.tensor(before))


def _stand_ins(source: Rows, space: FieldSpace) -> np.ndarray:
    """Return where each source class lies from the centre: as at the source, or by the head."""
    offsets = unit(space.head[:, :-1]) * space.spread / 2
    if len(present := np.unique(source.labels)) > 1:
        features, labels = source.features.numpy(), source.labels.numpy()
        means = np.stack([features[labels == label].mean(0) for label in present])
        offsets[present] = means - means.mean(0)
    return offsets


def _figures(answers: np.ndarray, truth: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "accuracy": float(np.mean(answers == truth)),
        "balanced_accuracy": balanced_accuracy(answers, truth),
        "recall": {classes[c]: float(np.mean(answers[truth == c] == c)) for c in np.unique(truth)},
    }


def _decision(unchanged: bool, source_share: float, count: int) -> str:
    if unchanged:
        return f"Kept the answers as they were: nothing fitted to the {count} labels did better."
    return f"Fitted the last layer to {count} labels, and kept {source_share:.0%} of the source's."


def _bias(labelled: ImageSet) -> str:
    if drawn_at_random(labelled).all():
        return "the same labels chose the fit"
    return "the images were chosen for being hard or unusual, and the same labels chose the fit"
