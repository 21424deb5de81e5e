"""Logging a run to MLflow, wherever its `MLFLOW_TRACKING_URI` points."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from anyshift.core.errors import UserError, import_extra
from anyshift.core.settings import flatten
from anyshift.model.model import Model
from anyshift.model.model_card import MODEL_CARD
from anyshift.model.storage import MODEL_FILES
from anyshift.training.run_folder import METRICS, RunFolder

log = logging.getLogger(__name__)

FINGERPRINT = "anyshift.fingerprint"


def tracked(train: Callable[[], Model], folder: RunFolder) -> Model:
    """Call `train` within an MLflow run, and then log the model that it leaves in `folder`.

    The run is the caller's active one, if there is any, or a child of it if that is taken. It
    starts first, so that a store that is out of reach is reported before any training.
    """
    mlflow = import_extra("mlflow", "mlflow", "--mlflow")
    with _reporting("Check MLFLOW_TRACKING_URI, or leave out --mlflow."):
        active = mlflow.active_run()
        context = nullcontext(active) if active else mlflow.start_run(run_name=folder.path.name)
    with context as run:
        model = train()
        with _reporting(f"The model is saved in {folder.path}. The same command again logs it."):
            taken = _is_taken(mlflow.get_run(run.info.run_id).data, model)
            child = taken and mlflow.start_run(run_name=folder.path.name, nested=True)
            with child or nullcontext(run) as used:
                _log(mlflow, model, folder)
        log.info(f"Logged the model to MLflow as runs:/{used.info.run_id}/model")
    return model


def _parameters(model: Model) -> dict[str, Any]:
    return flatten(model.info["settings"] | {"data": model.info["data"]})


def _is_taken(logged: Any, model: Model) -> bool:
    """Return whether a run holds another model, or other values of parameters, which are final."""
    ours = {key: str(value) for key, value in _parameters(model).items()}
    clash = any(ours.get(key, value) != value for key, value in logged.params.items())
    return clash or logged.tags.get(FINGERPRINT, model.fingerprint) != model.fingerprint


def _log(mlflow: Any, model: Model, folder: RunFolder) -> None:
    mlflow.log_params(_parameters(model))
    mlflow.set_tag(FINGERPRINT, model.fingerprint)
    for line in folder.read_metrics() if folder.has(METRICS) else ():
        mlflow.log_metrics(flatten(line), step=line["epoch"])
    # These are the scores of the epoch that was kept, which need not be the last.
    if score := model.active_site.history.validation:
        figures = score.model_dump(exclude={"basis", "images"}, exclude_none=True)
        mlflow.log_metrics(flatten({"model": figures}))
    for name in filter(folder.has, (MODEL_CARD, *reversed(MODEL_FILES))):
        mlflow.log_artifact(folder.path / name, "model")


@contextmanager
def _reporting(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of store raises its own errors
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise UserError(f"Could not log to MLflow: {cause}. {advice}") from error
