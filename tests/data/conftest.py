import logging

import pytest


@pytest.fixture(autouse=True)
def _visible_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("anyshift"), "propagate", True)
    caplog.set_level(logging.INFO, "anyshift")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
