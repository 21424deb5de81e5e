"""Keeping a mistyped label from becoming a class."""

import logging
import re
from collections.abc import Collection, Sequence
from os.path import commonprefix

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, match_classes
from anyshift.data.names import folded

log = logging.getLogger(__name__)

MOST_TYPOS = 2  # labels with one spelling; a name that is used more often is meant
SHORTEST_WORD = 4  # letters; shorter names often differ by one, as `cat` and `car` do
# Numbers and single letters tell real classes apart, as in `scratch_2` and `gradeB`.
_CODE = re.compile(r"\d+|(?<![^\W\d_])[^\W\d_](?![^\W\d_])|(?<=[a-z])[A-Z]$")


def without_typos(sheet: ImageSet, known: Sequence[str], meant: Collection[str]) -> ImageSet:
    """Leave out the few rows whose new label is one keystroke from a class, unless it is `meant`.

    A class with one label would get as much of the field as any other. The file keeps the rows, so
    the next update learns them once they are corrected.
    """
    counts = np.bincount(sheet.labels + 1, minlength=len(sheet.classes) + 1)[1:]
    sure = [*known, *meant, *np.array(sheet.classes)[counts > MOST_TYPOS].tolist()]
    for label in np.flatnonzero((counts > 0) & (match_classes(sheet.classes, sure) < 0)):
        name = sheet.classes[label]
        if close := next((other for other in sure if _misspells(name, other)), None):
            message = (
                f"{sheet.name}: the label '{name}' is not learnt, since it looks like a typo of "
                f"'{close}'. Correct it, or if it is a new class, add --map '{name}={name}'."
            )
            sheet = sheet.subset(sheet.labels != label)
            if not (sheet.labels >= 0).any():
                raise UserError(message)
            log.warning(message)
    return sheet


def _misspells(name: str, other: str) -> bool:
    """Tell whether one letter was changed, added, dropped, or swapped with the next."""
    if max(len(name), len(other)) < SHORTEST_WORD:
        return False
    if [*map(folded, _CODE.findall(name))] != [*map(folded, _CODE.findall(other))]:
        return False
    shared = len(commonprefix([folded(name), folded(other)]))  # noqa: RUF071 (these are no paths)
    a, b = folded(name)[shared:], folded(other)[shared:]
    return a != b and (a[1:] in (b[1:], b) or b[1:] == a or a == b[1::-1] + b[2:])
