"""Which column of a table holds the paths, which the labels, and which the optional values."""

import re
from collections.abc import Mapping, Sequence

from anyshift.core.errors import UserError
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, folded, format_list

# Each column has ranks of names, and a name of an earlier rank wins over a later one. Case, spaces
# and punctuation do not count.
COLUMN_NAMES = {
    "path": (
        "path",
        "filepath imagepath imgpath relativepath fullpath paths",
        "filename file imagefile imagefilename imgfilename imagename imgname fname filenames",
        "image img images picture photo",
        "imageid imgid",
        "id name",
    ),
    "label": (
        "label",
        "class classname labelname classlabel category labels classes",
        "target y classid labelid categoryid",
    ),
    "domain": ("domain",),
    "group": ("group", "groupid"),
    "split": ("split", "subset partition"),
    "subgroup": ("subgroup",),
    "bias": ("bias",),
    "sampling": ("sampling",),  # how `anyshift label` came to ask for the image
    "draw_order": ("draworder",),  # its place in a random sample, which outlasts any sorting
    "skipped": ("skipped",),
    "anyshift_id": ("anyshiftid",),  # of the picture that the row was made for
}
OPTIONAL_COLUMNS = tuple(column for column in COLUMN_NAMES if column not in ("path", "label"))

GUESSED = "guessed:"
"""A listing keeps a column that may hold groups under its own name, after this prefix."""

_ID = "(ids?|uid|instanceuid|identifier|no|nr|num|number|code|key|name)"
# A word such as `lesion` or `case` may head a description, so it counts only with `id` or the like.
GROUP_KINDS = {
    "patient": f"(id)?(patient|subj(ect)?|participant|donor)s?{_ID}?|(pat|pt|person){_ID}|pid|mrn",
    **{word: word + _ID for word in ("case", "study", "exam", "series", "lesion", "specimen")},
    **{word: word + _ID for word in ("slide", "wafer", "video", "clip")},
    "serial": f"(part|unit)?serial{_ID}?|sn",
    "lot": f"(id|production)?lots?{_ID}?",
    "batch": f"(id|production)?batch{_ID}?",
}
_SITES = ("site", "hospital", "clinic", "cent(er|re)", "institution", "facility", "factory")


def column_key(cell: str) -> str:
    """Reduce a column's name to its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", folded(cell))


def is_row_number(cell: str) -> bool:
    """Tell whether a column's name is what pandas and R write above their row numbers."""
    return not cell or bool(re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", cell))


def candidates(header: Sequence[str], column: str) -> list[int]:
    """Return the places in `header` that have the best of the usual names for `column`."""
    keys = [column_key(cell) for cell in header]
    for rank in COLUMN_NAMES[column]:
        names = rank.split()
        if found := [index for index, key in enumerate(keys) if key in names]:
            return found
    return []


def matches(header: Sequence[str], chosen: str) -> list[int]:
    """Return the places of the name `chosen`, or else of names that are spelled almost alike."""
    exact = [index for index, cell in enumerate(header) if composed(cell) == composed(chosen)]
    key = column_key(chosen)
    return exact or [index for index, cell in enumerate(header) if key and column_key(cell) == key]


def named_column(header: Sequence[str], chosen: str, name: str) -> int:
    """Return the place of the column that the user chose, by its name or its number from 1."""
    found = matches(header, chosen)
    if len(found) == 1:
        return found[0]
    if found:
        numbers = " or ".join(str(index + 1) for index in found)
        raise UserError(f"{name}: several columns are named '{chosen}'. Give a number: {numbers}.")
    numbered = {str(index + 1): index for index in range(len(header))}
    if chosen not in numbered:
        columns = format_list((cell for cell in header if cell), 20)
        raise UserError(f"{name}: has no column '{chosen}'. Its columns are {columns}.")
    return numbered[chosen]


def group_kind(cell: str) -> str:
    """Return the key of `GROUP_KINDS` that a column's name is a spelling of, or nothing."""
    key = column_key(cell.removeprefix(GUESSED))
    return next((kind for kind, names in GROUP_KINDS.items() if re.fullmatch(names, key)), "")


def guess_columns(
    header: Sequence[str], places: Mapping[str, int], source: Manifest
) -> dict[str, int]:
    """Return the places of the columns that look like groups, and of a site as the `domain`.

    This comes after the paths and labels have their `places`, since a label may be named `site`.
    """
    taken = {places.get("path"), places.get("label")}
    free = {cell: at for at, cell in enumerate(header) if at not in taken}
    found = {GUESSED + cell: at for cell, at in free.items() if group_kind(cell)}
    sites = [c for site in _SITES for c in free if re.fullmatch(f"{site}{_ID}?", column_key(c))]
    if sites and "domain" not in places and not source.domain_column:
        found["domain"] = free[sites[0]]
    return found


def find_columns(
    header: Sequence[str],
    name: str,
    path_column: str | None = None,
    label_column: str | None = None,
    optional: Mapping[str, str] | None = None,
) -> dict[str, int]:
    """Return the place of each column of `COLUMN_NAMES` that is chosen or has a usual name."""
    chosen = {"path": path_column, "label": label_column}
    places = {key: named_column(header, value, name) for key, value in chosen.items() if value}
    if len(set(places.values())) < len(places):
        raise UserError(f"{name}: --path-column and --label-column name the same column.")
    places |= {key: named_column(header, value, name) for key, value in (optional or {}).items()}
    free = ["" if index in places.values() else cell for index, cell in enumerate(header)]
    for column in COLUMN_NAMES:
        found = [] if column in places else candidates(free, column)
        if len(found) > 1:
            rivals = " and ".join(f"'{header[index]}'" for index in found)
            advice = (
                f"Choose one with --{column}-column."
                if column in (*chosen, "group", "domain")
                else f"Name the right one, and only that one, '{column}'."
            )
            raise UserError(f"{name}: the columns {rivals} could each be the {column}. {advice}")
        if found:
            places[column] = found[0]
    return places
