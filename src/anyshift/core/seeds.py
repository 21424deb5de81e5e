"""Independent random streams from one seed."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed for `key`, such as `(seed, "augment", step)`, the same on every machine.

    Naming each stream means that one consumer's extra draws never move another's, and that a
    resumed run needs no saved generator state.
    """
    digest = hashlib.blake2b(repr(tuple(map(str, key))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
