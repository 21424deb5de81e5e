"""Names of classes and splits: their order, and when two spellings are one name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

_DIGITS = re.compile(r"([0-9]+)")
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(\.0+)?")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "crossval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UNLABELLED = re.compile(
    r"(un|not|non)(labell?ed|annotated|sorted)(images|data|set)?|no(label|labels)|to(label|sort)"
)


def composed(name: str) -> str:
    """Put `name` in Unicode's composed form. Bytes that were not UTF-8 count as Windows-1252."""
    if name.isascii():
        return name
    try:
        name.encode()
    except UnicodeEncodeError:
        name = name.encode(errors="surrogateescape").decode("cp1252", "backslashreplace")
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Remove the differences of case and Unicode form from `name`."""
    return composed(composed(name).casefold())


def unpadded(name: str) -> str:
    """Write a whole number as a spreadsheet saves it, so `007` becomes `7`. Other names stay."""
    return match[1] if len(name) < 100 and (match := _WHOLE_NUMBER.fullmatch(name)) else name


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts `2` before `10` and `apple` before `Banana`."""
    parts = _DIGITS.split(folded(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def natural(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=natural_key))


def match_classes(names: Sequence[str], model_classes: Sequence[str]) -> np.ndarray:
    """Return the index in `model_classes` of each name, or -1.

    A name matches exactly, or else the one class that differs from it only in case, Unicode form
    or the leading zeros of a whole number.
    """
    exact = {name: index for index, name in enumerate(model_classes)}
    same_form = {composed(name): index for name, index in exact.items()}
    alike = defaultdict(list)
    for name, index in exact.items():
        alike[unpadded(folded(name))].append(index)

    def find(name: str) -> int:
        close = alike.get(unpadded(folded(name)), [])
        return exact.get(name, same_form.get(composed(name), close[0] if len(close) == 1 else -1))

    return np.array([find(name) for name in names], dtype=np.int64)


def common_spellings(parts: Iterable[Sequence[str]]) -> list[dict[str, str]]:
    """Map each part's class names to their spelling in the first part that has the class."""
    known: dict[str, None] = {}
    spellings = []
    for names in parts:
        earlier, own = list(known), set(names)
        # A part that has both `a` and `A` means two classes.
        spelling = {
            name: earlier[index] if index >= 0 and earlier[index] not in own else name
            for name, index in zip(names, match_classes(names, earlier), strict=True)
        }
        known |= dict.fromkeys(spelling.values())
        spellings.append(spelling)
    return spellings


def case_variants(counts: Mapping[str, int], known: Collection[str]) -> dict[str, str]:
    """Map the spellings of a word that differ only in its capitals to the commonest of them.

    Case tells letters and codes apart, such as `a` and `A` or `AaBb` and `AABB`, and any two names
    that are both `known` to a model.
    """
    alike = defaultdict(list)
    for name in natural(counts):
        alike[folded(name)].append(name)
    return {
        name: max(names, key=counts.__getitem__)
        for word, names in alike.items()
        if len(names) > 1 and len(set(filter(str.isalpha, word))) > 1 and len(word) > 2
        if all(x in (x.lower(), x.upper(), x.capitalize(), x.title()) for x in names)
        if sum(x in known for x in names) < 2
        for name in names
    }


def split_named(name: str) -> str | None:
    """Return `train`, `val` or `test` if `name` is a usual word for one."""
    return _SPLITS.get(name.strip().lower())


def split_within(name: str) -> str | None:
    """Return the split that one word of a name such as `train-00000-of-00002` gives."""
    found = {split_named(word) for word in re.split(r"[^A-Za-z]+", name)} - {None}
    return found.pop() if len(found) == 1 else None


def means_unlabelled(name: str) -> bool:
    """Tell whether `name` is what people and tools call images without a label."""
    return bool(_UNLABELLED.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def format_list(names: Iterable[str], most: int = 5) -> str:
    """Join names for a message, as in `a, b, c and 4 more`."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
