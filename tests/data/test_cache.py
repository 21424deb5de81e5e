import os
import pickle
import shutil
import subprocess
import sys

import pytest

from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet, clear_cache, derive, list_cache, load_images
from anyshift.data import materialize as module
from tests.data.pictures import SMALL, everything, stack, write

pytestmark = pytest.mark.usefixtures("own_cache")

LOAD = """
import os, sys
from anyshift.data import Decoding, cache, load_images
{}
print(load_images(sys.argv[1], Decoding(size=16)).fingerprint)
"""
DIE_WHILE_SAVING = """
cache.SAVE_INTERVAL, save = -1, cache.PixelCache._save
def dying(self, file, added):
    file.flush()
    return os._exit(9) if len(self) == 4 else save(self, file, added)
cache.PixelCache._save = dying
"""


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", *(f"cat/{index}.png" for index in range(10)))


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded."""
    files, decode = [], module.decode_with_size

    def counting(image, decoding):
        files.append(image)
        return decode(image, decoding)

    monkeypatch.setattr(module, "decode_with_size", counting)
    return files


def test_only_changed_files_are_decoded_again(folder, decoded):
    before = load_images(folder, SMALL)
    assert load_images(folder, SMALL).fingerprint == before.fingerprint
    assert len(decoded) == 10
    write(folder, "cat/3.png", "cat/10.png", first_seed=10)
    (folder / "cat/0.png").unlink()
    after = load_images(folder, SMALL)
    assert len(decoded) == 12
    assert (everything(after) == stack(12)[[1, 2, 10, 4, 5, 6, 7, 8, 9, 11]]).all()
    assert (everything(before) == stack(10)).all()


def test_a_change_that_keeps_size_and_date_is_noticed(folder):
    file = folder / "cat/0.png"
    status = file.stat()
    load_images(folder, SMALL)
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(bytes(status.st_size))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [skip.path for skip in load_images(folder, SMALL).skipped] == [str(file)]


def test_the_fingerprint_follows_content_and_not_place(folder, tmp_path):
    fingerprint = load_images(folder, SMALL).fingerprint
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert load_images(copy, SMALL).fingerprint == fingerprint
    assert ImageSet.from_arrays(stack(10), [0] * 10, ["cat"]).fingerprint == fingerprint
    (copy / "cat").rename(copy / "dog")
    assert load_images(copy, SMALL).fingerprint != fingerprint


def test_a_kill_keeps_finished_work(folder, decoded):
    killed = subprocess.run([sys.executable, "-c", LOAD.format(DIE_WHILE_SAVING), folder])
    assert killed.returncode == 9
    assert (everything(load_images(folder, SMALL)) == stack(10)).all()
    assert len(decoded) == 6


def test_two_runs_at_once(folder, decoded):
    command = [sys.executable, "-c", LOAD.format("cache.SAVE_INTERVAL = -1"), folder]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = {run.communicate()[0].strip() for run in runs}
    images = load_images(folder, SMALL)
    assert (printed, decoded) == ({images.fingerprint}, [])
    assert (everything(images) == stack(10)).all()


@pytest.mark.parametrize("pattern", ["index.npz", "*.u8"])
def test_a_damaged_entry_is_rebuilt(folder, own_cache, pattern):
    load_images(folder, SMALL)
    os.truncate(next(own_cache.rglob(pattern)), 100)
    assert (everything(load_images(folder, SMALL)) == stack(10)).all()


def test_clearing_spares_sets_in_use(folder):
    images = load_images(folder, SMALL)
    (entry,) = list_cache()
    assert (entry.source, entry.size) == (str(folder.resolve()), 16)
    assert (everything(pickle.loads(pickle.dumps(images))) == stack(10)).all()
    assert clear_cache() == entry.bytes > 10 * 16 * 16 * 3
    assert list_cache() == []
    assert (everything(pickle.loads(pickle.dumps(images))) == stack(10)).all()


def test_an_unusable_cache_is_named(folder, own_cache):
    own_cache.touch()
    with pytest.raises(UserError, match="set ANYSHIFT_CACHE"):
        load_images(folder, SMALL)


def test_derived_sets_are_cached_by_content_and_key():
    calls = []

    def invert(pixels, indices):
        calls.append(indices.tolist())
        return 255 - pixels

    images = ImageSet.from_arrays(stack(3), [0, 1, 0])
    for _ in range(2):
        assert (everything(derive(images, "invert", invert)) == 255 - stack(3)).all()
    smaller = derive(images.subset([2, 1]), "invert", invert, Decoding(size=8))
    assert (everything(smaller).shape, smaller.labels.tolist()) == ((2, 8, 8, 3), [0, 1])
    assert calls == [[0, 1, 2], [0, 1]]
