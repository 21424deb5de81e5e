"""Headers of two rows, in which a heading stands over several columns.

image     verdict
          sound   worn   torn
1.jpg             X
"""

from collections.abc import Iterable
from itertools import takewhile, zip_longest

from anyshift.data.manifest import Manifest
from anyshift.data.readers.cells import is_ticked
from anyshift.data.readers.columns import candidates, matches
from anyshift.data.readers.grids import Grid, Row, names_image


def grid_under(header: Row, rows: Iterable[Row], manifest: Manifest) -> Grid:
    """Keep the rows below `header`, apart from repeats of it. It may be one of two header rows."""
    rows = list(rows)
    at = next((at for at, (line, _) in enumerate(rows) if line >= header[0]), len(rows))
    for top in (at, at - 1):
        if 0 <= top < len(rows) - 2 and _is_stacked(*(cells for _, cells in rows[top : top + 3])):
            upper, lower = rows[top][1], rows[top + 1][1]
            body = [row for row in rows[top + 2 :] if row[1] not in (upper, lower)]
            names = [below or above for above, below in zip_longest(upper, lower, fillvalue="")]
            return _with_ticks_read(Grid(names, body), upper, manifest)
    return Grid(header[1], [row for row in rows[at + 1 :] if row[1] != header[1]])


def _is_stacked(upper: list[str], lower: list[str], values: list[str]) -> bool:
    """Tell whether each cell of `upper` either names its own column or heads several."""
    pairs = [*zip_longest(upper, lower, fillvalue=""), ("", "")]
    headings = [at for at, (above, below) in enumerate(pairs) if above and below not in ("", above)]
    names = [below or above for above, below in pairs]
    return (
        bool(headings)
        and all(pairs[at + 1][1] and not pairs[at + 1][0] for at in headings)
        and not any(map(names_image, lower + upper))
        and bool(candidates(names, "path") or any(map(names_image, values)))
    )


def _with_ticks_read(grid: Grid, upper: list[str], manifest: Manifest) -> Grid:
    """If the labels' heading stands over ticked columns, put the ticked names in one column."""
    chosen = manifest.label_column
    if matches(grid.header, chosen) if chosen else candidates(grid.header, "label"):
        return grid
    if len(found := matches(upper, chosen) if chosen else candidates(upper, "label")) != 1:
        return grid
    first, width = found[0], len(grid.header)
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in grid.rows]

    def is_class(at: int) -> bool:
        headed = at == first or not any(upper[at : at + 1])
        return headed and all(is_ticked(cells[at]) is not None for _, cells in rows)

    if len(places := list(takewhile(is_class, range(first, width)))) < 2:
        return grid
    for _, cells in rows:
        cells[first] = ";".join(grid.header[at] for at in places if is_ticked(cells[at]))
    header = ["" if at in places else cell for at, cell in enumerate(grid.header)]
    header[first] = upper[first]
    return Grid(header, rows)
