"""The command line. Each command parses, makes one library call and prints.

Commands import the library when they run, so that `--help` does not wait for torch.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import cache
from anyshift.cli.adapt import adapt
from anyshift.cli.calibrate import calibrate
from anyshift.cli.compare import compare
from anyshift.cli.demo import demo
from anyshift.cli.distill import distill
from anyshift.cli.embed import embed
from anyshift.cli.estimate import estimate
from anyshift.cli.evaluate import evaluate
from anyshift.cli.export import export
from anyshift.cli.fetch import fetch
from anyshift.cli.inspect import inspect
from anyshift.cli.label import label
from anyshift.cli.listing import list_command
from anyshift.cli.output import echo, show_messages
from anyshift.cli.predict import predict
from anyshift.cli.report import report
from anyshift.cli.serve import serve
from anyshift.cli.study import study
from anyshift.cli.train import train
from anyshift.cli.update import update
from anyshift.cli.wrap import wrap
from anyshift.core.errors import AnyshiftError, UserError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo,
    inspect,
    train,
    wrap,
    evaluate,
    compare,
    predict,
    embed,
    estimate,
    label,
    update,
    calibrate,
    adapt,
    distill,
    study,
    report,
    export,
    serve,
    fetch,
):
    app.command()(command)
app.command("list")(list_command)
app.add_typer(cache.app, name="cache")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        echo(f"anyshift {version('anyshift')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train image classifiers that hold up under a shift you cannot name in advance."""


@contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that temporary files are removed."""
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def main(argv: Sequence[str] | None = None) -> None:
    """Exit with 0, with 2 for a user's mistake, and with 1 when valid work fails."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # torch then asks Linux for huge pages, which saves a sixth of a CPU's training step.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        with show_messages(), _terminating_cleanly():
            app(args=argv, prog_name="anyshift")
    except AnyshiftError as error:
        echo(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:  # a full disk, a read-only folder
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str) else ""
        echo(f"Error: {place}{error.strerror or error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
