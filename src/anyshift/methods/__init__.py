"""Training methods, one in each file. A new one needs only these names; `base` describes them."""

from anyshift.core.settings import Settings
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, Needs
from anyshift.methods.base import (
    METHODS,
    Batch,
    Group,
    Method,
    Part,
    Progress,
    Source,
    Task,
    Update,
)

__all__ = [
    "METHODS",
    "Backbone",
    "Batch",
    "Classifier",
    "Group",
    "Method",
    "Needs",
    "Part",
    "Progress",
    "Settings",
    "Source",
    "Task",
    "Update",
]
