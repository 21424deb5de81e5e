import numpy as np
import pytest

from anyshift.data import Decoding, ImageSet, derive, list_cache
from anyshift.encoders.store import VectorStore
from tests.damage import DAMAGES

LIMIT = 2_000_000


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", str(LIMIT / 1e9))
    return tmp_path / "cache"


def tokens(number, length=50_000):
    return np.random.default_rng(number).random(length + number).astype(np.float16)


def ask(numbers, name="tokens", length=50_000):
    """Check what a new store gives for the numbers, and return those that it had to make."""
    made = []

    def make(positions):
        made.extend(numbers[position] for position in positions)
        return (tokens(number, length) for number in made)

    arrays = VectorStore(name, name, None).arrays([x.to_bytes(16) for x in numbers], make)
    for number, array in zip(numbers, arrays, strict=True):
        np.testing.assert_array_equal(array, tokens(number, length), strict=True)
    return made


def on_disk(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def test_arrays_keep_their_dtype_and_come_back_flat():
    arrays = [np.eye(3, dtype=np.int8), np.arange(6.0).reshape(2, 3).T, np.zeros(0, bool)]
    store, keys = VectorStore("key", "source", None), [b"a", b"b", b"c"]
    for make in (lambda _: arrays, None):
        for found, array in zip(store.arrays(keys, make), arrays, strict=True):
            np.testing.assert_array_equal(found, array.ravel(), strict=True)


def test_a_key_that_is_given_twice_is_made_once():
    assert ask([1, 2, 1]) == [2, 1]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_noticed_and_rebuilt(cache, damage):
    ask(range(5))
    damage(next(cache.rglob("*.sqlite")))
    assert ask(range(5))
    assert not ask(range(5))


def test_a_growing_store_drops_its_least_recently_used_arrays(cache):
    for number in range(1, 40):
        assert ask([0, number])[-1:] == [number]
        assert on_disk(cache) <= LIMIT
    assert not ask([0, *range(26, 40)])
    assert ask([1]) == [1]


def test_a_lower_limit_gives_the_space_back(cache, monkeypatch):
    ask(range(15))
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", str(LIMIT / 4e9))
    ask([15])
    assert LIMIT / 8 < on_disk(cache) <= LIMIT / 4


def test_an_array_beyond_the_limit_is_returned_and_not_kept(cache):
    assert ask([0], length=LIMIT) == [0]
    assert on_disk(cache) <= LIMIT


def test_large_arrays_do_not_push_out_a_small_store(cache, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_CACHE_GB", str(5 * LIMIT / 1e9))
    ask([0], "pooled", 100)
    ask(range(120))
    assert on_disk(cache) <= 5 * LIMIT
    assert not ask([0], "pooled", 100)


def test_images_in_use_beyond_the_limit_leave_room_for_features():
    images = ImageSet.from_arrays(np.zeros((4, 8, 8, 3), np.uint8))
    large = derive(images, "large", lambda pixels, _: pixels, Decoding(size=512))
    assert (ask(range(3)), ask(range(3))) == ([0, 1, 2], [])
    assert sorted(entry.size or 0 for entry in list_cache()) == [0, large.decoding.size]
