"""Saving a model with a rule that carries a guarantee."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshift.core.errors import UserError, suggest
from anyshift.data import ImageSet, concatenate, match_classes, require_readable
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.data.manifest import to_record
from anyshift.evaluation.metrics import LEVEL, class_report
from anyshift.field.guarantees import Field, fit_rule
from anyshift.field.labels import Labels, read_labels
from anyshift.field.samples import learnt_images
from anyshift.field.sites import site_to_write
from anyshift.heads.rule import guarantees_in_words
from anyshift.model.model import Model, Run, read_inputs, with_site
from anyshift.model.predictor import Predictor
from anyshift.model.site import Answers
from anyshift.training.run_folder import RunFolder

log = logging.getLogger(__name__)

DEFAULT_MAX_ERROR = 0.05


def calibrate(
    run: Run,
    *images: Any,
    labels: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str],
    site: str | None = None,
    max_error: float | None = None,
    min_recall: Mapping[str, float] | None = None,
    map: ClassMap = None,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Model:
    """Save the model with a rule that keeps a guarantee on images like these.

    Each guarantee holds for at least nine in ten random samples. It is proven in float32, in
    which the site then answers on every device and in ONNX.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        The field that the sample was drawn from, as for `predict`.
    seed
        The seed of the order in which the images are scored.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    labels
        The random sample that `estimate` or `label(random=True)` wrote, with its labels filled in.
        In a list, it may be joined by images that were collected by class, as from a scrap bin: a
        folder of class folders, or a label file. Those count for their class's recall alone.
    out
        The folder for the new model.
    overwrite
        Whether a model in `out` may be replaced.
    site
        As for `adapt`.
    max_error
        The largest share of errors among the answered images. An image of a class that the model
        lacks is an error. Without `min_recall`, the default is 0.05, and a limit is refused if
        always answering the commonest class might meet it.
    min_recall
        For some classes, the least share of their images that gets that label or goes to a person.
    map
        As for `evaluate`.

    Returns
    -------
    Model
        Its `rule` applies wherever it predicts. `info["calibration"]` has the figures, among them
        the rule's cost in `false_alarms` and `abstained_share`.

    Examples
    --------
    >>> model = anyshift.calibrate("updated", "field", labels="sample.csv", out="safe")
    >>> model.info["calibration"]["abstained_share"]
    0.12
    """
    if max_error is None and not min_recall:
        max_error = DEFAULT_MAX_ERROR
    for share in (max_error, *(min_recall or {}).values()):
        if share is not None and not 1e-6 <= share <= 1 - 1e-6:
            raise UserError(
                f"An error or a recall lies between 0 and 1, as 0.05 does, not {share}."
            )
    folder, names = RunFolder(out), read_class_map(map)
    folder.refuse_input(run)
    model = site_to_write(run, site, changes_head=False)
    recalls = _by_class(min_recall or {}, model.classes)
    inputs = read_inputs(model, images, strict)
    require_readable(inputs)
    if not (sources := [labels] if isinstance(labels, str | PathLike) else labels):
        raise UserError("Name the labelled random sample in `labels`.")
    model = calibrated_model(
        model, inputs, sources, max_error, recalls, names, seed, device, strict
    )
    with folder.claim(overwrite) as claim:
        model.save(claim.folder.path)
    log.info(f"Saved the model in {folder.path}, with the rule in its site '{model.site}'")
    return model


def calibrated_model(
    model: Model,
    inputs: ImageSet,
    sources: Sequence[str | PathLike[str]],
    max_error: float | None,
    recalls: Mapping[str, float],
    names: Mapping[str, str],
    seed: int = 0,
    device: str | torch.device = "auto",
    strict: bool = False,
) -> Model:
    """Return the model with a proven rule in the site that answers, which must have none yet."""
    model = with_site(model, dataclasses.replace(model.active_site, float32=True))
    learnt = learnt_images(model)
    field, collected, known, pool = read_labels(sources, inputs, model, names, learnt, strict)
    both = concatenate([field, collected]) if len(collected) else field
    plain = Predictor(model, device=device).predict(both, seed=seed)
    outputs = Field(model.classes, plain.probabilities.numpy(), known, pool)
    rule = fit_rule(outputs, max_error, recalls)
    rule = rule.model_copy(update={"guarantees": guarantees_in_words(max_error, recalls)})
    ruled = dataclasses.replace(model.active_site, rule=rule)
    answers = ruled.answer(None, plain.logits)
    withheld, changed = answers.withheld, (answers.labels != plain.labels) & ~answers.withheld
    record = {
        "level": LEVEL,
        "max_error": max_error,
        "min_recall": recalls,
        "labelled": known.labelled,
        "collected": len(collected),
        **_misses_and_false_alarms(model.classes, known, answers),
        "images": len(field),
        "abstained": int(withheld[: len(field)].sum()),
        "abstained_share": int(withheld[: len(field)].sum()) / len(field),
        "relabelled": int(changed[: len(field)].sum()),
        "rule": rule.model_dump(mode="json"),
        # With these, `distill` proves the same guarantee for a student.
        "files": [to_record(Path(x).expanduser() if isinstance(x, str) else x) for x in sources],
        "map": dict(names),
    }
    return with_site(model, ruled.with_history(calibration=record))


def _by_class(recalls: Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    """Return `recalls` under the model's own spelling of each class."""
    found = {}
    for name, recall in recalls.items():
        if (index := match_classes([str(name)], classes)[0]) < 0:
            raise UserError(f"The model has no class '{name}'. {suggest(str(name), classes)}")
        found[classes[index]] = float(recall)
    return found


def _misses_and_false_alarms(
    classes: Sequence[str], known: Labels, answers: Answers
) -> dict[str, Any]:
    """Measure the rule on the labels. Only the random sample speaks for the commonest class."""
    known = known[known.drawn | (known.truth != known.commonest)]
    given, withheld = (np.asarray(x)[known.rows] for x in (answers.labels, answers.withheld))
    sample = known.truth[known.drawn]
    report = class_report(
        classes, known.truth, given, sample, groups=known.groups, withheld=withheld
    )
    passed = report.recall[report.commonest]
    false_alarms = {
        "class": report.commonest,
        "images": passed.images,
        "rejected": passed.images - passed.found,
        "share": (passed.images - passed.found) / passed.images,
        "low": 1 - passed.high,
        "high": 1 - passed.low,
    }
    return {"by_class": report.to_dict(), "false_alarms": false_alarms}
