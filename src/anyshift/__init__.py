"""Train image classifiers that hold up under a shift you cannot name in advance.

The names here, `anyshift.methods`, `anyshift.adapters`, `anyshift.sklearn` and
`anyshift.testing` are the public API.
"""

import importlib
from typing import TYPE_CHECKING, Any

from anyshift.core.errors import AnyshiftError, TrainingError, UserError

if TYPE_CHECKING:
    from anyshift.auto.entry import train
    from anyshift.data import Manifest, inspect
    from anyshift.datasets import fetch
    from anyshift.demos import demo
    from anyshift.evaluation.compare import Comparison, compare
    from anyshift.evaluation.evaluate import Evaluation, evaluate
    from anyshift.exporting.export import Export, export
    from anyshift.field.adapt import adapt
    from anyshift.field.calibrate import calibrate
    from anyshift.field.distill import distill
    from anyshift.field.estimate import Estimate, estimate
    from anyshift.field.update import update
    from anyshift.field.wrap import wrap
    from anyshift.labelling.label import label
    from anyshift.model.model import Model, load
    from anyshift.model.predict import embed, predict
    from anyshift.model.results import Embeddings, Prediction, Predictions
    from anyshift.report import write_report
    from anyshift.serving.serve import serve
    from anyshift.studies import study

# Imported on first use, so that `anyshift --help` does not wait for torch.
_HOMES = {
    "Comparison": "evaluation.compare",
    "Embeddings": "model.results",
    "Estimate": "field.estimate",
    "Evaluation": "evaluation.evaluate",
    "Export": "exporting.export",
    "Manifest": "data",
    "Model": "model.model",
    "Prediction": "model.results",
    "Predictions": "model.results",
    "adapt": "field.adapt",
    "calibrate": "field.calibrate",
    "compare": "evaluation.compare",
    "demo": "demos",
    "distill": "field.distill",
    "embed": "model.predict",
    "estimate": "field.estimate",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "fetch": "datasets",
    "inspect": "data",
    "label": "labelling.label",
    "load": "model.model",
    "predict": "model.predict",
    "serve": "serving.serve",
    "study": "studies",
    "train": "auto.entry",
    "update": "field.update",
    "wrap": "field.wrap",
    "write_report": "report",
}

__all__ = [
    "AnyshiftError",
    "Comparison",
    "Embeddings",
    "Estimate",
    "Evaluation",
    "Export",
    "Manifest",
    "Model",
    "Prediction",
    "Predictions",
    "TrainingError",
    "UserError",
    "adapt",
    "calibrate",
    "compare",
    "demo",
    "distill",
    "embed",
    "estimate",
    "evaluate",
    "export",
    "fetch",
    "inspect",
    "label",
    "load",
    "predict",
    "serve",
    "study",
    "train",
    "update",
    "wrap",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return importlib.import_module("anyshift.sklearn")
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshift' has no attribute '{name}'")
    return getattr(importlib.import_module(f"anyshift.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
