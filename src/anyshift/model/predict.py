"""Labelling and embedding images, from a model or from its folder."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from anyshift.core.outputs import check_output
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.model.model import Run, open_model
from anyshift.model.results import (
    Embeddings,
    Predictions,
    holds_embeddings,
    holds_predictions,
    input_names,
    write_embeddings,
    write_predictions,
)
from anyshift.model.shares import Shares


def predict(
    run: Run,
    *images: Any,
    out: str | PathLike[str] | None = None,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    adapter_settings: Mapping[str, Any] | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    min_confidence: float | None = None,
    max_novelty: float | None = None,
    details: bool = False,
    maps: str | PathLike[str] | None = None,
    overwrite: bool = False,
) -> Predictions:
    """Label images. Unless an adapter is named, each answer depends on its own image alone.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        Files, folders, manifests, archives, PIL images, arrays, open files, a pandas Series or
        DataFrame, a torch data set, or any iterable of images.
    out
        A CSV file to write as well.
    overwrite
        Whether `out` may replace anything but earlier predictions.
    site
        The site that answers. By default, it is the one that was written last.
    adapt
        A test-time adapter. It surveys all of the images, and then answers them as one shuffled
        stream.
    adapter_settings
        The adapter's settings.
    shares
        For the adapter `auto`, each class's share of the images: `"even"`, `"source"`, a text such
        as `"good=0.95,scratch=0.05"`, or a mapping. Classes that are left out share what remains.
    batch_size
        How many images the adapter sees at once.
    seed
        The seed of the order in which the adapter sees the images.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error. Otherwise it keeps its row, with the cause.
    min_confidence
        An answer is withheld below this calibrated confidence.
    max_novelty
        An answer is withheld above this novelty. Whatever these two limits are, a rule that
        `calibrate` stored in the model applies.
    details
        Whether to add the probability of every class and, to the table, each image's novelty.
    maps
        A folder in which to write each image under a heat map of the evidence for its answer.
        Only earlier maps of the same images are replaced.

    Returns
    -------
    Predictions
        A list with a `Prediction` for every input, in input order.

    Examples
    --------
    >>> for prediction in anyshift.predict("model", "field"):
    ...     print(prediction.path, prediction.label, prediction.confidence)
    """
    path = (
        None
        if out is None
        else check_output(out, "predictions.csv", holds_predictions, overwrite, images)
    )
    predictions = open_model(run).predict(
        *images,
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=adapter_settings,
        batch_size=batch_size,
        seed=seed,
        device=device,
        strict=strict,
        min_confidence=min_confidence,
        max_novelty=max_novelty,
        details=details,
        maps=maps,
    )
    if path:
        write_predictions(path, predictions)
    return predictions


def embed(
    run: Run,
    *images: Any,
    out: str | PathLike[str] | None = None,
    site: str | None = None,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
    strict: bool = False,
    overwrite: bool = False,
) -> Embeddings:
    """Compute the features that a model's head reads. No adapter is used.

    Parameters
    ----------
    run
        A model, or its folder.
    *images
        Any sources of images, as for `anyshift.predict`.
    site
        The site that answers. By default, it is the one that was written last.
    batch_size
        How many images pass through the network at once.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    overwrite
        Whether `out` may replace anything but earlier embeddings.
    out
        An `.npz` file to write as well, with the arrays `paths` and `embeddings`.

    Returns
    -------
    Embeddings
        The name and the features of every input, in input order.

    Examples
    --------
    >>> result = anyshift.embed("model", "field")
    >>> result.paths[0], result.embeddings.shape
    ('field/0001.jpg', (300, 768))
    """
    path = (
        None
        if out is None
        else check_output(out, "embeddings.npz", holds_embeddings, overwrite, images)
    )
    inputs, features = open_model(run)._embed(images, site, batch_size, device, strict)
    result = Embeddings(input_names(inputs), features)
    if path:
        write_embeddings(path, result)
    return result
