from pathlib import Path
from typing import Annotated

import typer

from anyshift.cli import options
from anyshift.cli.output import echo, percent, print_json


@options.with_manifest_flags("data")
def export(
    run: options.Run,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    site: options.Site = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="8-bit weights and arithmetic. Needs --data.")
    ] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(
            "--data", metavar="DATA", help="Images on which to compare file and model. Repeatable."
        ),
    ] = None,
    class_map: options.ClassMap = None,
    novelty: Annotated[
        bool, typer.Option(help="Add the output `novelty`, and with it some images' features.")
    ] = True,
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Write one ONNX file, from uint8 images to probabilities."""
    import anyshift

    result = anyshift.export(
        run,
        out,
        site=site,
        int8=int8,
        data=data or None,
        map=class_map,
        novelty=novelty,
        overwrite=overwrite,
    )
    if as_json:
        return print_json(result.to_dict())
    echo(f"Wrote {result.path} ({result.bytes / 1e6:.1f} MB{', int8' if int8 else ''})")
    graph = "the graph before quantisation" if int8 else "it"
    echo(f"In ONNX Runtime, {graph} is within {result.difference:.0e} of the model in float32")
    if result.images:
        echo(f"Same label as the model on {percent(result.agreement)} of {result.images} images")
    if result.accuracy is not None:
        echo(
            f"Accuracy {percent(result.accuracy)}; the model's is {percent(result.model_accuracy)}"
        )
