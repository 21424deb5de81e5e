"""Reading the class shares that a user states, such as `good=0.95,scratch=0.05`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from anyshift.core.errors import UserError, suggest
from anyshift.data import match_classes

Shares = str | Mapping[str, float] | None

ROUNDING = 0.025  # for each class; shares stated to the nearest 5% need not add up to exactly 1
FORMS = "--shares even, --shares source, or a list such as --shares good=0.95,scratch=0.05"
SHARES_NEEDED = (
    "Adapting needs the share of each class among these images, because without labels a field of "
    f"one class looks like a model that has failed. Add {FORMS}. A rough figure will do."
)


def parse_shares(
    shares: str | Mapping[str, float], classes: Sequence[str], counts: Mapping[str, int] | None
) -> tuple[float, ...]:
    """Return a share for each of `classes`. `counts` has the source's images of each, if known."""
    word = shares.strip().lower() if isinstance(shares, str) else None
    if word == "even":
        values = np.ones(len(classes))
    elif word == "source":
        if not counts:
            raise UserError(
                "This model does not record how common each class was in its source. State the "
                "shares, as in --shares good=0.95,scratch=0.05."
            )
        values = np.array([counts.get(name, 0) for name in classes], float)
    else:
        values = _listed(_pairs(shares) if isinstance(shares, str) else _items(shares), classes)
    return tuple((values / values.sum()).tolist())


def _items(shares: Mapping[str, float]) -> list[tuple[str, str]]:
    if not isinstance(shares, Mapping):
        raise UserError(f"Give the shares as text or as a mapping from class to share: {FORMS}.")
    return [(str(name), str(share)) for name, share in shares.items()]


def _pairs(text: str) -> list[tuple[str, str]]:
    """Split a list of pairs. A comma inside a class's name stays there."""
    pairs, start = [], ""
    for piece in text.strip(", ").split(","):
        name, equals, share = (start + piece).rpartition("=")
        start = "" if equals else f"{start}{piece},"
        if equals:
            pairs.append((name.strip(), share.strip()))
    if start:
        raise UserError(f"The shares '{text}' cannot be read. Write {FORMS}.")
    return pairs


def _listed(pairs: Sequence[tuple[str, str]], classes: Sequence[str]) -> np.ndarray:
    """Return the stated shares. The classes that are left out share what remains."""
    values = np.full(len(classes), np.nan)
    for name, share in pairs:
        if (index := match_classes([name], classes)[0]) < 0:
            raise UserError(f"--shares: the model has no class '{name}'. {suggest(name, classes)}")
        if not np.isnan(values[index]):
            raise UserError(f"--shares names the class '{name}' twice. Give it one share.")
        values[index] = _fraction(name, share)
    total, rest = float(np.nansum(values)), np.isnan(values)
    slack = min(ROUNDING * len(pairs), 0.2) + 1e-9
    if not pairs or total > 1 + slack or (total < 1 - slack and not rest.any()):
        raise UserError(f"The shares add up to {total:.4g}. Make them add up to 1.")
    values[rest] = max(1 - total, 0) / max(rest.sum(), 1)
    return values


def _fraction(name: str, text: str) -> float:
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    raise UserError(
        f"--shares: the share of '{name}' must be between 0 and 1, as in 0.95 or 95%, "
        f"and is '{text}'."
    )
