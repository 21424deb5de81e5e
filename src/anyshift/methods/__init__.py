"""How to train: one file a method. `base` holds the contract."""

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

__all__ = ["METHODS", "Batch", "Group", "Method", "Part", "Progress", "Source", "Task", "Update"]
