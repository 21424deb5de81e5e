"""Which key gives which class."""

from collections.abc import Mapping, Sequence

KEYS = "1234567890abcdefghijklmopqrtvwxy"  # the page itself uses n, s, u and z


def assign_keys(classes: Sequence[str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Return the key of each class that gets one. Classes keep their `earlier` keys if they can.

    A class that is named like a key has that key, and one that is named by a number is typed out.
    """
    own: dict[str, str] = {}
    for name in classes:
        if (name.isascii() and name.isdigit()) or name.lower() in set(KEYS):
            own.setdefault(name.lower(), name)
    keys = {name: key for key, name in own.items()}
    free = [key for key in KEYS if not any(typed.startswith(key) for typed in own)]
    for name in classes:
        if name not in keys and earlier.get(name) in free:
            free.remove(keys.setdefault(name, earlier[name]))
    return keys | dict(zip((name for name in classes if name not in keys), free, strict=False))
