"""Test-time adapters, one in each file. `base` holds their contract."""

from anyshift.adapters.base import ADAPTERS, Adapter, create_adapter
from anyshift.core.settings import Settings
from anyshift.encoders.backbones.base import Needs

__all__ = ["ADAPTERS", "Adapter", "Needs", "Settings", "create_adapter"]
