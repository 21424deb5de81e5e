"""Mending a model with a few labelled field images."""

import dataclasses
import difflib
import logging
from collections.abc import Iterable, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, concatenate, match_classes, require_readable
from anyshift.data.class_map import MAP_ADVICE, ClassMap, read_class_map
from anyshift.data.marks import marks_of, with_marks
from anyshift.data.names import format_list
from anyshift.evaluation.metrics import balanced_accuracy, class_report
from anyshift.field.patches import refit_patches, with_first_defect
from anyshift.field.refit import Examples, FieldSpace, Refit
from anyshift.field.samples import drawn_at_random, groups_of, read_sheet, require_labels
from anyshift.field.sites import site_to_write
from anyshift.field.typos import without_typos
from anyshift.model.model import Model, Run, read_inputs, with_site
from anyshift.model.predictor import Predictor
from anyshift.model.rows import UNLABELLED, Learnt, Rows, image_ids
from anyshift.model.site import NotFinite, Site
from anyshift.model.tiled import FALSE_ALARMS, placeholder
from anyshift.training.run_folder import RunFolder

log = logging.getLogger(__name__)

LabelSource = str | PathLike[str]

TYPO_LIKENESS = 0.75
NO_LIMIT = 1  # as `max_false_alarms`, this drops the site's limit
FEWEST_TO_JUDGE = 10  # labels of a class; even if all ten are found, its recall may be 74%
FEWEST_GROUPS = 5  # with fewer, a fit that lacks a whole group is too unlike the one that is saved
CAVEAT = (
    "These figures are cross-validated on the labels, and biased: {why}. For an honest figure, "
    "label a random sample: `anyshift estimate RUN2 IMAGES --sample FILE.csv`."
)


def update(
    run: Run,
    *images: Any,
    labels: LabelSource | Sequence[LabelSource],
    out: str | PathLike[str],
    site: str | None = None,
    marks: str | PathLike[str] | None = None,
    max_false_alarms: float | None = None,
    map: ClassMap = None,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Model:
    """Fit a model's head to labelled field images, and save it as a new model for that field.

    The encoders stay as they are, and the source images are not needed. The head is fitted to the
    labels and to the source rows that the model remembers, so a class with few labels keeps what
    the source taught. An updated model can be updated again. It remembers its labels, and forgets
    those that have since been corrected or cleared, with any new class that has no label left.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        The field, as for `predict`. Any labels that its images carry are ignored.
    seed
        The fit draws nothing at random, so every seed gives the same model.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    labels
        A label file, such as the one that `label` writes, or a folder of class folders, or a list
        of these. Images from outside the field, such as known defects, teach their class and leave
        the field's class shares alone. A name that the model lacks becomes a new class,
        unless it is a rare near miss of a class. A `map` of that name to itself keeps it.
    out
        The folder for the new model.
    overwrite
        Whether a model in `out` may be replaced.
    site
        As for `adapt`.
    marks
        For a model with a patch head, a file that says where the labelled images' defects are. A
        label file may hold such marks itself.
    max_false_alarms
        The share of the field's commonest class that may get another answer, such as 0.02. The
        site keeps it for later updates, until one gives 1. Without a limit, missing a class and
        raising a false alarm count alike.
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
    if max_false_alarms != NO_LIMIT:
        check_false_alarms(max_false_alarms)
    if not (sources := [labels] if isinstance(labels, str | PathLike) else list(labels)):
        raise UserError("Name at least one label file, or a folder of class folders.")
    folder, names = RunFolder(out), read_class_map(map)
    folder.refuse_input(run)
    model = site_to_write(run, site)
    field = read_inputs(model, images, strict)
    require_readable(field)
    sheets = [read_sheet(source, model, names, field, strict) for source in sources]
    sheet = concatenate(_rows_that_count(sheet, model.active_site) for sheet in sheets)
    require_labels(sheet)
    if marks is not None:
        if model.active_site.patches is None:
            raise UserError(
                "--marks teaches a patch head, and this model has none. Train it with --marks or "
                "--tile, or leave the marks out."
            )
        sheet = with_marks(sheet, marks)
    elif model.active_site.patches is None and any(len(x) for x in marks_of(sheet)):
        log.warning(f"{sheet.name}: its marks are not used, since this model has no patch head.")
    with folder.claim(overwrite) as claim:
        predictor, files = Predictor(model, device=device), [Path(x.name).name for x in sheets]
        folders = [name for x in sheets if Path(x.name).is_dir() for name in x.classes]
        sheet = without_typos(sheet, model.classes, [*names.values(), *folders])
        model = updated_model(predictor, field, sheet, max_false_alarms, files)
        model.save(claim.folder.path)
    log.info(f"Saved the model in {folder.path}, with the site '{model.site}' updated")
    return model


def check_false_alarms(share: Any) -> None:
    if share is not None and not (isinstance(share, Real) and 0 < float(share) < 1):
        raise UserError(
            f"--max-false-alarms is a share between 0 and 1, such as 0.02, not {share}."
        )


def field_space(site: Site, features: np.ndarray) -> FieldSpace:
    """Return a field's features with what the site knew before its first update."""
    source = Examples(site.source.features.numpy(), site.source.labels.numpy())
    return FieldSpace(features, site.prior or site.head, source)


def rows_in_field(ids: Iterable[int], field: ImageSet) -> np.ndarray:
    """Return the field's row for each image id, or -1 for an image from elsewhere."""
    rows = {key: row for row, key in enumerate(image_ids(field).tolist())}
    return np.array([rows.get(key, -1) for key in ids], np.int64)


def updated_model(
    predictor: Predictor,
    field: ImageSet,
    sheet: ImageSet,
    max_false_alarms: float | None = None,
    files: Sequence[str] = (),
) -> Model:
    """Return the predictor's model, with its site's head fitted to the labels in `sheet`.

    An image that `sheet` lists without a label is forgotten. The history records `files`.
    """
    model, site, labelled = predictor.model, predictor.site, sheet.subset(sheet.labels >= 0)
    steps = site.history.updates or [model.record.get("one_class", {})]
    earlier = steps[-1].get("max_false_alarms")
    max_false_alarms = None if max_false_alarms == NO_LIMIT else max_false_alarms or earlier
    classes, truth = _classes(labelled, model.classes)
    features, new = (predictor.embed(images) for images in (field, labelled))
    if not (features.isfinite().all() and new.isfinite().all()):
        raise NotFinite("The model's features are not finite, so it cannot be updated.")
    old = site.field.labelled
    cleared = np.setdiff1d(image_ids(sheet), image_ids(labelled))
    kept = old[~np.isin(old.ids.numpy(), cleared)]
    rows = _remember(kept, labelled, new, truth, site.answer(new).labels.numpy())
    forgotten = len(old) - int((rows.labels[: len(kept)] == kept.labels).sum())
    rows, classes = _without_unused_classes(rows, classes, site)
    if other := placeholder(model):
        rows, classes = with_first_defect(rows, classes, other)
        if not rows.labels.any():  # nothing but the stated rate can place the threshold
            max_false_alarms = max_false_alarms or FALSE_ALARMS
    dropped = [name for name in site.classes if name not in classes]
    truth, before = rows.labels.numpy(), rows.answers.numpy()
    places = rows_in_field(rows.ids.tolist(), field)
    groups = _groups(rows, concatenate([labelled, field.subset(places[places >= 0])]))
    whole_groups = len(np.unique(groups)) >= min(FEWEST_GROUPS, len(groups))
    was, refitted = np.take(site.classes, site.head(features).argmax(1).numpy()), site
    if site.patches:
        apart = groups if whole_groups else np.arange(len(groups))
        refitted, rows, features = refit_patches(predictor, rows, classes, apart, labelled, field)
    fit = field_space(site, features.numpy()).refit(
        Examples(rows.features.numpy(), truth),
        places,
        len(classes),
        groups if whole_groups else None,
        max_false_alarms,
    )

    counts = np.bincount(truth, minlength=len(classes))
    agrees = bool(counts.all() and (before == truth).all())
    # A patch head learns where to look even from images that it answered rightly.
    limited = max_false_alarms or earlier  # a limit that is dropped moves the threshold too
    unchanged = agrees and not limited and not (forgotten or dropped or site.patches)
    updated, after = site, before
    if not unchanged:
        updated = refitted.with_head(fit.head, classes=classes, temperature=1.0)
        after = fit.held_out.argmax(1)
    updated = dataclasses.replace(
        updated,
        field=dataclasses.replace(rows, answers=torch.from_numpy(after)),
        prior=site.prior or site.head,
        learnt=site.learnt | Learnt.of(labelled, among=field),
    )

    now = np.take(updated.classes, updated.head(features).argmax(1).numpy())
    # The labels were not drawn at random, so the field's classes are taken from the estimate.
    estimated = np.repeat(np.arange(len(classes)), np.round(fit.point.counts).astype(int))
    record = {
        "by_class": class_report(classes, truth, after, estimated, groups=groups).to_dict(),
        "too_few_labels": [classes[c] for c in np.flatnonzero(counts < FEWEST_TO_JUDGE)],
        "false_alarms": None if unchanged else fit.point.false_alarms,
        "max_false_alarms": max_false_alarms,
        "decision": _decision(unchanged, len(truth), classes[fit.point.common], max_false_alarms),
        "head_changed": not unchanged,
        "source_share": 1.0 if unchanged else fit.source_share,
        "new_classes": [name for name in classes if name not in site.classes],
        "dropped_classes": dropped,
        "forgotten": forgotten,
        "files": list(files),
        "labelled": len(truth),
        "labels": {classes[c]: int(counts[c]) for c in np.flatnonzero(counts)},
        "images": len(field),
        "changed": int((was != now).sum()),
        "before": _figures(before, truth, classes),
        "after": _figures(after, truth, classes),
        "caveat": CAVEAT.format(why=_bias(labelled, whole_groups)),
    }
    _warn(record, fit)
    if (places < 0).all() and not counts.all():
        log.warning(
            "No labelled image is in the field, and some classes have no label, so the field's "
            "classes are a guess. Label some of it with `anyshift label`, and add that file."
        )
    return with_site(model, updated.with_history(updates=(*site.history.updates, record)))


def _rows_that_count(sheet: ImageSet, site: Site) -> ImageSet:
    """Keep a file's blank rows only if the site has learnt from it, since they are then cleared.

    Such a file is known by its name, or by a remembered image that it still labels.
    """
    name, labelled = Path(sheet.name).name, sheet.subset(sheet.labels >= 0)
    named = any(name in step.get("files", ()) for step in site.history.updates)
    if named or np.isin(image_ids(labelled), site.field.labelled.ids.numpy()).any():
        return sheet
    require_labels(sheet)
    return labelled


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


def _without_unused_classes(
    rows: Rows, classes: Sequence[str], site: Site
) -> tuple[Rows, tuple[str, ...]]:
    """Drop each class that an update added and that has no label left, and renumber the rest."""
    trained = torch.arange(len((site.prior or site.head).bias))
    kept = torch.cat([trained, rows.labels]).unique()
    numbers = torch.full((len(classes) + 1,), UNLABELLED)  # the last stands for no answer
    numbers[kept] = torch.arange(len(kept))
    rows = dataclasses.replace(rows, labels=numbers[rows.labels], answers=numbers[rows.answers])
    return rows, tuple(classes[label] for label in kept.tolist())


def _groups(rows: Rows, images: ImageSet) -> np.ndarray:
    """Number the groups of related rows. A row that is not among `images` is a group of its own."""
    known = dict(zip(image_ids(images).tolist(), groups_of(images).tolist(), strict=True))
    return np.array([known.get(key, -1 - row) for row, key in enumerate(rows.ids.tolist())])


def _warn(record: dict[str, Any], fit: Refit) -> None:
    """Say where the labels or the field are too few."""
    if few := [f"'{x}' ({record['labels'].get(x, 0)})" for x in record["too_few_labels"]]:
        log.warning(
            f"Too few labels to judge {format_list(few, 8)}. Label more with `anyshift label`, or "
            "add a folder of known images of such a class with another --labels."
        )
    limit, common = record["max_false_alarms"], fit.point.counts.max()
    if limit and limit * (common + 1) < 1:
        log.warning(
            f"The field has about {common:.0f} images of its commonest class, so the threshold for "
            f"--max-false-alarms {limit:g} is extrapolated. Give at least {1 / limit:.0f}."
        )


def _figures(answers: np.ndarray, truth: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "accuracy": float(np.mean(answers == truth)),
        "balanced_accuracy": balanced_accuracy(answers, truth),
        "recall": {classes[c]: float(np.mean(answers[truth == c] == c)) for c in np.unique(truth)},
    }


def _decision(unchanged: bool, count: int, common: str, max_false_alarms: float | None) -> str:
    if unchanged:
        return f"Kept the answers as they were, since they agree with all {count} labels."
    aim = "a miss and a false alarm count alike"
    if max_false_alarms:
        aim = f"about {100 * max_false_alarms:g}% of '{common}' get another answer"
    return f"Fitted the last layer to {count} labels, so that {aim}."


def _bias(labelled: ImageSet, whole_groups: bool) -> str:
    reasons = {
        "the images were chosen for being hard or unusual": not drawn_at_random(labelled).all(),
        "their groups are too few to hold any out whole": not whole_groups,
        "the same labels chose the fit": True,
    }
    return ", and ".join(reason for reason, holds in reasons.items() if holds)
