"""Undoing what spreadsheets and data frames do to the values in a column."""

import logging
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from anyshift.core.errors import UserError
from anyshift.data.names import folded, format_list, split_named

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?([eE]\+[0-9]{1,2})?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
NOT_A_NUMBER = frozenset({"nan", "na", "n/a", "null", "none"})
_TICKS = dict.fromkeys(("1", "true", "x", "×", "✓", "✔", "√", "☑"), True)
_BLANKS = dict.fromkeys(("0", "false", "", "☐"), False)


def split_values(values: list[str], where: str) -> list[str]:
    """Turn each value of a `split` column into `train`, `val`, `test` or nothing."""
    named = {value: split_named(value) if value else "" for value in dict.fromkeys(values)}
    if unknown := [f"'{value}'" for value, split in named.items() if split is None]:
        raise UserError(
            f"{where}: cannot tell which split is {format_list(unknown)}. Use train, val and test."
        )
    return [named[value] or "" for value in values]


def label_values(values: list[str], where: str) -> list[str]:
    """Clean a `label` column, and make its marks of a missing value empty."""
    labels = plain_values(values)
    numbers = set(labels) - {"", "-1"}
    if numbers - {"1"} and all(map(str.isdecimal, numbers)):  # -1 and 1 alone are two classes
        labels = ["" if label == "-1" else label for label in labels]
    if marks := {old for old, new in zip(values, labels, strict=True) if old and not new}:
        log.warning(
            f"{where}: read as having no label: {format_list(sorted(marks))}. To keep such a "
            "value as a class, replace it with a word."
        )
    # Among words, `NA` and `none` can be real classes.
    if doubtful := {label for label in numbers if label.lower() in NOT_A_NUMBER - {"none"}}:
        log.warning(
            f"{where}: {format_list(doubtful)} is read as a class. For no label, leave it empty."
        )
    return labels


def group_values(values: list[str]) -> list[str]:
    """Clean a `group` or `domain` column. `P7` and `p7` are one value, spelled as at first."""
    values = plain_values(values)
    keys = {value: folded(unicodedata.normalize("NFKC", value)) for value in dict.fromkeys(values)}
    first = {key: value for value, key in reversed(keys.items())}
    return [first[keys[value]] for value in values]


def plain_values(values: list[str]) -> list[str]:
    """Write a column of whole numbers plainly, and make its NaN empty."""
    values = ["" if _SPREADSHEET_ERROR.fullmatch(value) else value for value in values]
    numbers = {
        value: whole_number(value)
        for value in set(values)
        if value and value.lower() not in NOT_A_NUMBER
    }
    if not numbers or not all(numbers.values()):
        return values
    return [numbers.get(value, "") for value in values]


@lru_cache(maxsize=64)
def is_ticked(cell: str) -> bool | None:
    """Read a cell of a class's own column. The result is None if it is neither tick nor blank."""
    return (_TICKS | _BLANKS).get(whole_number(cell[:20]) or cell.lower())


def whole_number(text: str) -> str:
    """Write a whole number plainly, so `1.0` and `1E+00` become `1`. Other text gives nothing."""
    text = unicodedata.normalize("NFKC", text)
    if not (match := _NUMBER.fullmatch(text)):
        return ""
    if not (match[1] or match[2]):
        return text  # 007 keeps its zeros
    if not match[2] and len(match[1]) == 4:
        return ""  # 1,000 may be one or a thousand
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else ""
