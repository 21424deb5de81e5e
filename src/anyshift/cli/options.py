"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A model's folder, or hf://OWNER/NAME.")]
Images = Annotated[
    list[str], typer.Argument(metavar="IMAGES...", help="Files, folders or any other source.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Strict = Annotated[bool, typer.Option("--strict", help="Stop at an unreadable file.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that this command did not write.")
]
Marks = Annotated[
    Path | None,
    typer.Option(metavar="FILE.csv", help="Where the defects are: path,left,top,right,bottom."),
]
Bands = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="Which three to use of more bands, numbered from 1."),
]
Adapt = Annotated[
    str | None,
    typer.Option(help="A test-time adapter; see `anyshift list`. By default, none."),
]
Shares = Annotated[
    str | None,
    typer.Option(
        "--shares",
        metavar="SHARES",
        help="Each class's share of the images, for the adapter auto: even, source, or a list "
        "such as good=0.95,scratch=0.05.",
    ),
]
Site = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The site that answers. [default: the last one written]"),
]
NewSite = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The site to write; the others stay as they are. [default: the last one, or field]",
    ),
]
AdapterSettings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting of the adapter. May be repeated."),
]
TrainingSettings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any of `anyshift list settings`. Repeatable."),
]
MinConfidence = Annotated[
    float | None, typer.Option(metavar="0..1", help="Leave the label empty below this confidence.")
]
MaxNovelty = Annotated[
    float | None, typer.Option(metavar="0..1", help="Leave the label empty above this novelty.")
]
ClassMap = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="OLD=NEW",
        help="Read the label OLD as the class NEW, or name a file of such pairs. Repeatable.",
    ),
]
NewRun = Annotated[Path, typer.Option(metavar="RUN2", help="The folder for the new model.")]
OverwriteRun = Annotated[bool, typer.Option("--overwrite", help="Replace the model in RUN2.")]
StreamBatch = Annotated[int, typer.Option(min=1, help="Images that the adapter sees at once.")]
PassBatch = Annotated[int, typer.Option(min=1, help="Images in one pass.")]
StreamSeed = Annotated[int, typer.Option(min=0, help="The seed of the images' order.")]

Command = Callable[..., None]

_MANIFEST_FLAGS = {
    "path_column": ("--path-column", "NAME", "The label file's column of images."),
    "label_column": ("--label-column", "NAME", "The label file's column of true labels."),
    "group_column": (
        "--group-column",
        "NAME",
        "The column of patients or lots; none to infer none.",
    ),
    "domain_column": ("--domain-column", "NAME", "The column of sites; none to infer none."),
    "images_folder": ("--images", "DIR", "The folder of the images that the label file lists."),
    "encoding": ("--encoding", "NAME", "The label file's encoding, such as cp1251 or cp932."),
}


def with_manifest_flags(parameter: str) -> Callable[[Command], Command]:
    """Give a command the flags that say how to read a label file.

    If any is used, each source in the command's list `parameter` arrives as a `Manifest`, and so
    does its `labels` file. That file then holds the labels, so only it takes `--label-column`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = {key.removesuffix("_folder"): arguments.pop(key) for key in _MANIFEST_FLAGS}
            if any(flags.values()):
                from anyshift.data import Manifest

                if labels := arguments.get("labels"):
                    arguments["labels"] = (
                        [Manifest(x, **flags) for x in labels]
                        if isinstance(labels, list)
                        else Manifest(labels, **flags)
                    )
                    flags["label_column"] = None
                arguments[parameter] = [Manifest(x, **flags) for x in arguments[parameter] or ()]
            command(**arguments)

        # Typer finds a command's options in its signature.
        signature = inspect.signature(command)
        parameters = list(signature.parameters.values())
        for key, (flag, metavar, text) in _MANIFEST_FLAGS.items():
            option = Annotated[str | None, typer.Option(flag, metavar=metavar, help=text)]
            parameters.append(
                inspect.Parameter(
                    key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option
                )
            )
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return run

    return decorate
