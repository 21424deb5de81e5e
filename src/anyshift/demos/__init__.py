"""`anyshift demo`, which needs no download."""

from os import PathLike
from pathlib import Path
from typing import Any

from anyshift.demos.comparison import compare_methods
from anyshift.demos.line import inspect_line
from anyshift.demos.tour import take_tour


def demo(
    *, out: str | PathLike[str] | None = None, seed: int = 0, device: str = "auto"
) -> list[dict[str, Any]]:
    """Train ERM, L2GP and IAI on handwritten digits, and score each without and with TTBN.

    Parameters
    ----------
    out
        A new or empty folder. If one is given, a model is also trained there, fails under a shift,
        and is mended with a few labels. So is a second one, for a rare defect, in `line` within it.
        The images, the models and a report stay in the folder.
    seed
        The seed of the data and of training.
    device
        As for `predict`.

    Returns
    -------
    list of dict
        Six rows, each with a `method`, an `adapter`, and the `accuracy` under each shift.

    Examples
    --------
    >>> list(anyshift.demo()[0]["accuracy"])
    ['no shift', 'new style', 'corruption', 'broken shortcut']
    """
    if out is not None:
        take_tour(out, seed, device)
        inspect_line(Path(out).expanduser() / "line", seed, device)
    return compare_methods(seed, device)
