"""`anyshift cache`."""

from datetime import datetime

import typer

from anyshift.cli.options import Json
from anyshift.cli.output import echo, print_json, print_table

app = typer.Typer(
    help="List or clear decoded images, unpacked archives and features.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_entries(json: Json = False) -> None:
    """Show what is cached, the most recently used first."""
    from anyshift.core.files import cache_root
    from anyshift.data.cache import cache_limit, list_cache

    entries = list_cache()
    if json:
        print_json([vars(entry) | {"path": str(entry.path)} for entry in entries])
        return
    rows = [
        (
            entry.source,
            f"{entry.size} px" if entry.size else "unpacked",
            _megabytes(entry.bytes),
            f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
        )
        for entry in entries
    ]
    if rows:
        print_table(["source", "form", "on disk", "last used"], rows)
    used, limit = sum(entry.bytes for entry in entries), cache_limit(entries)
    echo(f"{_megabytes(used)} in {cache_root()}, whose limit is {_megabytes(limit)}")


@app.command()
def clear() -> None:
    """Delete the whole cache. It is rebuilt when it is next needed."""
    from anyshift.data import clear_cache

    echo(f"Freed {_megabytes(clear_cache())}")


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
