import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from anyshift.cli.options import with_manifest_flags
from anyshift.core.errors import UserError

Channels = Annotated[str | None, Option(metavar="R,G,B", help="[default: the model's own]")]


@with_manifest_flags("source")
def wrap(
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="CHECKPOINT", help="A timm or transformers folder, or owner/model."),
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The folder for the model.")],
    classes: Annotated[
        str | None,
        Option(metavar="A,B", help="In the order of its outputs. [default: the model's own]"),
    ] = None,
    source: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="Labelled images that it did not train on. Repeatable."),
    ] = None,
    size: Annotated[
        str | None, Option(metavar="N|HxW", help="Its input in pixels. [default: the model's own]")
    ] = None,
    mean: Channels = None,
    std: Channels = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in RUN.")] = False,
) -> None:
    """Make a model of a classifier that was trained with timm or transformers."""
    import anyshift

    anyshift.wrap(
        checkpoint,
        None if classes is None else classes.split(","),
        size=_numbers("--size", size, int, "224 or 96x384"),
        mean=_numbers("--mean", mean, float, "0.5 or 0.485,0.456,0.406"),
        std=_numbers("--std", std, float, "0.5 or 0.229,0.224,0.225"),
        source=source[0] if source and len(source) == 1 else source or None,
        out=out,
        overwrite=overwrite,
    )


def _numbers(flag: str, text: str | None, kind: type, example: str) -> Any:
    try:
        return None if text is None else [kind(word) for word in re.split("[,x×]", text)]
    except ValueError:
        raise UserError(f"{flag} is written as {example}, not as '{text}'.") from None
