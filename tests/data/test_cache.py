import os
import pickle
import shutil
import subprocess
import sys

import pytest

from anyshift.core.errors import UserError
from anyshift.data import Decoding, ImageSet, clear_cache, derive, list_cache, load_images
from anyshift.data import materialize as module
from tests.damage import DAMAGES, flip_a_byte
from tests.data.pictures import SMALL, everything, stack, write

pytestmark = pytest.mark.usefixtures("own_cache")

LOAD = """
import os, sys
from anyshift.data import Decoding, load_images, pixel_cache as cache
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


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("packed", [False, True])
def test_damage_to_any_file_of_the_cache_changes_no_image(folder, own_cache, packed, damage):
    source = shutil.make_archive(folder, "zip", folder) if packed else folder
    load_images(source, SMALL)
    for pattern in ["index.npz", "*.u8", "*.json", "3.png"]:
        for file in list(own_cache.rglob(pattern)):
            damage(file)
        assert (everything(load_images(source, SMALL)) == stack(10)).all(), pattern


def test_only_damaged_images_are_decoded_again_even_while_in_use(folder, own_cache, decoded):
    images = load_images(folder, SMALL)
    flip_a_byte(next(own_cache.rglob("*.u8")))
    assert (everything(images) == stack(10)).all()
    assert (everything(load_images(folder, SMALL)) == stack(10)).all()
    assert decoded[10:] == [str(folder / "cat/5.png")]


def test_damage_that_cannot_be_repaired_is_refused_once(folder, own_cache):
    images = pickle.loads(pickle.dumps(load_images(folder, SMALL)))
    flip_a_byte(next(own_cache.rglob("*.u8")))
    with pytest.raises(UserError, match="run the command again"):
        everything(images)
    assert (everything(load_images(folder, SMALL)) == stack(10)).all()


def test_a_damaged_derived_set_is_made_again(own_cache):
    inverted = derive(ImageSet.from_arrays(stack(3)), "invert", lambda pixels, _: 255 - pixels)
    flip_a_byte(next(own_cache.rglob("*.u8")))
    assert (everything(inverted) == 255 - stack(3)).all()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_only_the_owner_can_reach_the_pictures_even_in_a_shared_folder(folder, own_cache):
    (own_cache / "images").mkdir(0o755, parents=True)
    own_cache.chmod(0o777)
    load_images(shutil.make_archive(folder, "zip", folder), SMALL)
    assert [path.stat().st_mode & 0o777 for path in own_cache.iterdir()] == [0o700] * 2
    assert own_cache.stat().st_mode & 0o777 == 0o777


def sources():
    return sorted(os.path.basename(entry.source) for entry in list_cache())  # noqa: PTH119


def test_the_least_recently_used_entry_makes_room(folder, tmp_path, monkeypatch):
    a, b, c = (shutil.copytree(folder, tmp_path / name) for name in "abc")
    load_images(a, SMALL)
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", str(2.5 * list_cache()[0].bytes / 1e9))
    load_images(b, SMALL)
    for entry in list_cache():  # a file system's clock may be coarse
        os.utime(entry.path / "about.json", (1, 1))
    load_images(a, SMALL)
    load_images(c, SMALL)
    assert sources() == ["a", "c"]


def test_what_is_in_use_is_dropped_only_afterwards(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", "0")
    images = load_images(shutil.make_archive(tmp_path / "held", "zip", folder), SMALL)
    subprocess.run([sys.executable, "-c", LOAD.format(""), folder], check=True)
    assert sources() == ["data", "held.zip", "held.zip"]
    assert (everything(images) == stack(10)).all()
    del images
    load_images(folder, SMALL)
    assert sources() == ["data"]


def test_no_copy_outlives_its_source(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    archive = shutil.make_archive(folder / "packed", "zip", other)
    load_images(archive, SMALL)
    derive(load_images(folder, SMALL), "invert", lambda pixels, _: 255 - pixels)
    assert len(list_cache()) == 4
    shutil.rmtree(folder)
    load_images(other, SMALL)
    assert sources() == ["other"]


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_limit_that_is_no_number_of_gigabytes_is_refused(folder, monkeypatch, text):
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", text)
    with pytest.raises(UserError, match="ANYSHIFT_CACHE_GB"):
        load_images(folder, SMALL)


def test_the_users_own_folders_in_the_cache_are_never_dropped(folder, own_cache, monkeypatch):
    write(own_cache, "images/cat/1.png", f"images/{'a' * 32}/1.png", "features/mine/1.png")
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", "0")
    load_images(folder, SMALL)
    clear_cache()
    assert len(list(own_cache.rglob("1.png"))) == 3


def test_clearing_needs_neither_lock_files_nor_records(folder, own_cache):
    load_images(folder, SMALL)
    for file in [*own_cache.rglob("*.lock"), *own_cache.rglob("*.json")]:
        file.unlink()  # Windows removes a lock's file on release
    assert clear_cache() > 10 * 16 * 16 * 3
    assert not list(own_cache.rglob("*.u8"))


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps a file that is open")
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
