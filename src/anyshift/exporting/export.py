"""Writing an ONNX file that has been checked against its model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from anyshift.core.errors import AnyshiftError, UserError, import_extra
from anyshift.core.files import atomic
from anyshift.core.outputs import check_output, ends_with_mark
from anyshift.core.tables import Tabular
from anyshift.data import ImageSet, require_readable
from anyshift.data.class_map import ClassMap, read_class_map, rename_classes
from anyshift.encoders.embed import even_batches, with_progress
from anyshift.evaluation.metrics import true_labels
from anyshift.heads.rule import Rule
from anyshift.model.model import Model, Run, open_model, read_inputs
from anyshift.model.predictor import Predictor, require_portable_guarantee

log = logging.getLogger(__name__)

Probabilities = Callable[[np.ndarray], np.ndarray]  # from pixels to probabilities

BATCH_SIZE = 8
TOLERANCE = 0.01  # on log-probabilities, absolute and relative; rounding stays far below it
NOTABLE_LOSS = 0.01  # of accuracy


@dataclass(frozen=True)
class Export(Tabular):
    """A written file. The last four figures need `data`, and the accuracies need its labels."""

    path: Path
    bytes: int
    int8: bool
    difference: float  # the largest, between the model's and the float graph's probabilities
    images: int = 0
    agreement: float | None = None  # the share of images to which both give the same label
    accuracy: float | None = None  # the file's
    model_accuracy: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}

    def _rows(self) -> Iterator[dict[str, Any]]:
        yield self.to_dict()


def export(
    run: Run,
    out: str | PathLike[str],
    *,
    site: str | None = None,
    int8: bool = False,
    data: Any = None,
    map: ClassMap = None,
    novelty: bool = True,
    overwrite: bool = False,
) -> Export:
    """Write one ONNX file that maps uint8 `(batch, size, size, 3)` to calibrated probabilities.

    It also gives `novelty` and, for a model with a rule, `label`, which is -1 where that abstains.
    With a patch head it takes whole pictures as `originals`, and gives each one's `place` too.
    The file is kept only if ONNX Runtime gives the model's answers with it. This needs
    the `onnx` extra.

    Parameters
    ----------
    run
        A model, or its folder.
    site
        The one site that the file holds. By default, it is the one that was written last.
    out
        The `.onnx` file to write.
    overwrite
        Whether `out` may replace anything but an earlier export.
    int8
        Whether to use 8-bit weights and arithmetic. This needs `data`. A model that runs in int8
        itself, as the default does, is always written with that same arithmetic.
    data
        Any source of images, on which the file is also compared with the model.
    map
        As for `evaluate`.
    novelty
        Whether to add that output, which puts the remembered images' features into the file.

    Returns
    -------
    Export
        The file, and how closely it agrees with the model.

    Examples
    --------
    >>> anyshift.export("model", "small.onnx", int8=True, data="field").agreement
    0.98
    """
    for module in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(module, "onnx", "Exporting")
    from anyshift.exporting import graph, quantising, tiled

    path = check_output(
        out, "model.onnx", ends_with_mark(b"anyshift"), overwrite, suffixes=(".onnx",)
    )
    if int8 and data is None:
        raise UserError(
            "--int8 needs --data: images on which to set its ranges and measure its cost."
        )
    model = open_model(run, site)
    require_portable_guarantee(model, "in an ONNX file")
    if int8 and model.rule:
        raise UserError(
            "The model's guarantee was proven in float32, and would not hold in int8. Leave out "
            "--int8, or export a site without a guarantee."
        )
    encoders = model.classifier.frozen_encoders()
    runs_in_int8 = any(x.spec.int8 for x in encoders) and not model.active_site.float32
    images = None if data is None else rename_classes(_read(data, model), read_class_map(map))
    if int8 and model.decoding.tile and not runs_in_int8:
        raise UserError("A model with a patch head is exported as it runs. Leave out --int8.")
    pipeline = (tiled.TiledPipeline if model.decoding.tile else graph.Pipeline)(model, novelty)
    properties = graph.metadata(model)
    with atomic(path) as temporary:
        temporary.touch()  # a folder that cannot be written fails before the work
        log.info(f"Exporting {model.classifier.backbone.spec.name} at {pipeline.size} px")
        graph.save(traced := graph.trace(pipeline), properties, temporary)
        file = graph.Runtime(temporary).probabilities
        difference = _check(pipeline.probabilities, file, pipeline.shape)
        figures: dict[str, Any] = {}
        if runs_in_int8:
            graph.save(quantising.with_int8_products(traced), properties, temporary)
        elif int8 and images is not None:
            graph.save(quantising.quantised(temporary, pipeline, images), properties, temporary)
        if images is not None:
            figures = _compare(graph.Runtime(temporary).probabilities, images, model)
        size = temporary.stat().st_size
    result = Export(Path(out).expanduser(), size, int8 or runs_in_int8, difference, **figures)
    _warn(result)
    return result


def _read(data: Any, model: Model) -> ImageSet:
    images = read_inputs(model, [data])
    require_readable(images)
    return images


def _check(original: Probabilities, file: Probabilities, shape: tuple[int, int]) -> float:
    """Return the largest difference in a probability, at two batch sizes that were not traced."""
    pixels = _test_pictures(*shape)
    expected = original(pixels)
    if not np.isfinite(expected).all():
        raise AnyshiftError("The model's answers are not finite, so nothing was written.")
    try:
        found = np.concatenate([file(pixels[:1]), file(pixels[1:])])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise AnyshiftError(f"The graph does not run, so nothing was written: {error}") from error
    difference = float(np.abs(found - expected).max())
    # Logarithms, because a saturated softmax hides even a large error.
    found, expected = (np.log(rows.clip(1e-30)) for rows in (found, expected))
    if not np.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE):
        raise AnyshiftError(
            "ONNX Runtime does not give the model's answers (log-probabilities differ by "
            f"{np.abs(found - expected).max():.2g}), so nothing was written."
        )
    return difference


def _test_pictures(height: int, width: int) -> np.ndarray:
    """Return colour noise, from coarse to fine."""
    rng = np.random.default_rng(0)
    grids = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 4, 16, width))
    return np.stack([np.array(Image.fromarray(grid).resize((width, height))) for grid in grids])


def _compare(file: Probabilities, images: ImageSet, model: Model) -> dict[str, Any]:
    """Set the file's labels beside those of `predict`, in the arithmetic that each runs in."""
    expected = Predictor(model, device="cpu").predict(images).labels.numpy()
    whole = bool(model.decoding.tile)  # then each picture has a size of its own
    batches = with_progress(images, even_batches(len(images), 1 if whole else BATCH_SIZE))
    feeds = (np.stack(list(images.originals(x))) if whole else images.pixels(x) for x in batches)  # type: ignore[arg-type]
    probabilities = torch.from_numpy(np.concatenate(list(map(file, feeds))))
    found = (model.rule or Rule()).apply(model.classes, probabilities, None)[0].numpy()
    figures = {"images": len(images), "agreement": float(np.mean(found == expected))}
    try:
        truth = true_labels(images, model.classes)
    except UserError:  # unlabelled images, or folders that are not classes
        return figures
    labelled = images.labels >= 0
    figures["accuracy"] = float(np.mean((found == truth)[labelled]))
    figures["model_accuracy"] = float(np.mean((expected == truth)[labelled]))
    return figures


def _warn(result: Export) -> None:
    if result.accuracy is not None and result.model_accuracy is not None:
        loss = result.model_accuracy - result.accuracy
        if result.int8 and loss > NOTABLE_LOSS:
            log.warning(f"int8 costs {100 * loss:.1f} points of accuracy on these images.")
    elif result.images:
        log.warning("No image is labelled with a class of the model, so accuracy was not measured.")
