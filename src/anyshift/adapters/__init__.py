"""What to do at test time: one file an adapter. `base` holds the contract."""

from anyshift.adapters.base import ADAPTERS, Adapter, create_adapter

__all__ = ["ADAPTERS", "Adapter", "create_adapter"]
