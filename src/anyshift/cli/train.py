from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyshift.cli.options import (
    Bands,
    Device,
    Marks,
    Shares,
    Strict,
    TrainingSettings,
    with_manifest_flags,
)
from anyshift.cli.output import resumable


@with_manifest_flags("data")
def train(
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Class folders, or any labelled source.")
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The folder for the model.")],
    method: Annotated[
        str | None,
        Option(
            help="One of `anyshift list`, or your own module:Class. "
            "[default: auto; erm if you say how to train]"
        ),
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="A limit for auto, such as 3m. [default: none]")
    ] = None,
    field: Annotated[
        str | None, Option(metavar="IMAGES", help="Unlabelled images to adapt to. Needs --shares.")
    ] = None,
    shares: Shares = None,
    min_speed: Annotated[
        float | None, Option(metavar="N", help="Have auto reach N images a second on this device.")
    ] = None,
    marks: Marks = None,
    tile: Annotated[
        int | None,
        Option(metavar="PIXELS", help="A tile's side, or 0 for no tiles. [default: auto chooses]"),
    ] = None,
    max_false_alarms: Annotated[
        float | None,
        Option(metavar="X", help="Of good parts alone, the share to flag. [default: 0.05]"),
    ] = None,
    region: Annotated[
        str | None, Option(metavar="L,T,R,B", help="Read only this part of each image, in pixels.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm or Hugging Face name. [default: resnet18.a1_in1k]")
    ] = None,
    weights: Annotated[
        str | None, Option(help="pretrained, none (from scratch), or a safetensors file.")
    ] = None,
    size: Annotated[int | None, Option(help="Image size. By default, the backbone's.")] = None,
    epochs: Annotated[int | None, Option(help="By default 20; more for a very small set.")] = None,
    batch_size: Annotated[int | None, Option(help="[default: 64]")] = None,
    lr: Annotated[float | None, Option(help="By default, chosen for the backbone.")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    bands: Bands = None,
    keep_colour: Annotated[
        bool, Option("--keep-colour", "--keep-color", help="Do not augment colours.")
    ] = False,
    keep_orientation: Annotated[
        bool, Option("--keep-orientation", help="Do not flip or rotate images.")
    ] = False,
    balance: Annotated[
        bool, Option("--balance", help="Give rare classes equal weight in training and selection.")
    ] = False,
    precision: Annotated[
        str | None,
        Option(help="float32; mixed, for a GPU; or int8, for a frozen encoder on a CPU."),
    ] = None,
    compiled: Annotated[bool, Option("--compile", help="Train through torch.compile.")] = False,
    recipe: Annotated[str | None, Option(help="A paper's exact settings, by name.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML.")] = None,
    pairs: TrainingSettings = None,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in RUN.")] = False,
    strict: Strict = False,
    checkpoint_seconds: Annotated[
        float, Option(min=0, help="Longest time between checkpoints.")
    ] = 300,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")] = False,
    mlflow: Annotated[
        bool, Option("--mlflow", help="Log the run and its model to MLflow.")
    ] = False,
) -> None:
    """Train a classifier. Run the same command again to resume."""
    import anyshift
    from anyshift.core.settings import merge, parse_pairs

    flags = {
        "method": method,
        "budget": budget,
        "field": field,
        "shares": shares,
        "min_speed": min_speed,
        "marks": marks,
        "tile": tile,
        "max_false_alarms": max_false_alarms,
        "region": region,
        "backbone": backbone,
        "weights": weights,
        "size": size,
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "seed": seed,
        "bands": bands,
        "keep_colour": keep_colour or None,
        "keep_orientation": keep_orientation or None,
        "balance": balance or None,
        "precision": precision,
        "compile": compiled or None,
        "recipe": recipe,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    with resumable():
        anyshift.train(
            data[0] if len(data) == 1 else data,
            out,
            config=config,
            settings=merge(given, parse_pairs(pairs or [])),
            device=device,
            overwrite=overwrite,
            strict=strict,
            checkpoint_seconds=checkpoint_seconds,
            tensorboard=tensorboard,
            mlflow=mlflow,
        )
