"""The contracts of methods and adapters, as checks that anyone can run on their own."""

from anyshift.testing.adapters import check_adapter
from anyshift.testing.basics import stripes
from anyshift.testing.methods import check_method

__all__ = ["check_adapter", "check_method", "stripes"]
