import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Test workers and the processes they start share few cores; one thread each is faster.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# glibc would give each freed tensor's memory back to the system, and fault it in again.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**28))

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHIFT_CACHE", folder)
        yield


@pytest.fixture(scope="module", autouse=True)
def _small_cache(_private_cache):
    """Each write checks the size of the whole cache, which is slow with a whole run's entries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHIFT_CACHE", tempfile.mkdtemp(dir=os.environ["ANYSHIFT_CACHE"]))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_apple_gpu():
    """The tests compare with results on the CPU, and a hosted Mac's virtual GPU may not work."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "darwin":
            patch.setattr("torch.backends.mps.is_available", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and so would every process that a test starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that `ANYSHIFT_TEST_DATA` names."""
    folder = os.environ.get("ANYSHIFT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set ANYSHIFT_TEST_DATA to a folder of real data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def stripes_folder(tmp_path_factory):
    """48 images in the class folders `across`, `down` and `grid`. Do not change it."""
    from anyshift.testing import stripes
    from tests.tiny import write_folders

    return write_folders(stripes(48), tmp_path_factory.mktemp("data") / "stripes")


@pytest.fixture(scope="session")
def stripes_run(stripes_folder, tmp_path_factory):
    """A finished ERM run that has learnt `stripes_folder`. Do not change it."""
    import anyshift
    from tests.tiny import QUICK

    run = tmp_path_factory.mktemp("runs") / "erm"
    anyshift.train(stripes_folder, run, settings=QUICK, epochs=12)
    return run


@pytest.fixture
def command(capsys):
    """Runs the command line in this process, and returns its exit code, output and messages."""
    from anyshift.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """The folder of an untrained encoder with a text tower, as text. Do not change it."""
    from tests.hub_models import save_encoder

    folder = tmp_path_factory.mktemp("siglip")
    save_encoder("siglip", folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The folder of another such encoder, with no text tower. Do not change it."""
    from tests.hub_models import save_encoder

    folder = tmp_path_factory.mktemp("vit")
    save_encoder("vit", folder)
    (folder / "preprocessor_config.json").write_text(
        '{"size": {"height": 32}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1]}'
    )
    return str(folder)
