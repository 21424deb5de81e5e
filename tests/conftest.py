import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Test workers and the processes they start share few cores; one thread each is faster.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHIFT_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that `ANYSHIFT_TEST_DATA` names."""
    folder = os.environ.get("ANYSHIFT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set ANYSHIFT_TEST_DATA to a folder of real data sets")
    return Path(folder)
