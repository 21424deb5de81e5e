"""Rewrites the manual's tables and plots from the committed results: `python experiments/pages.py`.

A page asks for one with a line `<!-- table: NAME -->` above it. `--check` only names the pages that
are out of date.
"""

import argparse
import re
import sys

from tables import (  # noqa: F401
    ROOT,
    TABLES,
    checks,
    claims,
    default,
    defects,
    fast,
    field,
    headline,
    speed,
    studies,
)
from tables.plots import stale_plots

from anyshift.core.files import write_text

MARKED = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, stale = parser.parse_args().check, False
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        old = page.read_text(encoding="utf-8")
        new = MARKED.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n", old)
        if new != old:
            stale = True
            print(page.relative_to(ROOT))
            if not check:
                write_text(page, new)
    for plot in stale_plots(redraw=not check):
        stale = True
        print(plot.relative_to(ROOT))
    return int(check and stale)


if __name__ == "__main__":
    sys.exit(main())
